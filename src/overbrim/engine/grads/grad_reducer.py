"""Take gradients away during backward: gather each chunk's, then send them to their shard."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.distributed.agreement import ChunkOp, OpKind
from overbrim.distributed.communicator import CommRequest, Communicator
from overbrim.memory.arrays import in_memory
from overbrim.memory.buffer_pool import BufferPool
from overbrim.optim.gpu_assisted_update import GpuAssistedUpdate
from overbrim.placement import Tier


@dataclass
class _Open:
    buffer: Tensor
    arrived: set[Slot] = field(default_factory=set)


class GradReducer:
    """A gradient may come in instalments, so everything here adds, and may repeat."""

    def __init__(
        self,
        buffer_pool: BufferPool,
        communicator: Communicator,
        transit_bytes: int,
        *,
        alone: bool,
    ) -> None:
        self._buffer_pool, self._communicator, self.transit_bytes, self._alone = (
            buffer_pool,
            communicator,
            transit_bytes,
            alone,
        )
        self.gpu_assist = GpuAssistedUpdate(
            buffer_pool.tiers, alone=alone
        )  # It has our room until backward.
        self._open: dict[Chunk, _Open] = {}
        self._leaving: deque[CommRequest] = deque()
        self.holding = 0  # how many ``no_sync`` blocks are open

    def add(self, slot: Slot, grad: Tensor) -> None:
        chunk, shard = slot.chunk, slot.chunk.shard
        self._buffer_pool.timeline.passed("backward")
        if self._alone and shard.tier is Tier.DEVICE:
            _accumulate(slot, in_memory(shard.grad), shard.filled, grad)
            shard.norms_valid = False
            return
        if chunk not in self._open:
            self._open[chunk] = _Open(self._borrow(chunk).zero_())
        waiting = self._open[chunk]
        _accumulate(slot, waiting.buffer, waiting.arrived, grad)
        if len(waiting.arrived) == len(chunk.slots) and not self.holding:
            self._send(chunk)

    def _borrow(self, chunk: Chunk) -> Tensor:
        self.gpu_assist.close()
        while self._leaving and (
            self._has_left(self._leaving[0])
            or self._leaving_bytes() + chunk.grad_nbytes > self.transit_bytes
        ):
            self.retire_one()
        return self._buffer_pool.borrow(chunk.numel, chunk.grad_dtype, f"the gradients of {chunk}")

    def _leaving_bytes(self) -> int:
        return sum(buffer.nbytes for request in self._leaving for buffer in request.buffers)

    @staticmethod
    def _has_left(request: CommRequest) -> bool:
        return request.event is not None and request.event.query()

    def _send(self, chunk: Chunk) -> None:
        waiting = self._open.pop(chunk)  # First, so that making room cannot send it as well.
        buffers = [waiting.buffer]
        if self._alone and chunk.shard.filled:
            try:
                buffers.append(self._borrow(chunk))
            except BaseException:
                self._open[chunk] = waiting
                raise
        op, after = (
            ChunkOp(OpKind.REDUCE, chunk.index),
            self._buffer_pool.tiers.device.record_event(),
        )
        request = CommRequest(op, f"the gradients of {chunk}", buffers, after)
        try:
            self._leaving.append(self._communicator.post(request))
        except BaseException:
            self._buffer_pool.tiers.device.join()
            for buffer in buffers:
                self._buffer_pool.tiers.give_back(buffer)
            raise

    def retire_one(self) -> bool:
        """Free the oldest buffers. The compute stream waits for their transfer; the host not."""
        if not self._leaving:
            return False
        with self._buffer_pool.timeline.wait("reduce", self._leaving[0].call):
            self._communicator.wait(self._leaving[0]).wait()
        for buffer in self._leaving.popleft().buffers:
            self._buffer_pool.tiers.give_back(buffer)
        return True

    def send_one(self) -> bool:
        if not self._open:
            return False
        self._send(next(iter(self._open)))
        return True

    def flush(self) -> None:
        """Send what is still open, and wait until the ranks have agreed on all of it."""
        while self.send_one():
            pass
        for request in self._leaving:
            with self._buffer_pool.timeline.wait("reduce", request.call):
                self._communicator.wait(request)

    def retire_all(self) -> None:
        while self.retire_one():
            pass

    def discard(self) -> None:
        while self._open:
            self._buffer_pool.tiers.give_back(self._open.popitem()[1].buffer)
        self._communicator.discard()
        self.retire_all()


def _accumulate(slot: Slot, buffer: Tensor, arrived: set[Slot], grad: Tensor) -> None:
    target = slot.within(buffer)
    if slot in arrived:
        target.add_(grad)
    else:
        target.copy_(grad)
        arrived.add(slot)
