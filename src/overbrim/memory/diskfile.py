"""One rank's file on the disk tier, and the space within it.

The file has no name, so nothing else can open it, and the system frees it however the process ends.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import sys
import tempfile
import warnings
import weakref
from collections import deque
from pathlib import Path
from typing import IO, NamedTuple

from overbrim.config import format_size
from overbrim.errors import DiskError, DoesNotFit, InvalidInput
from overbrim.planner.spill import whole_pages
from overbrim.platform import resources

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_PREALLOCATION = (errno.EINVAL, errno.EOPNOTSUPP)


class Extent(NamedTuple):
    offset: int
    nbytes: int


class DiskFile:
    """An unnamed file in ``folder``, read and written in whole pages, by direct I/O if possible."""

    def __init__(self, folder: Path, limit_bytes: int | None, *, holds_state: bool = True) -> None:
        self._holds_state = holds_state
        self._contents = "model state" if holds_state else "activations"
        self.folder, self.limit_bytes = folder, limit_bytes or sys.maxsize
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stream = tempfile.TemporaryFile(dir=folder, prefix="overbrim-", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InvalidInput(
                f"Cannot make a file in disk_dir={str(folder)!r}: {error.strerror}. Give a folder "
                "that this user may write to."
            ) from error
        weakref.finalize(self, _close, stream, os.getpid()).atexit = False
        if resources.is_in_memory(folder):
            warnings.warn(
                f"disk_dir={str(folder)!r} is on a file system that lives in memory, so what "
                "spills there takes RAM beyond host_memory. Choose a folder on a real disk.",
                stacklevel=1,
            )
        self._descriptor = stream.fileno()
        self.direct = False
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)
            self.direct = True
        self.size_bytes = self._taken_bytes = 0
        self.freed = deque[Extent]()  # Finalizers add to it, on any thread.
        self.failure: tuple[str, OSError] | None = None  # "read" or "write", and the first error

    # --- Space ---

    def reserve(self, nbytes: int) -> None:
        """Grow the file to ``nbytes`` now, so that a disk that fills later cannot stop training."""
        if nbytes <= self.size_bytes:
            return
        if nbytes > self.limit_bytes:
            raise DoesNotFit(
                f"{format_size(nbytes)} of {self._contents} must go to {self.folder}, and "
                f"disk_space leaves {format_size(self.limit_bytes)}. Raise disk_space."
            )
        try:
            try:
                os.posix_fallocate(self._descriptor, self.size_bytes, nbytes - self.size_bytes)
            except OSError as error:
                if error.errno not in _NO_PREALLOCATION:
                    raise
                os.ftruncate(self._descriptor, nbytes)
        except OSError as error:
            with contextlib.suppress(OSError):  # A part of it may have been granted.
                os.ftruncate(self._descriptor, self.size_bytes)
            raise DiskError(
                f"Cannot reserve {format_size(nbytes)} for {self._contents} in {self.folder}: "
                f"{error.strerror}. {_fix(error)}"
            ) from error
        self.size_bytes = nbytes

    def take(self, nbytes: int) -> tuple[list[Extent], int]:
        """Allocate whole pages. Return them, and how many leading bytes are reused and not zero."""
        extents: list[Extent] = []
        left = wanted = whole_pages(nbytes)
        while left and self.freed:
            offset, size = self.freed.popleft()
            if size > left:
                self.freed.appendleft(Extent(offset + left, size - left))
            extents.append(Extent(offset, min(size, left)))
            left -= extents[-1].nbytes
        if left:
            try:
                self.reserve(self._taken_bytes + left)
            except BaseException:
                self.freed.extend(extents)
                raise
            extents.append(Extent(self._taken_bytes, left))
            self._taken_bytes += left
        return extents, wanted - left

    # --- Reading and writing whole pages, from any thread ---

    def move(self, pages: memoryview, offset: int, *, writing: bool) -> None:
        """Read or write whole pages at ``offset``.

        After one failure the state may mix two steps, so every later call fails too.
        """
        if self.failure is None:
            try:
                return self._move_all(pages, offset, writing)
            except OSError as error:
                self.failure = self.failure or ("write" if writing else "read", error)
        verb, cause = self.failure
        if not self._holds_state:
            raise DiskError(
                f"Cannot {verb} activations in {self.folder}: {cause.strerror}. No weight is lost. "
                f"{_fix(cause)} Then clear the gradients, and run the step again."
            ) from cause
        raise DiskError(
            f"Cannot {verb} model state in {self.folder}: {cause.strerror}. This run's state is "
            f"lost, and its checkpoints are untouched. {_fix(cause)} Then resume from the last one."
        ) from cause

    def _move_all(self, pages: memoryview, offset: int, writing: bool) -> None:
        """Read or write all of ``pages``, with buffered I/O if direct I/O is refused."""
        call, done, direct = os.pwritev if writing else os.preadv, 0, self.direct
        try:
            while done < len(pages):
                if not (count := call(self._descriptor, [pages[done:]], offset + done)):
                    raise OSError(errno.EIO, "The file ends early")
                done += count
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
            # Some file systems accept the flag, and then refuse the transfers.
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
            self.direct = False
            return self._move_all(pages, offset, writing)
        if not self.direct:
            # A cached write that fails later would silently read back as the older values.
            if writing:
                os.fdatasync(self._descriptor)
            os.posix_fadvise(self._descriptor, offset, len(pages), os.POSIX_FADV_DONTNEED)


def _fix(error: OSError) -> str:
    """Return the advice for a disk error's message."""
    if error.errno in NO_ROOM:
        return "Free some space there, or choose another disk_dir."
    return "Check that disk, or choose another disk_dir."


def _close(stream: IO[bytes], pid: int) -> None:
    if pid == os.getpid():  # A forked data loader may keep the file open, but not its space.
        with contextlib.suppress(OSError):
            stream.truncate(0)
    stream.close()
