"""One runtime for each device: what all prepared models in a process share."""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch

from overbrim.memory.ledger import TotalLedger
from overbrim.memory.pinned_pool import PinnedPool
from overbrim.memory.spare_buffers import SpareBuffers
from overbrim.memory.thread_pool import ThreadPool
from overbrim.platform import devices
from overbrim.platform.forks import never_free_in_children


class Runtime:
    """The ledgers, pinned memory, streams and threads of one device. It lasts as the process does.

    Each member says which threads may use it. Thread pools are held weakly, so their threads end
    with the last model that uses them.
    """

    def __init__(self, device: devices.Device) -> None:
        self.device = device
        self.on_device, self.on_host = TotalLedger(), TotalLedger()
        self.pinned = PinnedPool(device.where, self.on_host)
        self.spare = SpareBuffers(self.pinned, self.on_host)
        # Activations have their own streams, or they would queue behind weights that await an
        # update.
        self.offload_stream, self.reload_stream = device.new_stream(), device.new_stream()
        self.prefetchers = weakref.WeakSet[Any]()  # each model's ``StatePrefetch``
        self._thread_pools = weakref.WeakValueDictionary[tuple[str, int], ThreadPool]()
        never_free_in_children(self)

    def thread_pool(self, purpose: str, threads: int) -> ThreadPool:
        if (pool := self._thread_pools.get((purpose, threads))) is None:
            pool = ThreadPool(f"overbrim-{purpose}", threads, self.device)
            self._thread_pools[purpose, threads] = pool
        return pool


runtimes: dict[torch.device, Runtime] = {}
# A child has neither the threads nor the memory.
os.register_at_fork(after_in_child=lambda: runtimes.clear())


def runtime_for(where: torch.device) -> Runtime:
    if where not in runtimes:
        runtimes[where] = Runtime(devices.open_device(where))
    return runtimes[where]
