"""State that lasts for one backward pass."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from overbrim.platform.torch_private import internals

_T = TypeVar("_T")


class PerBackward(Generic[_T]):
    """Gives each backward, nested ones included, a state of its own.

    Any of autograd's threads may call ``current``, under one lock. Only the backward's final
    callback owns the state, so it is freed with a failed backward, and none is left between them.
    """

    def __init__(self, begin: Callable[[], _T], end: Callable[[_T], None]) -> None:
        self._begin, self._end = begin, end
        self._states: WeakValueDictionary[int, _T] = WeakValueDictionary()
        self._lock = threading.Lock()  # Each device runs its nodes in its own thread.

    def current(self) -> _T:
        with self._lock:
            state = self._states.get(internals.backward_id())
            if state is None:
                state = self._states[internals.backward_id()] = self._begin()
                internals.after_backward(partial(self._end, state))
            return state

    def others(self, state: _T) -> list[_T]:
        """Return the states of the other running backwards, such as those that enclose this one."""
        with self._lock:
            return [each for each in self._states.values() if each is not state]
