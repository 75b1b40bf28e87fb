"""Stored state, handled alike whether it is a flat tensor or lies on disk."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from overbrim.memory.disk import DiskArray, DiskRange

Array = Tensor | DiskArray
ALL = slice(None)
# Conversions go block by block, so that their temporaries stay small.
BLOCK_NUMEL = 1 << 24


def blocks(part: slice, numel: int = BLOCK_NUMEL) -> list[slice]:
    """Cut a range at the multiples of ``numel``."""
    starts = range(part.start - part.start % numel, part.stop, numel)
    cuts = (slice(max(start, part.start), min(start + numel, part.stop)) for start in starts)
    return [cut for cut in cuts if cut.start < cut.stop]


def shifted(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)


def dense(flat: Tensor) -> Tensor:
    """Return a flat tensor with stride 1 and no sign bits, so that it can be viewed as bytes."""
    flat = flat.resolve_conj().resolve_neg()
    return flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)


def in_memory(array: Array) -> Tensor:
    assert isinstance(array, Tensor), "this state is never on disk"
    return array


def view(array: Array, part: slice) -> Array:
    """Return a range of an array, to be the source of a ``copy``."""
    return array[part] if isinstance(array, Tensor) else DiskRange(array, part)


def read(array: Array, part: slice = ALL) -> Tensor:
    """Return the stored memory itself, or a copy on the host. Change it only in ``editing``."""
    if isinstance(array, Tensor):
        return array[part]
    span = range(len(array))[part]
    values = torch.empty(len(span), dtype=array.dtype, device="cpu")
    array.disk.read(array, span.start, values)
    return values


def write(array: Array, part: slice, values: Tensor) -> None:
    if isinstance(array, Tensor):
        array[part] = values
        return
    span = range(len(array))[part]
    assert values.shape == (len(span),)
    array.disk.write(array, span.start, dense(values.to(array.dtype)))


def zero(array: Array, part: slice) -> None:
    if isinstance(array, Tensor):
        array[part].zero_()
        return
    for block in blocks(part):
        write(array, block, torch.zeros(block.stop - block.start, dtype=array.dtype, device="cpu"))


@contextmanager
def editing(array: Array, part: slice = ALL) -> Iterator[Tensor]:
    """Yield a range to edit in place.

    For an array on disk it is a copy, written back at the end.
    """
    values = read(array, part)
    yield values
    if isinstance(array, DiskArray):
        write(array, part, values)


def copy(into: Array, source: Array, *, non_blocking: bool = False) -> None:
    """Copy a whole array, in the order of the current stream. With a disk it always blocks."""
    if isinstance(into, DiskArray):
        into.disk.write(into, 0, in_memory(source))
    elif isinstance(source, DiskArray):
        source.disk.read(source, 0, into)
    else:
        into.copy_(source, non_blocking=non_blocking)
