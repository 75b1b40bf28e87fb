"""State that lasts for one backward pass."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from overbrim.platform.torch_private import internals

State = TypeVar("State")


class PerBackward(Generic[State]):
    """Gives each backward, nested ones included, a state of its own.

    Only the backward's final callback owns the state, so a failed backward takes it along.
    """

    def __init__(self, begin: Callable[[], State], end: Callable[[State], None]) -> None:
        self._begin, self._end = begin, end
        self._states: WeakValueDictionary[int, State] = WeakValueDictionary()
        self._lock = threading.Lock()  # Each device runs its nodes in its own thread.

    def current(self) -> State:
        with self._lock:
            state = self._states.get(internals.backward_id())
            if state is None:
                state = self._states[internals.backward_id()] = self._begin()
                internals.after_backward(partial(self._end, state))
            return state
