"""Collect each chunk's gradients in a bucket during backward, and send it to the shard."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field

from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.distributed.agreement import ChunkOp, OpKind
from overbrim.distributed.communicator import CommRequest, Communicator
from overbrim.engine.timeline import Timeline
from overbrim.memory.arrays import in_memory
from overbrim.memory.buffer_pool import BufferPool
from overbrim.optim.gpu_assisted_update import GpuAssistedUpdate
from overbrim.placement import TERMS_IN_A_SUM, Tier

# With several ranks, under ``no_sync``. The shard then adds up such sums, and the errors of both
# must stay small.
_TERMS_IN_A_BUCKET = 8


@dataclass
class _Bucket:
    buffer: Tensor
    arrived: set[Slot] = field(default_factory=set)
    terms: Counter[Slot] = field(default_factory=Counter)
    # The slots that the latest backward has reached. It is full when they are all of them.
    backward: int = -1
    fresh: set[Slot] = field(default_factory=set)


class GradReducer:
    """A gradient may arrive several times, so everything here adds, and may repeat.

    Autograd's thread fills buckets on the compute stream; the user's thread flushes them. A bucket
    is in ``_filling`` until it is sent, and then in ``_in_flight`` until the compute stream waits
    for its transfer. Side streams use it only in between.
    """

    def __init__(
        self,
        buffer_pool: BufferPool,
        communicator: Communicator,
        timeline: Timeline,
        transit_bytes: int,
        *,
        alone: bool,
    ) -> None:
        self._buffer_pool, self._communicator, self._timeline = buffer_pool, communicator, timeline
        self.transit_bytes, self._alone = transit_bytes, alone
        # It uses ``transit_bytes`` from the step until the next backward.
        self.gpu_assist = GpuAssistedUpdate(buffer_pool.tiers, alone=alone)
        self._filling: dict[Chunk, _Bucket] = {}
        self._in_flight: deque[CommRequest] = deque()
        self.no_sync_depth = 0  # how many ``no_sync`` blocks are open
        self.sums_on_device = False
        # Backwards in this step, and in the one before. A wrong guess costs time, never a result.
        self._backwards = self._expected_backwards = 0

    @property
    def keeps_buckets(self) -> bool:
        """Is another backward expected to add to them?"""
        more = self._backwards + 1 < self._expected_backwards
        return self.no_sync_depth > 0 or (self.sums_on_device and more)

    def end_backward(self, *, outermost: bool) -> None:
        if not self.keeps_buckets and (outermost or not self.sums_on_device):
            self.flush()
        self._backwards += outermost

    def end_step(self) -> None:
        if self._backwards:  # A second optimizer's step has none.
            self._expected_backwards, self._backwards = self._backwards, 0

    def add(self, slot: Slot, grad: Tensor) -> None:
        chunk, shard = slot.chunk, slot.chunk.shard
        self._timeline.passed("backward")
        if self._alone and shard.tier is Tier.DEVICE:
            shard.before_adding(slot)
            _accumulate(slot, in_memory(shard.grad), shard.filled, grad)
            shard.norms_valid = False
            return
        held = self._filling.get(chunk)
        most_terms = TERMS_IN_A_SUM if self._alone else _TERMS_IN_A_BUCKET
        if held and chunk.format.carries and held.terms[slot] >= most_terms:
            self._send(chunk)
        if chunk not in self._filling:
            self._filling[chunk] = _Bucket(self._borrow(chunk).zero_())
        bucket = self._filling[chunk]
        bucket.terms[slot] += 1
        _accumulate(slot, bucket.buffer, bucket.arrived, grad)
        if bucket.backward != self._backwards:
            bucket.backward, bucket.fresh = self._backwards, set()
        bucket.fresh.add(slot)
        if len(bucket.fresh) == len(chunk.slots) and not self.keeps_buckets:
            self._send(chunk)

    def _borrow(self, chunk: Chunk) -> Tensor:
        self.gpu_assist.close()
        while self._in_flight and (
            self._is_done(self._in_flight[0])
            or self._in_flight_bytes() + chunk.grad_nbytes > self.transit_bytes
        ):
            self.retire_one()
        return self._buffer_pool.borrow(chunk.numel, chunk.grad_dtype, f"the gradients of {chunk}")

    def _in_flight_bytes(self) -> int:
        return sum(buffer.nbytes for request in self._in_flight for buffer in request.buffers)

    @staticmethod
    def _is_done(request: CommRequest) -> bool:
        return request.event is not None and request.event.query()

    def _send(self, chunk: Chunk) -> None:
        bucket = self._filling.pop(chunk)  # First, so that making room cannot send it as well.
        buffers = [bucket.buffer]
        if self._alone and chunk.shard.filled:
            try:
                buffers.append(self._borrow(chunk))
            except BaseException:
                self._filling[chunk] = bucket
                raise
        op, after = (
            ChunkOp(OpKind.REDUCE, chunk.index),
            self._buffer_pool.tiers.device.record_event(),
        )
        terms = max(bucket.terms.values())
        request = CommRequest(op, f"the gradients of {chunk}", buffers, after, terms=terms)
        try:
            self._in_flight.append(self._communicator.post(request))
        except BaseException:
            self._buffer_pool.tiers.device.join()
            for buffer in buffers:
                self._buffer_pool.tiers.give_back(buffer)
            raise

    def retire_one(self) -> bool:
        """Free the oldest buffers. The compute stream waits for their transfer; the host not."""
        if not self._in_flight:
            return False
        with self._timeline.wait("reduce", self._in_flight[0].call):
            self._communicator.wait(self._in_flight[0]).wait()
        for buffer in self._in_flight.popleft().buffers:
            self._buffer_pool.tiers.give_back(buffer)
        return True

    def send_one(self) -> bool:
        if not self._filling:
            return False
        self._send(next(iter(self._filling)))
        return True

    def flush(self) -> None:
        """Send what is still filling, and wait until the ranks have agreed on all of it."""
        while self.send_one():
            pass
        for request in self._in_flight:
            with self._timeline.wait("reduce", request.call):
                self._communicator.wait(request)

    def retire_all(self) -> None:
        while self.retire_one():
            pass

    def discard(self) -> None:
        while self._filling:
            self._buffer_pool.tiers.give_back(self._filling.popitem()[1].buffer)
        self._communicator.discard()
        self.retire_all()


def _accumulate(slot: Slot, buffer: Tensor, arrived: set[Slot], grad: Tensor) -> None:
    target = slot.within(buffer)
    if slot in arrived:
        target.add_(grad)
    else:
        target.copy_(grad)
        arrived.add(slot)
