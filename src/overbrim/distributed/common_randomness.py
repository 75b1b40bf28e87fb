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


def _generators(where: torch.device) -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    found: list[Any] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
    ]
    generators = [torch.default_generator]
    if where.type == "cuda":
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    for each in generators:
        found.append(
            (lambda g=each: g.get_state().numpy(), lambda s, g=each: g.set_state(torch.tensor(s)))
        )
    return found


@contextmanager
def first_ranks_randomness(group: Group, where: torch.device) -> Iterator[None]:
    """Afterwards a generator that differed from rank 0's goes on from where it was. Collective."""
    generators = _generators(where)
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
