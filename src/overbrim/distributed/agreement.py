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

_MOST_OPS = 64
_CALL_BYTES = 200
_LAYOUT = struct.Struct(f"<HB{_CALL_BYTES}p{2 * (_MOST_OPS + 1)}i")


class OpKind(enum.IntEnum):
    GATHER = 1
    REDUCE = 2
    DISCARD = 3  # forget all accumulated gradients
    BARRIER = 4  # a call that every rank makes


class ChunkOp(NamedTuple):
    kind: OpKind
    chunk: int = 0


class Status(enum.IntFlag):
    QUIET = 1  # asked for nothing lately
    AWAY = 2  # asked for nothing in a long while
    CLEAN = 4  # has no part in the accumulated gradients
    EXPIRED = 8  # waited longer than the time-out
    LEAVING = 16  # will ask for nothing more, but still serves
    GONE = 32  # will not even serve


@dataclass(frozen=True)
class Message:
    status: Status
    ops: tuple[ChunkOp, ...] = ()  # gathers and reduces, oldest first
    blocked_on: ChunkOp | None = None
    call: str = ""  # what it is blocked on, in the user's words

    def encode(self) -> bytes:
        ops = [self.blocked_on or (0, 0), *self.ops[:_MOST_OPS]]
        numbers = [number for op in ops for number in op]
        numbers += [0] * (2 * (_MOST_OPS + 1) - len(numbers))
        return _LAYOUT.pack(self.status, len(ops), self.call.encode(), *numbers)

    @staticmethod
    def decode(data: bytes) -> Message:
        status, count, call, *numbers = _LAYOUT.unpack(data)
        ops = [ChunkOp(OpKind(numbers[2 * i]), numbers[2 * i + 1]) for i in range(1, count)]
        blocked_on = ChunkOp(OpKind(numbers[0]), numbers[1]) if numbers[0] else None
        return Message(Status(status), tuple(ops), blocked_on, call.decode(errors="ignore"))

    def waits_to(self, kind: OpKind) -> bool:
        return self.blocked_on is not None and self.blocked_on.kind is kind


def decide(messages: Sequence[Message]) -> list[ChunkOp]:
    """Return what every rank does next. A rank serves what it did not ask for."""
    discarding = [m.waits_to(OpKind.DISCARD) for m in messages]
    if any(discarding) and all(
        asks or Status.CLEAN in m.status for asks, m in zip(discarding, messages, strict=True)
    ):
        return [ChunkOp(OpKind.DISCARD)]

    common = set.intersection(*(set(m.ops) for m in messages))
    if common:
        return [op for op in dict.fromkeys(messages[0].ops) if op in common]

    # A busy rank will probably ask for the same thing soon, so it gets a moment to do so.
    # Reduces wait longer: who takes part in one decides the rounding, which must not vary.
    for kind, idle in ((OpKind.GATHER, Status.QUIET), (OpKind.REDUCE, Status.AWAY)):
        needed = [m.blocked_on for m in messages if m.blocked_on and m.waits_to(kind)]
        if needed:
            settled = all(m.blocked_on or m.status & (idle | Status.LEAVING) for m in messages)
            return list(dict.fromkeys(needed)) if settled else []

    if all(m.waits_to(OpKind.BARRIER) and m.call == messages[0].call for m in messages):
        left_over = dict.fromkeys(op for m in messages for op in m.ops)
        return list(left_over) or [ChunkOp(OpKind.BARRIER)]
    return []


def is_deadlocked(messages: Sequence[Message]) -> bool:
    """When ``decide`` found nothing to do: is some rank waiting in vain?"""
    if any(Status.EXPIRED in m.status for m in messages):
        return True
    blocked = [m for m in messages if m.blocked_on]
    return bool(blocked) and all(m.blocked_on or Status.LEAVING in m.status for m in messages)
