"""Saves that are still being written, and the promise that no error of theirs goes unseen."""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from overbrim.errors import CheckpointError

_logger = logging.getLogger("overbrim")
# Running, or failed and not yet raised. For the whole process: any model may load what one saves.
_unsettled: list[PendingSave] = []


class PendingSave:
    """What ``save(..., wait=False)`` returns. Its methods are not collective."""

    def __init__(self, path: Path, work: Callable[[], None]) -> None:
        self.path = path
        self._error: BaseException | None = None
        self._done = threading.Event()
        # Not a daemon, so the interpreter waits for it at exit.
        threading.Thread(target=self._run, args=[work], name="overbrim-save", daemon=False).start()
        _unsettled.append(self)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
            _logger.error("The background save to %s failed. %s", self.path, error)
        finally:
            self._done.set()

    def done(self) -> bool:
        """Return whether the save has ended, well or badly."""
        return self._done.is_set()

    def result(self, timeout: float | None = None) -> None:
        """Return once the checkpoint is committed, or raise the reason why it never will be."""
        if not self._done.wait(timeout):
            raise TimeoutError(f"The save to {self.path} is still running after {timeout:g} s.")
        if self in _unsettled:
            _unsettled.remove(self)
        if self._error is not None:
            raise self._error

    wait = result


def settle() -> None:
    """Wait for every background save, and raise an error that nobody has asked for."""
    for pending in list(_unsettled):
        try:
            pending.result()
        except Exception as error:
            raise CheckpointError(
                f"This call did nothing, because the earlier background save to {pending.path} "
                f"failed. {error}"
            ) from error


def _fail_at_exit() -> None:
    try:
        settle()
    except CheckpointError as error:
        _logger.error("Exiting with status 1, as a background save failed. %s", error.__cause__)
        # A Python exit handler cannot set the status, and os._exit would lose buffered files.
        # C's handlers run once the interpreter has finished.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


atexit.register(_fail_at_exit)
os.register_at_fork(after_in_child=_unsettled.clear)
