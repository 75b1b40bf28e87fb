"""The transfers and collectives that bring weights up and take gradients away."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk
from overbrim.memory import arrays
from overbrim.memory.arrays import Array
from overbrim.memory.disk import DiskArray
from overbrim.memory.tiers import Tiers
from overbrim.parallel.group import LinkBroken
from overbrim.parallel.link import Ticket
from overbrim.parallel.team import Team
from overbrim.planning.placement import Tier
from overbrim.platform.devices import Mark

_POLL_SECONDS, _SLICE_SECONDS = 0.0005, 0.1


class Traffic:
    """With several ranks, ``gather`` and ``reduce`` run on the coordinator's thread."""

    def __init__(self, chunks: Sequence[Chunk], tiers: Tiers, team: Team, scratch_bytes: int):
        self._chunks, self._device, self._team = chunks, tiers.device, team
        self._tiers, self._scratch = tiers, tiers.borrow(scratch_bytes, torch.uint8)
        # Held while a collective is queued, and by whoever moves shards outside a meeting.
        self.lock = threading.RLock()
        # The compute stream's last work on stored state, which every transfer must follow.
        self.fence = self._device.mark()
        self._unmeasured: list[Chunk] = []

    def ensure_scratch(self, nbytes: int) -> None:
        if nbytes > len(self._scratch):
            self._tiers.give_back(self._scratch)
            self._scratch = self._tiers.borrow(nbytes, torch.uint8, overdraw=True)

    def upload(self, source: Array, into: Tensor, after: Sequence[Mark]) -> Mark:
        lane = source.disk.upload if isinstance(source, DiskArray) else self._device.upload
        return lane.run(lambda: self._copy(into, source), [*after, self.fence])

    def wait_for_disk(self) -> None:
        """A stream cannot wait for these transfers, so ``Device.join`` leaves them out."""
        self._tiers.drain_disk_transfers()
        while self._unmeasured:
            self._unmeasured.pop().shard.measured = False

    def gather(self, index: int, ticket: Ticket | None) -> Mark:
        chunk = self._chunks[index]
        self._await_update(chunk)
        whole = ticket.buffers[0] if ticket else self._scratch[: chunk.nbytes].view(chunk.dtype)

        def work() -> None:
            self._copy(chunk.group.part(whole), chunk.shard.weights)
            chunk.group.all_gather(whole)

        return self._collective(work, ticket)

    def reduce(self, index: int, ticket: Ticket | None) -> Mark:
        """Add a whole chunk of gradients, averaged over the ranks, to the stored ones."""
        chunk = self._chunks[index]
        shard = chunk.shard
        self._await_update(chunk)  # The last update may still be reading the stored gradient.
        adding = bool(shard.filled)
        if self._team.size == 1:
            assert ticket is not None
            shard.landed = self._send_down(chunk, ticket, adding)
        else:
            shard.landed = self._collective(lambda: self._average(chunk, ticket, adding), ticket)
        shard.filled, shard.measured = set(chunk.slots), True
        return shard.landed

    def discard(self) -> None:
        for chunk in self._chunks:
            chunk.shard.filled = set()

    def _await_update(self, chunk: Chunk) -> None:
        """One on disk may take minutes, which must not keep an interrupted rank alive."""
        while not chunk.shard.updated():
            self._check_exit()
            wait(chunk.shard.updates, _SLICE_SECONDS)
        chunk.shard.wait_for_update()

    def _copy(self, into: Array, source: Array) -> None:
        if self._team.size > 1 and DiskArray in (type(into), type(source)):
            # The disk waits for this stream, where a collective with a dead rank may be stuck.
            queued = self._device.mark()
            while not queued.reached():
                self._check_exit()
                time.sleep(_POLL_SECONDS)
        arrays.copy(into, source, non_blocking=True)

    def _check_exit(self) -> None:
        if self._team.everyone.give_up():
            raise LinkBroken("this rank is exiting")

    def _collective(self, work: Callable[[], None], ticket: Ticket | None) -> Mark:
        after = [self.fence, ticket.after] if ticket else [self.fence]
        return self._device.collective.run(work, after, now=True)

    def _send_down(self, chunk: Chunk, ticket: Ticket, adding: bool) -> Mark:
        shard, fresh = chunk.shard, ticket.buffers[0]
        total, after = fresh, [ticket.after, self.fence]
        if adding:  # The upward link is idle in backward, so the sum is made on the device.
            total = ticket.buffers[1]
            after.append(self.upload(shard.grad, total, [ticket.after, shard.landed]))

        disk = shard.grad.disk if isinstance(shard.grad, DiskArray) else None

        def work() -> None:
            if adding:
                total.add_(fresh)
            self._copy(shard.grad, total)
            try:
                shard.measure(total)
            except torch.OutOfMemoryError:  # On a thread it would be final, and a norm can wait.
                if disk is None:
                    raise
                self._unmeasured.append(chunk)

        return (self._device.download if disk is None else disk.download).run(work, after)

    def _average(self, chunk: Chunk, ticket: Ticket | None, adding: bool) -> None:
        shard, team = chunk.shard, self._team
        if ticket is None:
            whole = self._scratch[: chunk.nbytes].view(chunk.dtype).zero_()
        else:
            whole = ticket.buffers[0]
        team.shards.reduce_scatter(whole)
        total = team.shards.part(whole)
        team.replicas.all_reduce(total)
        total.div_(team.size)
        if adding and shard.tier is not Tier.DEVICE:
            earlier = self._scratch[-total.nbytes :].view(chunk.dtype)
            self._copy(earlier, shard.grad)
            total.add_(earlier)
        elif adding:
            total.add_(arrays.in_memory(shard.grad))
        self._copy(shard.grad, total)
        shard.measure(total)
