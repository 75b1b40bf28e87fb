"""Give a model's gated delta-net and Mamba 2 layers our operators."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import nn

from overbrim.ops.attention import packing
from overbrim.ops.linear_attention import layers


def fuse_linear_attention(model: nn.Module) -> None:
    """Fuse each known layer whose ``forward`` is stock. Call this before ``packing.guard``."""
    files = set()
    for layer in filter(layers.has_known_scan, model.modules()):
        from overbrim.ops.linear_attention import stock  # It loads Triton, which is slow.

        file = sys.modules[inspect.unwrap(type(layer).forward).__globals__["__name__"]]
        if layers.has_stock_forward(layer) and stock.intercept(file):
            layers.fuse(layer)
            files.add(file)
    if len(files) == 1 and (parts := packing.pretrained_parts(model)):
        text = parts[0].config.get_text_config()
        innermost: Any = [part for part in parts if part.config is text][-1:]
        if innermost and layers.has_only_fused_convolutions(innermost[0]):
            packing.allow_restarts(innermost[0], files.pop())
