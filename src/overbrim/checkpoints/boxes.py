"""A rank keeps a flat range of a tensor, but DCP describes shards as boxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from overbrim.checkpoints.tensorfile import DTYPE_CODES, TensorEntry, as_bytes
from overbrim.memory.arrays import shifted


class Box(NamedTuple):
    corner: tuple[int, ...]
    entry: TensorEntry


@dataclass(frozen=True)
class TensorSpan:
    """The ``span`` of a tensor that this rank writes. ``read`` takes positions in the whole."""

    whole: TensorEntry
    span: slice

    def boxes(self) -> Iterator[Box]:
        whole, span = _storable(self.whole, self.span)
        for corner, sizes in cover(whole.shape, span.start, span.stop):
            read = _from(flat_index(corner, whole.shape), whole.read)
            yield Box(corner, TensorEntry(whole.key, whole.dtype, sizes, read))


def _from(first: int, read: Callable[[slice], Tensor]) -> Callable[[slice], Tensor]:
    return lambda part: read(shifted(part, first))


def stored_shape(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """A dtype that safetensors lacks is stored as bytes, along one more dimension."""
    return tuple(shape) if dtype in DTYPE_CODES else (*shape, dtype.itemsize)


def _storable(whole: TensorEntry, span: slice) -> tuple[TensorEntry, slice]:
    if whole.dtype in DTYPE_CODES:
        return whole, span
    width = whole.dtype.itemsize

    def read(part: slice) -> Tensor:
        elements = slice(part.start // width, part.stop // width)  # Blocks split no element.
        return as_bytes(whole.read(elements).to(whole.dtype))

    entry = TensorEntry(whole.key, torch.uint8, stored_shape(whole.shape, whole.dtype), read)
    return entry, slice(span.start * width, span.stop * width)


def flat_index(corner: Sequence[int], shape: Sequence[int]) -> int:
    return sum(index * math.prod(shape[dim + 1 :]) for dim, index in enumerate(corner))


def cover(
    shape: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yield the corners and sizes of the boxes that make up a flat range, in order."""
    if stop - start == math.prod(shape):
        yield (0,) * len(shape), shape
        return
    row_numel = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_numel)
        if column == 0 and (rows := (stop - start) // row_numel):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row_numel
            continue
        end = min(column + stop - start, row_numel)
        for corner, sizes in cover(shape[1:], column, end):
            yield (row, *corner), (1, *sizes)
        start += end - column
