"""The base of a QLoRA workload, as bitsandbytes holds it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from overbrim import lazy


def load_in_four_bits(model: Any, device: torch.device) -> None:
    """Make of a lazy model what ``load_in_4bit`` makes of a checkpoint, a matrix at a time."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    format = {"quant_type": "nf4", "compress_statistics": False}
    for name, dense in list(model.model.layers.named_modules()):
        if isinstance(dense, nn.Linear):
            sides, values = (dense.in_features, dense.out_features), lazy.compute(dense.weight)
            layer = Linear4bit(*sides, False, values.dtype, device="meta", **format)
            layer.weight = Params4bit(values, requires_grad=False, module=layer, **format).to(
                device
            )
            model.model.layers.set_submodule(name, layer)
    lazy.materialize(model)
    model.is_loaded_in_4bit = True  # peft then uses its layers for bitsandbytes.
