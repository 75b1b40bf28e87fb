"""Collect each chunk's gradients in a bucket during backward, and send it to the shard.

Sending is a reduce-scatter on several ranks, and a download in a single process.
"""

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

# The most micro-batches that a half-precision bucket sums under ``no_sync`` on several ranks. The
# shard then adds up such sums, and both rounding errors must stay small.
_TERMS_IN_A_BUCKET = 8


@dataclass
class _Bucket:
    """An unsharded device buffer for one chunk's gradients.

    ``terms`` counts each slot's additions.
    """

    buffer: Tensor
    arrived: set[Slot] = field(default_factory=set)
    terms: Counter[Slot] = field(default_factory=Counter)
    # ``fresh`` has the slots that backward number ``backward`` has reached. With all, it is full.
    backward: int = -1
    fresh: set[Slot] = field(default_factory=set)


class GradReducer:
    """Accumulates gradients in buckets, and bounds the memory of those in flight.

    Autograd's thread fills buckets on the compute stream, and the user's thread flushes them. A
    bucket is in ``_filling`` until it is sent, and then in ``_in_flight`` until the compute stream
    waits for its transfer. Side streams use it only while it is in flight.
    """

    def __init__(
        self,
        buffer_pool: BufferPool,
        communicator: Communicator,
        timeline: Timeline,
        gpu_assist: GpuAssistedUpdate,
        transit_bytes: int,
        *,
        alone: bool,
    ) -> None:
        self._buffer_pool, self._communicator, self._timeline = buffer_pool, communicator, timeline
        self._tiers, self.transit_bytes, self._alone = buffer_pool.tiers, transit_bytes, alone
        # The GPU-assisted update borrows ``transit_bytes`` from the step until the next backward.
        self.gpu_assist = gpu_assist
        self._filling: dict[Chunk, _Bucket] = {}
        self._in_flight: deque[CommRequest] = deque()
        self.no_sync_depth = 0  # how many ``no_sync`` blocks are open
        self.sums_on_device = False
        self.keeps_long_sums = False  # True once the user reads buckets, which sending would empty
        # Backward passes so far in this step, and in the previous step, which predicts this one.
        self._backwards = self._expected_backwards = 0

    @property
    def keeps_buckets(self) -> bool:
        """Whether full buckets stay unsent, because another backward is expected to add to them."""
        more = self._backwards + 1 < self._expected_backwards
        return self.no_sync_depth > 0 or (self.sums_on_device and more)

    @property
    def in_last_backward(self) -> bool:
        """Whether a step is expected to follow this backward."""
        return self._backwards + 1 == self._expected_backwards

    def end_backward(self, *, outermost: bool) -> None:
        """Flush the buckets unless they are being kept, and count an ``outermost`` backward.

        A nested backward, as in reentrant checkpointing, does not flush sums that stay on the
        device.
        """
        if not self.keeps_buckets and (outermost or not self.sums_on_device):
            self.flush()
        self._backwards += outermost

    def end_step(self) -> bool:
        """Predict the next step's backward passes from this one's. Return whether it had any."""
        if had_any := self._backwards > 0:  # A second optimizer's step has none.
            self._expected_backwards, self._backwards = self._backwards, 0
        return had_any

    def add(self, slot: Slot, grad: Tensor) -> None:
        """Add a gradient to its chunk's bucket, and send the bucket once all slots have arrived.

        A single process adds straight to a shard that is on the device. A half-precision bucket is
        sent early once it has summed too many terms.
        """
        chunk, shard = slot.chunk, slot.chunk.shard
        self._timeline.passed("backward")
        if self._alone and shard.tier is Tier.DEVICE:
            shard.before_adding(slot)
            _accumulate(slot, in_memory(shard.grad), shard.filled, grad)
            shard.norms_valid = False
            return
        held = self._filling.get(chunk)
        most_terms = TERMS_IN_A_SUM if self._alone or self.keeps_long_sums else _TERMS_IN_A_BUCKET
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

    def unsent(self, slot: Slot) -> tuple[Tensor | None, int]:
        """Return a view of the slot's sum in its bucket, if any, and the number of its terms."""
        bucket = self._filling.get(slot.chunk)
        if bucket is None or slot not in bucket.arrived:
            return None, 0
        return slot.within(bucket.buffer), bucket.terms[slot]

    def _borrow(self, chunk: Chunk) -> Tensor:
        """Allocate a gradient buffer, after freeing sent ones that are done or over budget."""
        self.gpu_assist.close()
        while self._in_flight:
            event = self._in_flight[0].event
            sent_bytes = sum(buffer.nbytes for each in self._in_flight for buffer in each.buffers)
            done = event is not None and event.query()
            if not done and sent_bytes + chunk.grad_nbytes <= self.transit_bytes:
                break
            self.retire_one()
        return self._buffer_pool.borrow(chunk.numel, chunk.grad_dtype, f"the gradients of {chunk}")

    def _send(self, chunk: Chunk) -> None:
        """Post a chunk's bucket for reduction, to start once the compute stream has filled it.

        In a single process, a second buffer receives the stored gradient, to add the two on the
        device.
        """
        bucket = self._filling.pop(chunk)  # Pop first, so that making room cannot send it too.
        buffers = [bucket.buffer]
        if self._alone and chunk.shard.filled:
            try:
                buffers.append(self._borrow(chunk))
            except BaseException:
                self._filling[chunk] = bucket
                raise
        op, after = ChunkOp(OpKind.REDUCE, chunk.index), self._tiers.device.record_event()
        terms = max(bucket.terms.values())
        request = CommRequest(op, f"the gradients of {chunk}", buffers, after, terms=terms)
        try:
            self._in_flight.append(self._communicator.post(request))
        except BaseException:
            self._tiers.device.join()
            for buffer in buffers:
                self._tiers.give_back(buffer)
            raise

    def retire_one(self) -> bool:
        """Free the oldest sent bucket, and return False if there is none.

        The compute stream waits for its transfer. The host waits only until that is launched.
        """
        if not self._in_flight:
            return False
        with self._timeline.wait("reduce", self._in_flight[0].call):
            self._communicator.wait(self._in_flight[0]).wait()
        for buffer in self._in_flight.popleft().buffers:
            self._tiers.give_back(buffer)
        return True

    def send_one(self) -> bool:
        """Send the oldest bucket, even if it is not full. Return False if there is none."""
        if not self._filling:
            return False
        self._send(next(iter(self._filling)))
        return True

    def flush(self) -> None:
        """Send all buckets, and block until each reduce has been launched."""
        while self.send_one():
            pass
        for request in self._in_flight:
            with self._timeline.wait("reduce", request.call):
                self._communicator.wait(request)

    def retire_all(self) -> None:
        """Free all sent buckets, making the compute stream wait for their transfers."""
        while self.retire_one():
            pass

    def discard(self) -> None:
        """Drop the unsent buckets and all stored gradients, after the user has cleared them all."""
        while self._filling:
            self._tiers.give_back(self._filling.popitem()[1].buffer)
        self._communicator.discard()
        self.retire_all()


def _accumulate(slot: Slot, buffer: Tensor, arrived: set[Slot], grad: Tensor) -> None:
    """Add ``grad`` to the slot's part of ``buffer``, or copy it there if it is the first."""
    target = slot.within(buffer)
    if slot in arrived:
        target.add_(grad)
    else:
        target.copy_(grad)
        arrived.add(slot)
