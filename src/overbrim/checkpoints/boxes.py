"""A rank keeps a flat range of a tensor, but DCP describes shards as boxes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from overbrim.checkpoints.tensorfile import DTYPE_CODES, TensorEntry, as_bytes


class Box(NamedTuple):
    corner: tuple[int, ...]
    entry: TensorEntry


def boxes_of(whole: TensorEntry, span: slice) -> Iterator[Box]:
    """Yield the boxes that make up a flat ``span`` of a tensor, in a dtype that can be stored."""
    width = 1 if whole.dtype in DTYPE_CODES else whole.dtype.itemsize
    dtype = whole.dtype if whole.dtype in DTYPE_CODES else torch.uint8
    shape = stored_shape(whole.shape, whole.dtype)

    def read(first: int, part: slice) -> Tensor:
        # Blocks split no element.
        values = whole.read(slice((first + part.start) // width, (first + part.stop) // width))
        return values if dtype == whole.dtype else as_bytes(values.to(whole.dtype))

    for corner, sizes in cover(shape, span.start * width, span.stop * width):
        first = flat_index(corner, shape)
        yield Box(corner, TensorEntry(whole.key, dtype, sizes, functools.partial(read, first)))


def stored_shape(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """A dtype that safetensors lacks is stored as bytes, along one more dimension."""
    return tuple(shape) if dtype in DTYPE_CODES else (*shape, dtype.itemsize)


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
