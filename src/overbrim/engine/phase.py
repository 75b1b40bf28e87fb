"""What a prepared model is doing, checked at each change."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from overbrim.errors import Unsupported
from overbrim.platform import signals


class Phase(enum.Enum):
    IDLE = "idle"
    FORWARD = "forward"
    BACKWARD = "backward"
    STEP = "step"  # a barrier in which the optimizer changes stored state
    AT_REST = "at rest"  # any other barrier: stored state may be read and written


_ANY = frozenset(Phase) - {Phase.IDLE}
# What may begin inside each phase. The user's hooks run in forward and backward, and may do
# anything: recompute, take a gradient, step, or save. A barrier has paused all transfers.
_MAY_BEGIN = {
    Phase.IDLE: _ANY,
    Phase.FORWARD: _ANY,
    Phase.BACKWARD: _ANY,
    Phase.STEP: frozenset[Phase](),
    Phase.AT_REST: frozenset({Phase.AT_REST}),
}


@dataclass(eq=False)
class PhaseToken:
    """A phase lasts until it is ended, or until nothing refers to its token."""

    phase: Phase
    call: str


class Phases:
    """The phases under way, outermost first.

    The thread that runs the model changes them, or autograd's while that one waits. Tokens are
    held weakly: autograd says nothing when a backward fails, but it does drop its callbacks.
    """

    def __init__(self) -> None:
        self._tokens: list[weakref.ref[PhaseToken]] = []

    def _live(self) -> list[PhaseToken]:
        return [token for reference in self._tokens if (token := reference()) is not None]

    @property
    def current(self) -> Phase:
        live = self._live()
        return live[-1].phase if live else Phase.IDLE

    def check(self, phase: Phase, call: str) -> None:
        """Raise unless ``phase`` may begin now."""
        live = self._live()
        if signals.deferred.interrupting:
            raise Unsupported(
                f"{call} was called from a signal handler while Overbrim was changing the model's "
                "state. Set a flag in the handler, and call it from the training loop."
            )
        if live and phase not in _MAY_BEGIN[live[-1].phase]:
            raise Unsupported(
                f"{call} cannot run inside {live[-1].call}, which is using the model's stored "
                "state. If it is called from a hook, a signal handler or another thread, set a "
                "flag there, and call it from the training loop."
            )

    def begin(self, phase: Phase, call: str) -> PhaseToken:
        self.check(phase, call)
        token = PhaseToken(phase, call)
        self._tokens = [weakref.ref(each) for each in (*self._live(), token)]
        return token

    def end(self, token: PhaseToken) -> None:
        self._tokens = [reference for reference in self._tokens if reference() is not token]

    @contextmanager
    def during(self, phase: Phase, call: str) -> Iterator[None]:
        token = self.begin(phase, call)
        try:
            yield
        finally:
            self.end(token)
