"""Report the engine's waits and phases, as torch.profiler labels and to a report's listener."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, Protocol

import torch

from overbrim.errors import InvalidInput
from overbrim.platform.torch_private import internals

Wait = Literal["fetch", "update", "reduce"]


class Listener(Protocol):
    """Receives the calls of ``Timeline.wait``, ``passed`` and ``stepped``."""

    def waiting(self, kind: Wait, what: object) -> AbstractContextManager[Any]: ...
    def passed(self, phase: str) -> None: ...
    def stepped(self) -> None: ...


def labelled(phase: str) -> AbstractContextManager[Any]:
    """Label the block ``overbrim.<phase>`` if torch.profiler is running."""
    if internals.profiling():
        return torch.profiler.record_function(f"overbrim.{phase}")
    return nullcontext()


class Timeline:
    """Forwards the engine's waits and phases to a listener, while a report is being recorded.

    The user's thread and autograd's call it, and the listener runs on the caller's thread.
    """

    def __init__(self) -> None:
        self.listener: Listener | None = None

    @contextmanager
    def observed_by(self, listener: Listener) -> Iterator[None]:
        """Make ``listener`` the timeline's only listener for the block."""
        if self.listener is not None:
            raise InvalidInput("This model is already being reported on. End that block first.")
        self.listener = listener
        try:
            yield
        finally:
            self.listener = None

    @contextmanager
    def wait(self, kind: Wait, what: object) -> Iterator[None]:
        """Mark the block as time in which compute waits for a fetch, an update or a reduce."""
        with labelled(kind), self.listener.waiting(kind, what) if self.listener else nullcontext():
            yield

    def passed(self, phase: str) -> None:
        """Tell the listener that forward reached a module, or that backward made a gradient."""
        if self.listener is not None:
            self.listener.passed(phase)

    def stepped(self) -> None:
        """Tell the listener that an optimizer step has returned."""
        if self.listener is not None:
            self.listener.stepped()
