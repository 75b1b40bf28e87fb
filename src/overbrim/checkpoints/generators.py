"""The process-wide random generators of one rank."""

from __future__ import annotations

import hashlib
import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from overbrim.blocks import rng_state


def capture() -> dict[str, Any]:
    """Torch's generators are ``cpu/`` and ``cuda/``, and a named stream's name follows that."""
    version, words, gauss = random.getstate()
    states: dict[str, Any] = rng_state.snapshot()
    del states["current"]  # Which stream is in use is up to the program that loads.
    return states | {
        "python": (version, np.array(words, dtype=np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }


def restore(states: Mapping[str, Any]) -> None:
    """Generators that ``states`` does not name go on as they were."""
    if torch_states := {name: state for name, state in states.items() if "/" in name}:
        rng_state.restore(rng_state.snapshot() | torch_states)
    if "python" in states:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
    if "numpy" in states:
        np.random.set_state(states["numpy"])


def check(states: Mapping[str, Any]) -> None:
    """Raise if a generator does not take its state, and leave them all as they were."""
    before, point = capture(), rng_state.capture()
    try:
        restore(states)
    finally:
        restore({name: before[name] for name in ("python", "numpy")})
        rng_state.rewind(point)


def fingerprints() -> dict[str, bytes]:
    """Return for each generator a short value that is equal on ranks where its state is."""
    plain = {k: v.numpy() if isinstance(v, Tensor) else v for k, v in capture().items()}
    return {name: hashlib.sha256(pickle.dumps(state)).digest() for name, state in plain.items()}
