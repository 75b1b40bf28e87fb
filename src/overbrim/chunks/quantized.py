"""Quantized weights outside a chunk's working copy: in a shard, and still in a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from overbrim.errors import Unsupported
from overbrim.kernels.quantized import BLOCK_NUMEL, Codec
from overbrim.memory.arrays import Array, read, shifted


@dataclass(frozen=True)
class QuantizedLoader:
    """The loader of a lazy matrix that its file holds quantized.

    A call gives the values. ``prepare`` finds it in a parameter's history, and takes the quantized
    blocks instead.
    """

    codec: Codec
    shape: tuple[int, ...]
    read_values: Callable[[], Tensor]
    read_packed: Callable[[], Tensor] | None  # None if a scale changes inside a block

    def __call__(self) -> Tensor:
        return self.read_values()


def read_values(codec: Codec, packed: Array, part: slice, dtype: torch.dtype) -> Tensor:
    """Dequantize a range of the weights that the quantized blocks in ``packed`` hold."""
    if part.start >= part.stop:
        return read(packed, slice(0, 0)).to(dtype)
    start = part.start - part.start % BLOCK_NUMEL
    wanted = read(packed, slice(codec.words(start), codec.words(part.stop)))
    return codec.values(wanted, dtype)[shifted(part, -start)]


def edit_refused(what: object) -> Unsupported:
    """Return the error for an edit of the quantized weight ``what``."""
    return Unsupported(
        f"A quantized weight cannot be changed, so it keeps its values ({what}). Change it before "
        "prepare, or leave Config.quantize unset. To merge adapters, use overbrim.export with "
        "merge=True."
    )
