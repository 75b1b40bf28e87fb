"""Host buffers of exact size. torch's own pinned allocator rounds up to a power of two."""

from __future__ import annotations

import contextlib
import itertools
import mmap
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

    pinned: tuple[int, torch.device] | None = None

    def pin(self, buffer: Tensor, device: torch.device) -> None:
        """Page-lock ``buffer``, which lies in this mapping, or raise ``DoesNotFit``."""
        status = torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _PORTABLE)
        if int(status) != 0:
            with contextlib.suppress(RuntimeError):  # Or the user's next kernel would report it.
                torch.ones(1, device=device)
            raise DoesNotFit(
                f"The system refused to pin {format_size(buffer.nbytes)} of host memory "
                f"({status}). Free some memory, raise `ulimit -l`, or lower host_memory."
            )
        self.pinned = buffer.data_ptr(), device

    def unpin(self) -> None:
        if self.pinned is not None:
            address, device = self.pinned
            # CUDA may be gone at exit, and then the pages are free anyway.
            with contextlib.suppress(Exception):
                torch.cuda.synchronize(device)
                torch.cuda.cudart().cudaHostUnregister(address)
            self.pinned = None

    def advise(self, advice: str, start: int = 0) -> None:
        """Call ``madvise`` from byte ``start`` on, unless the system lacks this advice."""
        with contextlib.suppress(AttributeError, OSError):
            self.madvise(getattr(mmap, advice), start)

    def __del__(self) -> None:
        self.unpin()


_mappings = weakref.WeakValueDictionary[int, Mapping]()  # by the address of their buffer


def host_zeros(numel: int, dtype: torch.dtype, pin_for: torch.device | None = None) -> Tensor:
    """Return zeros on the host, page-locked if they will travel to the GPU ``pin_for``."""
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
        mapping.pin(buffer, pin_for)
    elif slack:  # The last huge page would be resident whole, however little of it is used.
        mapping.advise("MADV_NOHUGEPAGE", start + nbytes - (address + start + nbytes) % slack)
    return buffer
