"""The description of a step's activations that the planner reads, and the arithmetic on it.

A ``Profile`` has three sources: ``profile/estimate.py`` guesses one from the weights' dimensions,
``profile/tracer.py`` traces a real step, and ``forecast/liveness.py`` derives one from a meta run.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace


class Mode(enum.Enum):
    """What becomes of a block's activations between forward and backward."""

    KEEP = "keep"
    RECOMPUTE = "recompute"
    OFFLOAD = "offload"  # recomputed, from inputs that wait on the host


@dataclass(frozen=True)
class Block:
    """A repeated block whose mode the planner chooses. One that the user checkpoints is not."""

    saved_bytes: int  # what it saves for backward if it is kept, beside its inputs
    input_bytes: int
    forward_seconds: float

    def extra_bytes(self, mode: Mode) -> int:
        """Return the device memory that it holds until backward, relative to recomputing it."""
        return {Mode.KEEP: self.saved_bytes, Mode.OFFLOAD: -self.input_bytes}.get(mode, 0)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One micro-batch on one rank. Times are of compute alone, with every block kept."""

    # The peak of device memory that is not model state, with every block recomputed.
    base_bytes: int
    # That peak with every block's input offloaded, where it is known.
    floor_bytes: int = 0
    blocks: tuple[Block, ...] = ()
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    micro_batches: int = 1


def offloaded_bytes(profile: Profile, modes: Sequence[Mode]) -> int:
    """Return the host memory that the inputs of offloaded blocks take."""
    pairs = zip(profile.blocks, modes, strict=True)
    return sum(block.input_bytes for block, mode in pairs if mode is Mode.OFFLOAD)


def kept_bytes(profile: Profile, modes: Sequence[Mode]) -> int:
    """Return the device memory that kept blocks hold, beside their inputs."""
    pairs = zip(profile.blocks, modes, strict=True)
    return sum(block.saved_bytes for block, mode in pairs if mode is Mode.KEEP)


def peak_bytes(profile: Profile, modes: Sequence[Mode]) -> int:
    """Return the most device memory, beside model state, that a step takes in these modes."""
    pairs, kept = zip(profile.blocks, modes, strict=True), kept_bytes(profile, modes)
    offloaded = [block for block, mode in pairs if mode is Mode.OFFLOAD]
    if not offloaded:
        return profile.base_bytes + kept
    # One input is in use while the next is prefetched.
    in_flight_bytes = 2 * max(block.input_bytes for block in offloaded)
    freed = max(0, offloaded_bytes(profile, modes) - in_flight_bytes)
    floor = max(
        profile.floor_bytes, in_flight_bytes + max(block.saved_bytes for block in offloaded)
    )
    return max(profile.base_bytes - freed, min(floor, profile.base_bytes)) + kept


def least_base_bytes(blocks: Sequence[Block]) -> int:
    """Return a bound on ``base_bytes``: all inputs, and one block's activations and gradients."""
    largest_bytes = max((block.saved_bytes for block in blocks), default=0)
    return sum(block.input_bytes for block in blocks) + 2 * largest_bytes


def slowed(profile: Profile, factor: float) -> Profile:
    """Return the profile with every time multiplied by ``factor``."""
    return replace(
        profile,
        blocks=tuple(
            replace(b, forward_seconds=b.forward_seconds * factor) for b in profile.blocks
        ),
        forward_seconds=profile.forward_seconds * factor,
        backward_seconds=profile.backward_seconds * factor,
    )


def grown(profile: Profile, factor: float) -> Profile:
    """Predict the profile of a batch ``factor`` times the size."""
    blocks = tuple(
        Block(int(b.saved_bytes * factor), int(b.input_bytes * factor), b.forward_seconds)
        for b in profile.blocks
    )
    base, floor = int(profile.base_bytes * factor), int(profile.floor_bytes * factor)
    return slowed(replace(profile, base_bytes=base, floor_bytes=floor, blocks=blocks), factor)
