"""Let all ranks draw rank 0's random numbers for a while."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from overbrim.distributed.group import Group


def _accessors(generator: torch.Generator) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """Return a getter and a setter of the generator's state, as an array that pickles alike."""
    return lambda: generator.get_state().numpy(), lambda s: generator.set_state(torch.tensor(s))


@contextmanager
def first_ranks_randomness(group: Group, where: torch.device) -> Iterator[None]:
    """Afterwards a generator that differed from rank 0's goes on from where it was. Collective."""
    generators: list[Any] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        _accessors(torch.default_generator),
    ]
    if where.type == "cuda":
        generators.append(_accessors(torch.cuda.default_generators[torch.cuda.current_device()]))
    mine = [pickle.dumps(get()) for get, _ in generators]
    states = zip(generators, mine, group.exchange_objects(mine)[0], strict=True)
    differing = [(put, own, first) for (_, put), own, first in states if own != first]
    for put, _, first in differing:
        put(pickle.loads(first))
    try:
        yield
    finally:
        for put, own, _ in differing:
            put(pickle.loads(own))
