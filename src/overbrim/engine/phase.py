"""Track whether a model is in forward, backward or a barrier, and refuse illegal nesting."""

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
# Which phases may begin inside each phase. The user's hooks run in forward and backward, and may
# recompute, take a gradient, step or save. A barrier has paused all transfers, so nothing that
# needs one may begin there.
_MAY_BEGIN = {
    Phase.IDLE: _ANY,
    Phase.FORWARD: _ANY,
    Phase.BACKWARD: _ANY,
    Phase.STEP: frozenset[Phase](),
    Phase.AT_REST: frozenset({Phase.AT_REST}),
}


@dataclass(eq=False)
class PhaseToken:
    """One running phase. It ends with ``Phases.end``, or when the token is garbage collected."""

    phase: Phase
    call: str


class Phases:
    """The stack of running phases, outermost first.

    The user's thread changes it, or autograd's while the user's waits. Tokens are held weakly,
    because autograd does not report a failed backward but does drop its callbacks, which hold the
    token.
    """

    def __init__(self) -> None:
        self._tokens: list[weakref.ref[PhaseToken]] = []

    def _live(self) -> list[PhaseToken]:
        """Return the tokens of the running phases, outermost first."""
        return [token for reference in self._tokens if (token := reference()) is not None]

    @property
    def current(self) -> Phase:
        """The innermost running phase, or ``IDLE``."""
        live = self._live()
        return live[-1].phase if live else Phase.IDLE

    def check(self, phase: Phase, call: str) -> None:
        """Raise if ``phase`` may not begin inside the current one. ``call`` names the caller."""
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
        """Check and push a phase. The caller must keep the token for as long as the phase runs."""
        self.check(phase, call)
        token = PhaseToken(phase, call)
        self._tokens = [weakref.ref(each) for each in (*self._live(), token)]
        return token

    def end(self, token: PhaseToken) -> None:
        self._tokens = [reference for reference in self._tokens if reference() is not token]

    @contextmanager
    def during(self, phase: Phase, call: str) -> Iterator[None]:
        """Run the block in ``phase``, or raise if that may not begin now."""
        token = self.begin(phase, call)
        try:
            yield
        finally:
            self.end(token)
