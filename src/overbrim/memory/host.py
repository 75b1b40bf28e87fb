"""Host buffers of exact size. torch's own pinned allocator rounds up to a power of two.

Note [pageable memory]. Where the system refuses to pin a buffer, as WSL2 does past a limit, it
stays pageable. Its copies are queued on the same streams, behind the same events, and the host
touches it only after those events. CUDA then blocks the calling thread for each copy, so a download
has ended before any upload reads the buffer. Only the overlap with compute is lost.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import mmap
import warnings
import weakref

import torch
from torch import Tensor

from overbrim.config import format_size
from overbrim.errors import DoesNotFit
from overbrim.platform import resources
from overbrim.platform.forks import never_free_in_children

_HUGE_PAGE_BYTES = _LEAST_MAPPED_BYTES = 2 << 20
_PORTABLE = 1
# The system grants more than it has, and kills the process when the pages are touched.
_CHECKED_BYTES, _SPARED_BYTES = 32 << 20, 256 << 20
# Buffers that are read side by side must not fall on the same cache sets.
_staggers = itertools.cycle(range(0, 7 * 21248, 21248))


class Mapping(mmap.mmap):
    """Anonymous host memory. It lives as long as any tensor on it, and is unpinned at its end."""

    pinned: int | None = None  # the address that is page-locked
    device: torch.device | None = None  # the GPU whose copies use it, whether pinned or pageable

    def pin(self, buffer: Tensor, device: torch.device) -> bool:
        """Page-lock ``buffer``, which lies in this mapping. Return False if the system refuses."""
        self.device = device
        status = torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _PORTABLE)
        if int(status) != 0:
            # CUDA keeps the error until a kernel's launch reports it. Let that kernel be ours.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            return False
        self.pinned = buffer.data_ptr()
        return True

    def unpin(self) -> None:
        """Wait for the copies that may use this memory, and unlock it if it is pinned."""
        if self.device is not None:
            # CUDA may be gone at exit, and then the pages are free anyway.
            with contextlib.suppress(Exception):
                torch.cuda.synchronize(self.device)
                if self.pinned is not None:
                    torch.cuda.cudart().cudaHostUnregister(self.pinned)
            self.pinned = None

    def advise(self, advice: str, start: int = 0) -> None:
        """Call ``madvise`` from byte ``start`` on, unless the system lacks this advice."""
        with contextlib.suppress(AttributeError, OSError):
            self.madvise(getattr(mmap, advice), start)

    def __del__(self) -> None:
        self.unpin()


_mappings = weakref.WeakValueDictionary[int, Mapping]()  # by the address of their buffer


def host_zeros(numel: int, dtype: torch.dtype, pin_for: torch.device | None = None) -> Tensor:
    """Return zeros on the host, page-locked if possible for copies to the GPU ``pin_for``."""
    nbytes = numel * dtype.itemsize
    pinned = nbytes > 0 and pin_for is not None and pin_for.type == "cuda"
    if nbytes < _LEAST_MAPPED_BYTES and not pinned:
        return torch.zeros(numel, dtype=dtype, device="cpu")
    return _mapped(numel, dtype, pin_for, next(_staggers) if nbytes >= _HUGE_PAGE_BYTES else 0)


def host_pages(nbytes: int, pin_for: torch.device) -> Tensor:
    """Return bytes for direct I/O: they start on a page, and no forked process shares them."""
    return _mapped(nbytes, torch.uint8, pin_for, 0)


def mapping_of(storage: torch.UntypedStorage) -> Mapping | None:
    """Return the mapping behind a buffer of this module, unless it is too small to have one."""
    return _mappings.get(storage.data_ptr())


@functools.cache
def _warn_of_pageable_memory() -> None:
    """Warn once in a process."""
    warnings.warn(
        "The system refused to pin host memory, so some copies to and from the GPU use pageable "
        "memory. Results are the same, but steps are slower. WSL2 limits pinning; elsewhere, free "
        "some memory or raise `ulimit -l`.",
        RuntimeWarning,
        stacklevel=2,
    )


def _mapped(numel: int, dtype: torch.dtype, pin_for: torch.device | None, stagger: int) -> Tensor:
    """Return zeros in a new mapping, on huge pages if large, and pinned if ``pin_for`` is a GPU.

    A large buffer starts ``stagger`` bytes past a huge page's boundary.
    """
    nbytes = numel * dtype.itemsize
    if nbytes >= _CHECKED_BYTES and nbytes + _SPARED_BYTES > (free := resources.free_host_bytes()):
        raise DoesNotFit(
            f"{format_size(nbytes)} more of host memory is needed, and the machine has only "
            f"{format_size(free)} left. Free some memory, lower host_memory, or set disk_dir."
        )
    # The slack is address space only: it lets the buffer start near a huge page.
    slack = _HUGE_PAGE_BYTES if nbytes >= _HUGE_PAGE_BYTES else 0
    try:
        mapping = Mapping(-1, nbytes + 2 * slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise DoesNotFit(
            f"The system refused {format_size(nbytes)} of host memory ({error.strerror}). Free "
            "some memory, raise `ulimit -v`, or lower host_memory."
        ) from error
    never_free_in_children(mapping)
    mapping.advise("MADV_HUGEPAGE")
    # A forked data loader must not share these pages, or each update would copy them.
    mapping.advise("MADV_DONTFORK")
    address = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
    start = -address % slack + stagger if slack else 0
    buffer = torch.frombuffer(mapping, dtype=dtype, count=numel, offset=start)
    _mappings[buffer.data_ptr()] = mapping
    if pin_for is not None and pin_for.type == "cuda":
        buffer.zero_()  # Many threads fault pages in far faster than the driver does.
        if not mapping.pin(buffer, pin_for):
            _warn_of_pageable_memory()
    elif slack:  # The last huge page would be resident whole, however little of it is used.
        mapping.advise("MADV_NOHUGEPAGE", start + nbytes - (address + start + nbytes) % slack)
    return buffer
