"""Flat arrays on disk, and the threads that read, update and write them.

Each thread owns one slab of host memory, through which it moves a window of an array at a time.
While one thread computes, the others read the windows ahead or write those behind.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from overbrim.memory.diskfile import DiskFile, Extent
from overbrim.memory.host import host_pages
from overbrim.memory.runtime import Runtime
from overbrim.memory.thread_pool import ThreadStream, await_result
from overbrim.planner.spill import PAGE_BYTES, slabs, whole_pages
from overbrim.platform.torch_private import internals

# Smaller than a slab, so that several threads share a chunk that something is waiting for.
_TRANSFER_BYTES = 4 << 20


class DiskArray:
    """A flat array in a ``DiskFile``, used through ``memory.arrays``.

    It cannot be indexed, so that nobody edits a copy by mistake.
    """

    def __init__(self, disk: Disk, extents: list[Extent], numel: int, dtype: torch.dtype) -> None:
        self.disk, self._extents, self._numel, self.dtype = disk, extents, numel, dtype
        self._file, self.nbytes = disk.file, numel * dtype.itemsize

    def __len__(self) -> int:
        return self._numel

    def __del__(self) -> None:
        self._file.freed.extend(self._extents)

    def move(self, pages: Tensor, first_byte: int, *, writing: bool) -> None:
        """Read ``pages`` from the array, or write them to it, starting at ``first_byte``."""
        left = pages.numpy().data
        for offset, nbytes in self._extents:
            if first_byte < nbytes and left:
                now, left = left[: nbytes - first_byte], left[nbytes - first_byte :]
                self._file.move(now, offset + first_byte, writing=writing)
            first_byte = max(0, first_byte - nbytes)
        assert not left, "past the end of an array"


class DiskRange(DiskArray):
    """A range of a ``DiskArray``, for reading. It owns no pages, and keeps the array alive."""

    def __init__(self, whole: DiskArray, part: slice) -> None:
        super().__init__(whole.disk, [], part.stop - part.start, whole.dtype)
        self.whole, self.first = whole, part.start


class Disk:
    """One model's file, and the pinned slabs through which it is read and written.

    Any thread may call it, and the runtime's disk threads do the work, thread n in slab n. Calls
    that write the same page, or one that another call reads, must not overlap.
    """

    def __init__(self, file: DiskFile, staging_bytes: int, runtime: Runtime) -> None:
        device = runtime.device
        self.file, self._device, self._copies = file, device, device.new_stream()
        count, self._slab_bytes = slabs(staging_bytes)
        with internals.plain_torch():  # The threads could not write to inference tensors.
            self._slabs = host_pages(count * self._slab_bytes, device.where).chunk(count)
        self._threads = runtime.thread_pool("disk", count)
        self.upload = ThreadStream(runtime.thread_pool("disk-upload", 1), device)
        self.download = ThreadStream(runtime.thread_pool("disk-download", 1), device)

    def empty(self, numel: int, dtype: torch.dtype) -> DiskArray:
        return DiskArray(self, self.file.take(numel * dtype.itemsize)[0], numel, dtype)

    def zeros(self, numel: int, dtype: torch.dtype) -> DiskArray:
        """Allocate an array of zeros. Only reused pages need to be written."""
        extents, used_bytes = self.file.take(numel * dtype.itemsize)
        array = DiskArray(self, extents, numel, dtype)

        def clear(pages: Tensor, first_byte: int) -> None:
            pages.numpy().fill(0)
            array.move(pages, first_byte, writing=True)

        self._each_window(0, used_bytes, clear)
        return array

    def read(self, array: DiskArray, first: int, into: Tensor) -> None:
        """Fill a flat tensor, on any device, with the elements from ``first`` on."""
        if isinstance(array, DiskRange):
            return self.read(array.whole, array.first + first, into)
        target, start = self._as_bytes(array, first, into)

        def fetch(pages: Tensor, first_byte: int) -> None:
            array.move(pages, first_byte, writing=False)
            self._copy(*_overlap(target, start, pages, first_byte))

        self._each_window(start, start + len(target), fetch)

    def write(self, array: DiskArray, first: int, values: Tensor) -> None:
        """Write flat ``values`` from element ``first`` on. Partly covered pages are read first."""
        if values.device != self._device.where:  # Our streams order nothing on another GPU.
            values = values.cpu()
        source, start = self._as_bytes(array, first, values)
        stop = start + len(source)

        def store(pages: Tensor, first_byte: int) -> None:
            last_byte = first_byte + len(pages) - PAGE_BYTES
            if first_byte < start:
                array.move(pages[:PAGE_BYTES], first_byte, writing=False)
            if stop < min(last_byte + PAGE_BYTES, array.nbytes):
                array.move(pages[-PAGE_BYTES:], last_byte, writing=False)
            self._copy(*_overlap(pages, first_byte, source, start))
            array.move(pages, first_byte, writing=True)

        self._each_window(start, stop, store)

    def update(
        self,
        arrays: Sequence[DiskArray | Tensor | None],
        read_only: DiskArray | Tensor,
        parts: Sequence[slice],
        kernel: Callable[[slice, list[Tensor | None]], None],
    ) -> Future[None]:
        """In the background, give ``kernel`` each window that meets ``parts``, and store it again.

        It gets the window's place, and its elements in each of ``arrays``. All have one length.
        """
        itemsizes = [array.dtype.itemsize for array in arrays if isinstance(array, DiskArray)]
        unit = PAGE_BYTES // min(itemsizes)
        numel = self._slab_bytes // sum(itemsizes) // unit * unit
        spans = (range(part.start // numel, -(-part.stop // numel)) for part in parts)
        starts = sorted({number * numel for span in spans for number in span})

        def task(number: int, thread: int) -> None:
            window = slice(starts[number], min(starts[number] + numel, len(read_only)))
            free, writes = self._slabs[thread], []
            tensors: list[Tensor | None] = []
            for array in arrays:
                if not isinstance(array, DiskArray):
                    tensors.append(None if array is None else array[window])
                    continue
                count, itemsize = window.stop - window.start, array.dtype.itemsize
                pages, free = free.tensor_split([whole_pages(count * itemsize)])
                move = functools.partial(array.move, pages, window.start * itemsize)
                move(writing=False)
                tensors.append(pages.view(array.dtype)[:count])
                writes += [move] * (array is not read_only)
            kernel(window, tensors)
            for write in writes:
                write(writing=True)

        return self._threads.submit(task, len(starts))

    def _as_bytes(self, array: DiskArray, first: int, flat: Tensor) -> tuple[Tensor, int]:
        """Wait until ``flat`` is ready. Return its bytes, and the byte offset of ``first``."""
        assert flat.dtype == array.dtype and 0 <= first <= len(array) - len(flat)
        if flat.device == self._device.where:  # The threads know nothing of the caller's stream.
            self._device.record_event().synchronize()
        flat = flat.detach() if len(flat) else flat.new_empty(0)
        return flat.view(torch.uint8), first * array.dtype.itemsize

    def _each_window(self, start: int, stop: int, visit: Callable[[Tensor, int], None]) -> None:
        """Call ``visit(slab, first_byte)`` on the disk's threads over a byte range, and wait."""
        step = min(self._slab_bytes, _TRANSFER_BYTES)
        firsts = range(start - start % PAGE_BYTES, stop, step) if start < stop else range(0)

        def task(number: int, thread: int) -> None:
            nbytes = min(step, whole_pages(stop) - firsts[number])
            visit(self._slabs[thread][:nbytes], firsts[number])

        await_result(self._threads.submit(task, len(firsts), urgent=True))

    def _copy(self, into: Tensor, source: Tensor) -> None:
        """Copy between a slab and a tensor on any device, and block until that is done."""

        def work() -> None:
            if into.is_cpu and source.is_cpu:  # torch would start OpenMP threads for each of ours.
                np.copyto(into.numpy(), source.numpy())
            else:
                into.copy_(source, non_blocking=True)

        self._copies.run(work, []).synchronize()


def _overlap(one: Tensor, one_at: int, other: Tensor, other_at: int) -> tuple[Tensor, Tensor]:
    """Return the parts of two runs of bytes that lie at the same place."""
    start, stop = max(one_at, other_at), min(one_at + len(one), other_at + len(other))
    return one[start - one_at : stop - one_at], other[start - other_at : stop - other_at]
