"""The transfers and collectives that fetch weights and store gradients."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk
from overbrim.distributed.communicator import CommRequest
from overbrim.distributed.group import CollectiveError
from overbrim.distributed.mesh import Mesh
from overbrim.memory import arrays
from overbrim.memory.arrays import Array
from overbrim.memory.disk import DiskArray
from overbrim.memory.tiers import Tiers
from overbrim.placement import Tier
from overbrim.platform.devices import Event

_POLL_SECONDS, _SLICE_SECONDS = 0.0005, 0.1
# One in so many large uploads is timed, and the last few of those are kept.
_LEAST_TIMED_BYTES, _TIMED_EVERY, _MOST_TIMED = 16 << 20, 8, 16


class Transfers:
    """Queues copies and collectives on the side streams.

    With several ranks, ``gather`` and ``reduce`` run on the coordinator's thread and on the
    collective stream, which alone uses ``_scratch``. In a single process they run on the caller's
    thread, on the upload and download streams.
    """

    def __init__(self, chunks: Sequence[Chunk], tiers: Tiers, mesh: Mesh, scratch_bytes: int):
        """``chunks`` is in the order of their indices, and ends with any pieces of stacks."""
        self.by_index, self._device, self._mesh = chunks, tiers.device, mesh
        self._tiers, self._scratch = tiers, tiers.borrow(scratch_bytes, torch.uint8)
        # Held while a collective is queued, and by whoever moves shards outside a barrier.
        self.lock = threading.RLock()
        # The compute stream's last work on stored state, which every transfer must follow.
        self.fence = self._device.record_event()
        self._without_norms: list[Chunk] = []
        self._large_uploads = itertools.count()
        self._timed = deque[tuple[int, Event, Event]](maxlen=_MOST_TIMED)  # bytes, start and end

    def resize_scratch(self, nbytes: int) -> None:
        """Resize the scratch buffer, from which this rank serves other ranks' collectives."""
        if nbytes != len(self._scratch):
            self._tiers.give_back(self._scratch)
            self._scratch = self._tiers.borrow(nbytes, torch.uint8, overdraw=True)

    def _scratch_of(self, nbytes: int) -> Tensor:
        """On the collective stream, return scratch memory. Off its plan, a rank may lack it."""
        if nbytes <= len(self._scratch):
            return self._scratch[:nbytes]
        return self._scratch.new_empty(nbytes)

    def upload(self, source: Array, into: Tensor, after: Sequence[Event]) -> Event:
        """Queue a copy from the host or disk to the device, after ``after`` and the fence."""
        if isinstance(source, DiskArray):
            return source.disk.upload.run(lambda: self._copy(into, source), [*after, self.fence])
        is_timed = (
            into.nbytes >= _LEAST_TIMED_BYTES and not next(self._large_uploads) % _TIMED_EVERY
        )

        def timed() -> None:
            start = self._device.record_event(timed=True)
            self._copy(into, source)
            self._timed.append((into.nbytes, start, self._device.record_event(timed=True)))

        work = timed if is_timed else lambda: self._copy(into, source)
        return self._device.upload.run(work, [*after, self.fence])

    def take_bytes_per_second(self) -> float | None:
        """In a barrier, return the best rate of the large uploads since the last call, if any.

        The others shared PCIe, or the host's memory.
        """
        timed = [self._timed.pop() for _ in range(len(self._timed))]
        return max((size / end.seconds_since(start) for size, start, end in timed), default=None)

    def wait_for_disk(self) -> None:
        """Block until the disk's transfers are done, which ``Device.join`` cannot wait for.

        Norms that those transfers had no memory to measure are marked invalid.
        """
        self._tiers.drain_disk_transfers()
        while self._without_norms:
            self._without_norms.pop().shard.norms_valid = False

    def gather(self, index: int, request: CommRequest | None) -> Event:
        """Queue a chunk's all-gather.

        Without a request of this rank's, it goes to the scratch buffer.
        """
        chunk = self.by_index[index]
        self._await_weights(chunk)
        nbytes, dtype = chunk.format.stored_bytes(chunk.numel), chunk.format.stored_dtype

        def work() -> None:
            whole = request.buffers[0] if request else self._scratch_of(nbytes).view(dtype)
            self._copy(chunk.group.part(whole), chunk.shard.weights)
            chunk.group.all_gather(whole)

        return self._collective(work, request)

    def reduce(self, index: int, request: CommRequest | None) -> Event:
        """Queue adding a chunk's gradients, averaged over the ranks, to the stored ones.

        Without a request of its own, this rank contributes zeros.
        """
        chunk = self.by_index[index]
        shard = chunk.shard
        self._await_weights(chunk)
        shard.wait_for_update(keep_prefetched=True)  # It may still be reading the stored gradient.
        if self._mesh.size == 1:
            assert request is not None
            shard.before_adding(None, request.terms)
            shard.reduced = self._offload_grad(chunk, request, bool(shard.filled))
        else:
            shard.reduced = self._collective(lambda: self._average(chunk, request), request)
        shard.filled, shard.norms_valid = set(chunk.slots), True
        return shard.reduced

    def assemble_master(self, index: int, request: CommRequest | None) -> Event:
        """Gather the master of slot number ``index`` on the host, into the request's buffers."""
        slot = [slot for chunk in self.by_index for slot in chunk.slots][index]
        self._await_weights(slot.chunk)

        def work() -> None:
            whole = slot.assemble_stored(torch.device("cpu"))
            if request is not None:
                request.buffers.append(whole)

        return self._collective(work, request)

    def discard(self) -> None:
        """Forget the stored gradients of all chunks."""
        for chunk in filter(lambda chunk: chunk.slots, self.by_index):
            chunk.shard.forget_grad()

    def _await_weights(self, chunk: Chunk) -> None:
        """Wait for a shard's weights, but raise if this rank exits: a disk may take minutes."""
        while not chunk.shard.updated():
            self._check_exit()
            wait(chunk.shard.updates, _SLICE_SECONDS)
        chunk.shard.wait_for_weights()

    def _copy(self, into: Array, source: Array) -> None:
        """Copy an array on the current stream.

        On several ranks, a copy that blocks the thread first polls the stream.
        """
        if self._mesh.size > 1 and (self._blocks(into) or self._blocks(source)):
            # The copy waits for this stream, where a collective with a dead rank may be stuck.
            queued = self._device.record_event()
            while not queued.query():
                self._check_exit()
                time.sleep(_POLL_SECONDS)
        arrays.copy(into, source, non_blocking=True)

    def _blocks(self, array: Array) -> bool:
        """Return whether an array is on the disk, or in pageable memory beside a GPU."""
        if not isinstance(array, Tensor):
            return isinstance(array, DiskArray)
        return self._device.where.type == "cuda" and array.is_cpu and not array.is_pinned()

    def _check_exit(self) -> None:
        if self._mesh.world.give_up():
            raise CollectiveError("this rank is exiting")

    def _collective(self, work: Callable[[], None], request: CommRequest | None) -> Event:
        """Queue ``work`` on the collective stream, after the fence and the request's event."""
        after = [self.fence, request.after] if request else [self.fence]
        return self._device.collective.run(work, after, now=True)

    def _offload_grad(self, chunk: Chunk, request: CommRequest, adding: bool) -> Event:
        """In a single process, queue the download of a bucket to its shard, and measure its norms.

        If ``adding``, the stored gradient is uploaded and added first.
        """
        shard, fresh = chunk.shard, request.buffers[0]
        total, after = fresh, [request.after, self.fence]
        if adding:  # PCIe is idle upward in backward, so the sum is made on the device.
            total = request.buffers[1]
            after.append(self.upload(shard.grad, total, [request.after, shard.reduced]))

        disk = shard.grad.disk if isinstance(shard.grad, DiskArray) else None
        if (prefetched := shard.prefetched) is not None:
            prefetched.has_grad = True

        def work() -> None:
            if adding:
                total.add_(fresh)
            if prefetched is not None:
                prefetched.grad.copy_(total)
            self._copy(shard.grad, total)
            try:
                shard.record_norms(total)
            # Raised on the disk's thread it would be fatal, so measure the norms later.
            except torch.OutOfMemoryError:
                if disk is None:
                    raise
                self._without_norms.append(chunk)

        return (self._device.download if disk is None else disk.download).run(work, after)

    def _average(self, chunk: Chunk, request: CommRequest | None) -> None:
        """Reduce-scatter a chunk's gradients, and add their mean over all ranks to the shard."""
        shard, mesh = chunk.shard, self._mesh
        shard.before_adding(None)
        adding = bool(shard.filled)
        uploads = adding and shard.tier is not Tier.DEVICE
        zeros_bytes = chunk.grad_nbytes * (request is None)
        scratch = self._scratch_of(zeros_bytes + shard.grad.nbytes * uploads)
        if request is None:
            whole = scratch[:zeros_bytes].view(chunk.grad_dtype).zero_()
        else:
            whole = request.buffers[0]
        mesh.shards.reduce_scatter(whole)
        total = mesh.shards.part(whole)
        mesh.replicas.all_reduce(total)
        total.div_(mesh.size)
        if uploads:
            earlier = scratch[zeros_bytes:].view(total.dtype)
            self._copy(earlier, shard.grad)
            total.add_(earlier)
        elif adding:
            total.add_(arrays.in_memory(shard.grad))
        self._copy(shard.grad, total)
        shard.record_norms(total)
