"""Put off Python's signal handlers while the engine's state is between two valid ones.

A handler runs between any two bytecodes of the main thread, where it may raise or save. So for the
length of a ``with deferred`` block, handlers are replaced by one that only takes note.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # Its wrapper's enums would cost ten times this.
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGXCPU"
_NUMBERS = [int(getattr(signal, name)) for name in _NAMES.split()]
# A launcher passes Ctrl-C on to ranks that have it already, and that is not a second one.
_PATIENCE_SECONDS = 1.0


def on_main_thread() -> bool:
    # ``current_thread`` would list autograd's GPU thread among Python's own, for good.
    return threading.get_ident() == threading.main_thread().ident


class _Deferred:
    """A reentrant context manager. It does nothing off the main thread, where no handler runs."""

    def __init__(self) -> None:
        self._depth = 0
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._pending: dict[int, float] = {}  # with the time of arrival
        self._stand_in = self._receive  # One bound method, so that ``is`` finds it.
        self.interrupting = False  # a handler is running inside the block

    def __enter__(self) -> None:
        if not on_main_thread():
            return
        if not self._depth:
            for number in _NUMBERS:
                handler = _signal.getsignal(number)
                if callable(handler) and handler is not self._stand_in:
                    self._handlers[number] = handler
                    _signal.signal(number, self._stand_in)
        self._depth += 1  # Last: until here the stand-in passes signals on.

    def __exit__(self, *_: object) -> None:
        if not on_main_thread():
            return
        self._depth -= 1
        if not self._depth:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self._stand_in:
                    _signal.signal(number, handler)
            self.deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        waited = now - self._pending.setdefault(number, now)
        if not self._depth or (number == signal.SIGINT and waited > _PATIENCE_SECONDS):
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        if not self._pending:
            return
        number = next(iter(self._pending))
        del self._pending[number]
        before, self.interrupting = self.interrupting, self._depth > 0
        try:
            self._handlers[number](number, frame or sys._getframe(1))
        finally:
            self.interrupting = before
            self.deliver(frame)


deferred = _Deferred()


def deliver_if_stuck(started: float) -> None:
    """Call this in a wait that may be long, as for other ranks. It is safe to raise there."""
    if on_main_thread() and time.monotonic() - started > _PATIENCE_SECONDS:
        deferred.deliver()
