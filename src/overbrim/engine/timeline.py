"""Where a step's time and memory go: labels for torch.profiler, and samples for a report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, Protocol

import torch

from overbrim.errors import InvalidInput
from overbrim.platform.torch_private import internals

Wait = Literal["fetch", "update", "reduce"]


class Listener(Protocol):
    def waiting(self, kind: Wait, what: object) -> AbstractContextManager[Any]: ...
    def passed(self, phase: str) -> None: ...
    def stepped(self) -> None: ...


def labelled(phase: str) -> AbstractContextManager[Any]:
    if internals.profiling():
        return torch.profiler.record_function(f"overbrim.{phase}")
    return nullcontext()


class Timeline:
    """Passes the engine's waits and phases on to a listener, while a report is being recorded.

    The training thread and autograd's call it, and the listener runs on the caller's thread.
    """

    def __init__(self) -> None:
        self.listener: Listener | None = None

    @contextmanager
    def observed_by(self, listener: Listener) -> Iterator[None]:
        """Tell ``listener`` of each wait, pass and step inside the block."""
        if self.listener is not None:
            raise InvalidInput("This model is already being reported on. End that block first.")
        self.listener = listener
        try:
            yield
        finally:
            self.listener = None

    @contextmanager
    def wait(self, kind: Wait, what: object) -> Iterator[None]:
        """Compute cannot go on during this block."""
        with labelled(kind), self.listener.waiting(kind, what) if self.listener else nullcontext():
            yield

    def passed(self, phase: str) -> None:
        if self.listener is not None:
            self.listener.passed(phase)

    def stepped(self) -> None:
        if self.listener is not None:
            self.listener.stepped()
