"""Read, compare and put back what a container, a variable or a generator holds."""

from __future__ import annotations

import operator
import random
import threading
from collections import deque
from itertools import chain, islice
from typing import Any

import numpy as np

from overbrim.blocks.recompute.captured_variables import Variable

_VALUES = operator.methodcaller("values")


def read_state(holder: Any) -> Any:
    """Return a shallow copy of a container's items, or a variable's or generator's state."""
    holder = vars(holder) if isinstance(holder, threading.local) else holder
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | set | deque):
        return list(holder)
    if isinstance(holder, np.ndarray):
        return holder.copy()
    if isinstance(holder, Variable):
        return holder.get()
    if isinstance(holder, random.Random):
        return holder.getstate()
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    return holder.get_state()


def write_state(holder: Any, state: Any) -> None:
    """Put back what ``read_state`` returned, in place."""
    holder = vars(holder) if isinstance(holder, threading.local) else holder
    if isinstance(holder, dict):
        same_values = all(map(operator.is_, holder.values(), state.values()))
        if same_values and list(holder) == list(state):
            return
        # Never emptied, as another thread may be reading a module's attributes.
        for key in holder.keys() - state.keys():
            del holder[key]
        for key, value in state.items():
            if key not in holder or holder[key] is not value:
                holder[key] = value
        for key in state if list(holder) != list(state) else ():
            holder[key] = holder.pop(key)
    elif isinstance(holder, np.ndarray):
        holder[...] = state
    elif isinstance(holder, list | set | deque):
        if len(holder) != len(state) or not all(map(operator.is_, holder, state)):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(state)
    elif isinstance(holder, Variable):
        holder.set(state)
    elif isinstance(holder, random.Random):
        holder.setstate(state)
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = state
    else:
        holder.set_state(state)


def is_same(one: Any, other: Any) -> bool:
    """Do two results of ``read_state`` hold the very same objects?"""
    if one is not other and type(one) is type(other) is dict:
        return list(one) == list(other) and is_same(list(one.values()), list(other.values()))
    if one is not other and type(one) is type(other) is list:
        return len(one) == len(other) and all(map(operator.is_, one, other))
    if one is not other and isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.tobytes() == other.tobytes()
    return one is other


class Contents:
    """The items of many dicts, lists and sets at one moment.

    A block with adapters has hundreds, which hardly ever change. In flat lists they are compared
    without a Python loop, and give the garbage collector no copies to walk.
    """

    def __init__(self, dicts: list[Any], others: list[Any]) -> None:
        self._dicts, self._others = dicts, others
        self._sizes = list(map(len, chain(dicts, others)))
        self._items = list(chain(*dicts, *others))
        self._values = list(chain(*map(_VALUES, dicts)))

    def now(self) -> Contents:
        """Return the same containers' present contents."""
        return Contents(self._dicts, self._others)

    def is_same(self, other: Contents) -> bool:
        mine, theirs = (chain(each._items, each._values) for each in (self, other))
        return self._sizes == other._sizes and all(map(operator.is_, mine, theirs))

    def write(self, present: Contents) -> None:
        """Put these contents back into the containers, which hold ``present``."""
        if self.is_same(present):
            return
        items, values = iter(self._items), iter(self._values)
        for holder, size in zip(chain(self._dicts, self._others), self._sizes, strict=True):
            state: Any = list(islice(items, size))
            if isinstance(holder, dict):
                state = dict(zip(state, islice(values, size), strict=True))
            write_state(holder, state)
