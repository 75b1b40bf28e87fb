"""Refuse settings for a model's blocks that could have no effect on this model."""

from __future__ import annotations

import torch
from torch import nn

from overbrim.blocks import fp8
from overbrim.blocks.search import find_blocks
from overbrim.config import Config
from overbrim.errors import InvalidInput


def check_block_settings(
    model: nn.Module, config: Config, where: torch.device, dtype: torch.dtype
) -> None:
    """Raise unless ``activations``, ``compile`` and ``fp8`` apply. ``dtype`` is the working one."""
    blocks = find_blocks(model)
    if config.activations in ("recompute", "offload") and not blocks:
        raise InvalidInput(
            f"activations={config.activations!r} applies to a model's repeated blocks, and this "
            "one has none. Leave it at 'auto', and call overbrim.recompute where you want it."
        )
    if config.compile is True and not blocks:
        raise InvalidInput(
            "compile=True applies to a model's repeated blocks, and this one has none. Leave it at "
            "'auto', and call torch.compile where you want it."
        )
    if not config.fp8:
        return
    fp8.check_device(where)
    if dtype.itemsize != 2 or not any(fp8.is_large(m) for block in blocks for m in block.modules()):
        raise InvalidInput(
            "fp8=True applies to nn.Linear layers in repeated blocks, in bf16 or fp16, with both "
            "dimensions at least 1,024 and a multiple of 16. This model has none, so leave fp8 at "
            "False."
        )
