"""What one step needs beside the model's state, whether traced or worked out from shapes."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass


class Mode(enum.Enum):
    """What becomes of a block's activations between forward and backward."""

    KEEP = "keep"
    RECOMPUTE = "recompute"
    OFFLOAD = "offload"  # recomputed, from inputs that wait on the host


@dataclass(frozen=True)
class Block:
    """A repeated block whose mode is ours to choose. Those the user checkpoints are not listed."""

    saved_bytes: int  # what keeping it holds beyond its inputs
    input_bytes: int
    forward_seconds: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One micro-batch on one rank. Times are of compute alone, with every block kept."""

    # The peak of device memory that is not model state, with every block recomputed.
    base_bytes: int
    # What offloading cannot bring the peak below, where that is known.
    floor_bytes: int = 0
    blocks: tuple[Block, ...] = ()
    forward_seconds: float
    backward_seconds: float
    micro_batches: int = 1


def offloaded_bytes(profile: Profile, modes: Sequence[Mode]) -> int:
    pairs = zip(profile.blocks, modes, strict=True)
    return sum(block.input_bytes for block, mode in pairs if mode is Mode.OFFLOAD)


def peak_bytes(profile: Profile, modes: Sequence[Mode]) -> int:
    """Return the most device memory, beside model state, that a step takes in these modes."""
    pairs = list(zip(profile.blocks, modes, strict=True))
    kept = sum(block.saved_bytes for block, mode in pairs if mode is Mode.KEEP)
    away = [block for block, mode in pairs if mode is Mode.OFFLOAD]
    if not away:
        return profile.base_bytes + kept
    # One input is in use, and the next is on its way.
    travelling = 2 * max(block.input_bytes for block in away)
    freed = max(0, offloaded_bytes(profile, modes) - travelling)
    floor = max(profile.floor_bytes, travelling + max(block.saved_bytes for block in away))
    return max(profile.base_bytes - freed, min(floor, profile.base_bytes)) + kept
