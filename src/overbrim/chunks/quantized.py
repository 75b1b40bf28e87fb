"""Quantized weights outside a chunk's working copy: in a shard, and still in a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from overbrim.errors import Unsupported
from overbrim.kernels.quantized import Codec
from overbrim.memory.arrays import Array, read, shifted

# Yields a parameter's stored words, or its flat values, in order and in parts of any size.
PartReader = Callable[[], Iterator[Tensor]]


@dataclass(frozen=True, eq=False)
class Rounding:
    """How to make the blocks of a matrix that its file holds dense."""

    source: Tensor  # lazy
    pack: Callable[[Iterator[Tensor], torch.device], Iterator[Tensor]]  # of its flat parts, there


@dataclass(frozen=True)
class QuantizedLoader:
    """The loader of a lazy matrix, or stack of them, that is quantized in its file or on loading.

    A call gives the values. ``prepare`` finds it in a parameter's history, and takes the quantized
    blocks instead.
    """

    codec: Codec
    shape: tuple[int, ...]
    read_values: Callable[[], Tensor]
    read_packed: PartReader | None  # None if the file's groups do not line up with the codec's
    read_transposed: PartReader | None = None  # the same, with the last two dimensions swapped
    dtype: torch.dtype = torch.float32  # of the values
    rounding: Rounding | None = None  # in place of ``read_packed``

    def __call__(self) -> Tensor:
        return self.read_values()


@runtime_checkable
class LoadsInParts(Protocol):
    """The loader of a lazy, dense tensor, which ``prepare`` can quantize a part at a time."""

    def read_parts(self) -> Iterator[Tensor]: ...


class PartStream:
    """Cuts flat tensors into other parts than they are read in, holding one of those at most."""

    def __init__(self, parts: Iterator[Tensor]) -> None:
        self._parts = parts
        self._left: Tensor | None = None

    def take(self, count: int) -> Iterator[Tensor]:
        """Yield the next ``count`` elements."""
        while count:
            part = next(self._parts) if self._left is None else self._left
            part, self._left = part[:count], part[count:] if len(part) > count else None
            count -= len(part)
            yield part

    def joined(self, count: int, where: torch.device) -> Tensor:
        """Return the next ``count`` elements as one tensor on ``where``."""
        parts = [part.to(where) for part in self.take(count)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def read_values(codec: Codec, packed: Array, part: slice, dtype: torch.dtype) -> Tensor:
    """Dequantize a range of the weights that the quantized blocks in ``packed`` hold."""
    if part.start >= part.stop:
        return read(packed, slice(0, 0)).to(dtype)
    start = part.start - part.start % codec.block_numel
    wanted = read(packed, slice(codec.words(start), codec.words(part.stop)))
    return codec.values(wanted, dtype)[shifted(part, -start)]


def edit_refused(what: object) -> Unsupported:
    """Return the error for an edit of the quantized weight ``what``."""
    return Unsupported(
        f"A quantized weight cannot be changed, so it keeps its values ({what}). Change it before "
        "prepare, or leave Config.quantize unset. To merge adapters, use overbrim.export with "
        "merge=True."
    )
