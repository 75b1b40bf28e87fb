"""Give some ranks a part of a store in which no earlier run has left keys.

torchrun's store outlives its workers, so after a restart it still holds the addresses of dead
ranks. ``TORCHELASTIC_RESTART_COUNT`` cannot tell the attempts apart, as each node counts its own.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence

import torch.distributed as dist


class RanksAbsent(Exception):
    """The wait timed out. The caller turns this into a message for the user."""

    def __init__(self, ranks: list[int]) -> None:
        super().__init__(ranks)
        self.ranks = ranks


def fresh_store(store: dist.Store, me: int, members: Sequence[int], seconds: float) -> dist.Store:
    """Collective. The first member draws a prefix, and each other asks for it under a new key."""
    token, leader = secrets.token_hex(8), members[0]
    prefix, absent = token if me == leader else None, list(members)
    store.set(f"{prefix}/here/{me}" if prefix else f"asks/{me}", token)
    deadline, pause = time.monotonic() + seconds, 0.001
    while True:
        if prefix is None and store.check([f"answer/{token}"]):
            prefix = store.get(f"answer/{token}").decode()
            store.set(f"{prefix}/here/{me}", token)
        # Read the questions first: a rank that has arrived may already ask for its next prefix.
        asking = [rank for rank in absent if me == leader and store.check([f"asks/{rank}"])]
        questions = {rank: store.get(f"asks/{rank}").decode() for rank in asking}
        if prefix is not None:
            absent = [rank for rank in absent if not store.check([f"{prefix}/here/{rank}"])]
            if not absent:
                return dist.PrefixStore(prefix, store)
        for rank in questions.keys() & absent:  # It may be an old question, which nobody reads.
            store.set(f"answer/{questions[rank]}", token)
        if time.monotonic() > deadline:
            raise RanksAbsent(absent if prefix else [leader])
        time.sleep(pause := min(2 * pause, 0.05))
