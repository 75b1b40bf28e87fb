"""Background saves. An error in one is always raised somewhere, at the latest at exit."""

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
_outstanding: list[PendingSave] = []


class PendingSave:
    """A checkpoint that a thread is still writing, as ``save(..., wait=False)`` returns it.

    ``path`` is its folder. The methods are not collective. The writer thread sets the error, if
    any, and then the event that the caller waits on; it touches no model state and no stream.

    Example::

        pending = overbrim.save("run/latest", model, optimizer, wait=False)
        train_step(batch)
        pending.result()
    """

    def __init__(self, path: Path, work: Callable[[], None]) -> None:
        self.path = path
        self._error: BaseException | None = None
        self._done = threading.Event()
        # Not a daemon, so the interpreter waits for it at exit.
        threading.Thread(target=self._run, args=[work], name="overbrim-save", daemon=False).start()
        _outstanding.append(self)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
            _logger.error("The background save to %s failed. %s", self.path, error)
        finally:
            self._done.set()

    def done(self) -> bool:
        """Return whether the save has ended, with or without an error. Does not block."""
        return self._done.is_set()

    def result(self, timeout: float | None = None) -> None:
        """Wait until the checkpoint is committed. ``wait`` is the same method.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The save is still running. It goes on, and may be waited for again.
            CheckpointError: Some rank could not write its files.
            RankFailure: Another rank ended, or wrote nothing for ``Config.timeout``.
        """
        if not self._done.wait(timeout):
            raise TimeoutError(f"The save to {self.path} is still running after {timeout:g} s.")
        if self in _outstanding:
            _outstanding.remove(self)
        if self._error is not None:
            raise self._error

    wait = result


def wait_for_saves() -> None:
    """Wait for every background save, and raise an error that nobody has asked for."""
    for pending in list(_outstanding):
        try:
            pending.result()
        except Exception as error:
            raise CheckpointError(
                f"This call did nothing, because the earlier background save to {pending.path} "
                f"failed. {error}"
            ) from error


def _fail_at_exit() -> None:
    try:
        wait_for_saves()
    except CheckpointError as error:
        _logger.error("Exiting with status 1, as a background save failed. %s", error.__cause__)
        # A Python exit handler cannot set the status, and os._exit would lose buffered files.
        # C's handlers run once the interpreter has finished.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


atexit.register(_fail_at_exit)
os.register_at_fork(after_in_child=_outstanding.clear)
