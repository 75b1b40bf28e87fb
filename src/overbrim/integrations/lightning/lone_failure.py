"""``save_on_exception`` may run on one rank, while the others wait for it in a step."""

from __future__ import annotations

import time

import torch.distributed as dist

from overbrim.platform.torch_private import internals

WAIT_SECONDS = 10.0
_POLL_SECONDS = 0.02


def all_ranks_failed(attempt: str, world_size: int) -> bool:
    """Wait a moment for the others to ask too. All that ask get the same answer.

    It goes through the store, since a collective would be matched with whatever they are in.
    """
    store = dist.PrefixStore(f"overbrim/failed/{attempt}", internals.default_store())
    deadline = time.monotonic() + WAIT_SECONDS
    try:
        store.add("count", 1)
        while (count := store.add("count", 0)) < world_size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return store.compare_set("all", "", str(count >= world_size)) == b"True"
    except dist.DistError:  # The rank that held the store is gone.
        return False
