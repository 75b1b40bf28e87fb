"""What the ranks tell each other in a round, and the rule that picks the next collectives.

Every rank applies the same pure rule to the same messages, so all run the same collectives in
the same order, whatever path each took through the model.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MAX_OPS = 64
_CALL_BYTES = 200
_WIRE_FORMAT = struct.Struct(f"<HB{_CALL_BYTES}p{2 * (_MAX_OPS + 1)}i")


class OpKind(enum.IntEnum):
    GATHER = 1
    REDUCE = 2
    DISCARD = 3  # drop all accumulated gradients
    BARRIER = 4  # a call that every rank makes
    MASTER = 5  # assemble one parameter's master; its index counts parameters, not chunks


class ChunkOp(NamedTuple):
    """A collective, and the index of the chunk that a gather or a reduce is for."""

    kind: OpKind
    chunk: int = 0


class Status(enum.IntFlag):
    IDLE = 1  # posted no request in the last 30 ms
    LONG_IDLE = 2  # posted none in the last few seconds
    NO_GRADS = 4  # has added nothing to the gradients, so a discard need not wait for it
    TIMED_OUT = 8  # waited longer than the time-out
    CLOSING = 16  # will post no more requests, but still joins the others' collectives
    EXITED = 32  # will join no more collectives


_SERVED_WHEN = {(OpKind.GATHER, OpKind.MASTER): Status.IDLE, (OpKind.REDUCE,): Status.LONG_IDLE}


@dataclass(frozen=True)
class Message:
    """One rank's state in one round. It encodes to a fixed size, for an all-gather."""

    status: Status
    ops: tuple[ChunkOp, ...] = ()  # gathers and reduces, oldest first
    blocked_on: ChunkOp | None = None
    call: str = ""  # what it is blocked on, in the user's words

    def encode(self) -> bytes:
        ops = [self.blocked_on or (0, 0), *self.ops[:_MAX_OPS]]
        numbers = [number for op in ops for number in op]
        numbers += [0] * (2 * (_MAX_OPS + 1) - len(numbers))
        return _WIRE_FORMAT.pack(self.status, len(ops), self.call.encode(), *numbers)

    @staticmethod
    def decode(data: bytes) -> Message:
        status, count, call, *numbers = _WIRE_FORMAT.unpack(data)
        ops = [ChunkOp(OpKind(numbers[2 * i]), numbers[2 * i + 1]) for i in range(1, count)]
        blocked_on = ChunkOp(OpKind(numbers[0]), numbers[1]) if numbers[0] else None
        return Message(Status(status), tuple(ops), blocked_on, call.decode(errors="ignore"))

    def waits_to(self, kind: OpKind) -> bool:
        return self.blocked_on is not None and self.blocked_on.kind is kind


def decide(messages: Sequence[Message]) -> list[ChunkOp]:
    """Return the collectives that every rank runs next, in order; none if all should wait.

    A rank joins each of them, also those that it did not request. The first rule that applies wins:

    1. A discard, if every rank waits for it or has no gradients.
    2. The gathers and reduces that every rank has requested.
    3. The gathers and masters, or else the reduces, that ranks are blocked on, once none is busy.
    4. A barrier that every rank waits in, after all requests that are still pending.
    """
    discarding = [m.waits_to(OpKind.DISCARD) for m in messages]
    if any(discarding) and all(
        asks or Status.NO_GRADS in m.status for asks, m in zip(discarding, messages, strict=True)
    ):
        return [ChunkOp(OpKind.DISCARD)]

    common = set.intersection(*(set(m.ops) for m in messages))
    if common:
        return [op for op in dict.fromkeys(messages[0].ops) if op in common]

    # A busy rank will probably ask for the same thing soon, so it gets a moment to do so.
    # Reduces wait longer: who takes part in one decides the rounding, which must not vary.
    for kinds, idle in _SERVED_WHEN.items():
        needed = [m.blocked_on for m in messages if m.blocked_on and m.blocked_on.kind in kinds]
        if needed:
            all_idle = all(m.blocked_on or m.status & (idle | Status.CLOSING) for m in messages)
            return list(dict.fromkeys(needed)) if all_idle else []

    if all(m.waits_to(OpKind.BARRIER) and m.call == messages[0].call for m in messages):
        pending = dict.fromkeys(op for m in messages for op in m.ops)
        return list(pending) or [ChunkOp(OpKind.BARRIER)]
    return []


def is_deadlocked(messages: Sequence[Message]) -> bool:
    """After ``decide`` returned nothing: has a wait timed out, or can it never end?"""
    if any(Status.TIMED_OUT in m.status for m in messages):
        return True
    blocked = [m for m in messages if m.blocked_on]
    return bool(blocked) and all(m.blocked_on or Status.CLOSING in m.status for m in messages)
