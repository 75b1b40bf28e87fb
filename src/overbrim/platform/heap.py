"""glibc keeps freed blocks of up to 32 MiB, and seldom reuses torch's aligned ones."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from collections import deque

import torch
from torch import Tensor

_LEAST_MAPPED_BYTES = 128 << 10
_MOST_IDLE_BUFFERS = 4
_TRIM_BYTES = 16 << 20
_M_MMAP_THRESHOLD = -3
_libc = ctypes.CDLL(None)


def trim_heap() -> None:
    """Give the pages of freed blocks back to the system."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def keep_heap_small() -> None:
    """Make glibc give large blocks back as they are freed, from now on and in the whole process.

    By default it keeps those of up to 32 MiB, and seldom reuses the aligned ones that torch asks
    for, so passing tensors would come to take several times the budget.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES)


class HeapTrimmer:
    """Keeps blocks that pass through memory one after another from staying resident."""

    def __init__(self) -> None:
        self._passed_bytes = 0

    def passed(self, nbytes: int) -> None:
        self._passed_bytes += nbytes
        if self._passed_bytes >= _TRIM_BYTES:
            self._passed_bytes = 0
            trim_heap()


class ReusedBuffers:
    """Temporary CPU buffers, outside the heap. The last few to be freed are used again.

    Any thread may free one: a finalizer only appends.
    """

    def __init__(self) -> None:
        self._idle = deque[mmap.mmap](maxlen=_MOST_IDLE_BUFFERS)

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        if nbytes < _LEAST_MAPPED_BYTES:
            return torch.empty(numel, dtype=dtype, device="cpu")
        pages = self._take(nbytes)
        view = memoryview(pages)  # The storage holds this, and so tells us when it is freed.
        weakref.finalize(view, self._idle.append, pages).atexit = False
        return torch.frombuffer(view, dtype=dtype, count=numel)

    def _take(self, nbytes: int) -> mmap.mmap:
        with contextlib.suppress(IndexError):
            while len(pages := self._idle.pop()) != nbytes:
                pass  # Or sizes that are no longer wanted would stay.
            return pages
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
