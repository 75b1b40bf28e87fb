"""Take gradients away during backward: gather each chunk's, then send them to their shard."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from torch import Tensor

from overbrim.chunks.chunk import Chunk
from overbrim.chunks.slot import Slot
from overbrim.engine.room import Room
from overbrim.memory.arrays import in_memory
from overbrim.optim.relay import Relay
from overbrim.parallel.agreement import Kind, Wish
from overbrim.parallel.link import Link, Ticket
from overbrim.planning.placement import Tier


@dataclass
class _Open:
    buffer: Tensor
    arrived: set[Slot] = field(default_factory=set)


class Outflow:
    """A gradient may come in instalments, so everything here adds, and may repeat."""

    def __init__(self, room: Room, link: Link, transit_bytes: int, *, alone: bool) -> None:
        self._room, self._link, self.transit_bytes, self._alone = room, link, transit_bytes, alone
        self.relay = Relay(room.tiers, alone=alone)  # It has our room until backward.
        self._open: dict[Chunk, _Open] = {}
        self._leaving: deque[Ticket] = deque()
        self.holding = 0  # how many ``no_sync`` blocks are open

    def add(self, slot: Slot, grad: Tensor) -> None:
        chunk, shard = slot.chunk, slot.chunk.shard
        self._room.timeline.passed("backward")
        if self._alone and shard.tier is Tier.DEVICE:
            _accumulate(slot, in_memory(shard.grad), shard.filled, grad)
            shard.measured = False
            return
        if chunk not in self._open:
            self._open[chunk] = _Open(self._borrow(chunk).zero_())
        waiting = self._open[chunk]
        _accumulate(slot, waiting.buffer, waiting.arrived, grad)
        if len(waiting.arrived) == len(chunk.slots) and not self.holding:
            self._send(chunk)

    def _borrow(self, chunk: Chunk) -> Tensor:
        self.relay.close()
        while self._leaving and (
            self._has_left(self._leaving[0])
            or self._leaving_bytes() + chunk.nbytes > self.transit_bytes
        ):
            self.retire_one()
        return self._room.borrow(chunk.numel, chunk.dtype, f"the gradients of {chunk}")

    def _leaving_bytes(self) -> int:
        return sum(buffer.nbytes for ticket in self._leaving for buffer in ticket.buffers)

    @staticmethod
    def _has_left(ticket: Ticket) -> bool:
        return ticket.mark is not None and ticket.mark.reached()

    def _send(self, chunk: Chunk) -> None:
        waiting = self._open.pop(chunk)  # First, so that making room cannot send it as well.
        buffers = [waiting.buffer]
        if self._alone and chunk.shard.filled:
            try:
                buffers.append(self._borrow(chunk))
            except BaseException:
                self._open[chunk] = waiting
                raise
        wish, after = Wish(Kind.REDUCE, chunk.index), self._room.tiers.device.mark()
        ticket = Ticket(wish, f"the gradients of {chunk}", buffers, after)
        try:
            self._leaving.append(self._link.post(ticket))
        except BaseException:
            self._room.tiers.device.join()
            for buffer in buffers:
                self._room.tiers.give_back(buffer)
            raise

    def retire_one(self) -> bool:
        """Free the oldest buffers. The compute stream waits for their transfer; the host not."""
        if not self._leaving:
            return False
        with self._room.timeline.wait("reduce", self._leaving[0].call):
            self._link.wait(self._leaving[0]).hold()
        for buffer in self._leaving.popleft().buffers:
            self._room.tiers.give_back(buffer)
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
        for ticket in self._leaving:
            with self._room.timeline.wait("reduce", ticket.call):
                self._link.wait(ticket)

    def retire_all(self) -> None:
        while self.retire_one():
            pass

    def discard(self) -> None:
        while self._open:
            self._room.tiers.give_back(self._open.popitem()[1].buffer)
        self._link.discard()
        self.retire_all()


def _accumulate(slot: Slot, buffer: Tensor, arrived: set[Slot], grad: Tensor) -> None:
    target = slot.within(buffer)
    if slot in arrived:
        target.add_(grad)
    else:
        target.copy_(grad)
        arrived.add(slot)
