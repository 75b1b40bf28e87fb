"""Order one model's host updates by deadline, and share them between the host and the GPU."""

from __future__ import annotations

from collections.abc import Iterable

from overbrim.chunks.chunk import Chunk
from overbrim.chunks.transfers import Transfers
from overbrim.memory.thread_pool import ThreadPool
from overbrim.memory.tiers import Tiers
from overbrim.optim.gpu_assisted_update import GpuAssistedUpdate
from overbrim.optim.host_update import AdamArrays, AdamRun, HostClock, HostUpdate, Quota, Route
from overbrim.optim.pinning import StatePinner
from overbrim.optim.state_prefetch import StatePrefetch
from overbrim.planner.update import UNPLANNED, Deferral
from overbrim.platform.devices import Device

# The host steps a smaller shard sooner than it could be sent.
_LEAST_NUMEL = 1 << 21


def is_gpu(device: Device) -> bool:
    return device.where.type == "cuda"


class UpdateSchedule:
    """Starts the passes of Note [the deferred pass]. The thread that calls ``step()`` uses it.

    Early passes run in the order of forward, which waits for the weights. Deferred ones run in the
    order of backward, whose gradients replace those that they read.
    """

    def __init__(self, tiers: Tiers, transfers: Transfers, *, alone: bool) -> None:
        self._device, self._pinner = tiers.device, StatePinner(tiers.runtime)
        # With several ranks, working weights come from every rank's stored ones.
        self.alone = alone
        self.deferral = UNPLANNED  # The replanner sets it for each plan.
        self.assist, self.prefetch = GpuAssistedUpdate(tiers, transfers), StatePrefetch(tiers)
        self._clock, self._transfers = HostClock(), transfers

    def start(
        self, pool: ThreadPool, work: Iterable[tuple[Chunk, AdamArrays, list[AdamRun]]], numel: int
    ) -> None:
        """Start the updates of host shards, which have ``numel`` elements to step in all."""
        # On a CPU, backward needs the cores that a deferred pass would take.
        deferral = self.deferral if is_gpu(self._device) else Deferral()
        splits, on_gpu = Quota(deferral.split * numel), Quota(deferral.on_gpu * numel)
        quotas = {Route.GPU: on_gpu, Route.WRITTEN_BACK: Quota(deferral.written_back * numel)}
        assists = self.alone and deferral.on_gpu + deferral.written_back > 0
        started: dict[Chunk, HostUpdate] = {}
        pinned: dict[Chunk, None] = {}
        for chunk, arrays, runs in work:
            update = started[chunk] = HostUpdate(arrays, runs, splits, self._clock)
            if assists and self._pin(update):
                pinned[chunk] = None
            if self.prefetch.apply(chunk, update):
                on_gpu.take(update.numel)
            chunk.shard.updates.append(update.start_early(pool))
        for chunk, update in reversed(started.items()):
            is_prefetched = update.route is Route.GPU
            if is_prefetched or chunk in pinned or deferral.split:
                chunk.shard.deferred = update.start_deferred(pool)
            if is_prefetched:
                chunk.shard.updates.append(update.deferred)  # The stored weights are old till then.
            elif chunk in pinned:
                self.assist.offer(chunk, update, quotas)
        self.prefetch.expect(pinned, deferral.prefetch_bytes)

    def take_rates(self) -> tuple[float | None, float | None]:
        """In a barrier, return the host's and PCIe's rates since the last call, where known."""
        return self._clock.take_bytes_per_second(), self._transfers.take_bytes_per_second()

    def _pin(self, update: HostUpdate) -> bool:
        """Pin an update's arrays if the GPU is worth asking. Return whether they all are."""
        arrays = (array for array in update.arrays if array is not None)
        return update.numel >= _LEAST_NUMEL and all(map(self._pinner.pin, arrays))
