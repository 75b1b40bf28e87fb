"""The state of Python's and numpy's random generators, as plain values for a checkpoint."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

_BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def capture(value: Any) -> tuple[str, Any] | None:
    """Return a generator's kind and state, or None unless ``restore`` could make it again."""
    state: Any
    if type(value) is random.Random:
        return "Random", value.getstate()
    if type(value) is np.random.Generator:
        state = value.bit_generator.state
    elif type(value) is np.random.RandomState:
        state = value.get_state(legacy=False)
    else:
        return None
    return (type(value).__name__, state) if state["bit_generator"] in _BIT_GENERATORS else None


def restore(kind: str, state: Any, current: Any) -> Any:
    """Return a generator of ``kind`` in ``state``, reusing ``current`` if it is of that kind."""
    found = capture(current)
    if kind == "Random":
        generator: Any = current if found and found[0] == kind else random.Random()
        generator.setstate(state)
        return generator
    algorithm = state["bit_generator"]
    alike = found and found[0] == kind and found[1]["bit_generator"] == algorithm
    if kind == "Generator":
        generator = current if alike else np.random.Generator(_BIT_GENERATORS[algorithm]())
        generator.bit_generator.state = state
    else:
        generator = current if alike else np.random.RandomState(_BIT_GENERATORS[algorithm]())
        generator.set_state(state)
    return generator
