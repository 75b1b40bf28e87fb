"""From a rehearsal that kept every activation to the memory of any other choice."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from overbrim.forecast.recorder import Life
from overbrim.planner.activation_profile import Block, Mode, Profile


@dataclass
class Call:
    """One forward of a repeated block: the ticks after ``entered``, up to and with ``left``."""

    block: int
    entered: int
    left: int
    seconds: float
    inputs: set[Life]
    outputs: set[Life]
    checkpoints_itself: bool
    reached: float = math.inf  # by backward
    saved: list[Life] = field(default_factory=list)


@dataclass
class Timeline:
    lives: list[Life]  # in order of birth
    held_bytes: int  # throughout: buffers and inputs
    calls: list[Call] = field(default_factory=list)
    turn: float = math.inf  # the first tick of backward
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    guessed: bool = False


class Choices:
    """The blocks that save something.

    One that the user checkpoints saves nothing, and its inputs are offloaded only on request.
    """

    def __init__(self, timeline: Timeline, activations: str) -> None:
        self._timeline = timeline
        births = [life.born for life in timeline.lives]
        blocks: defaultdict[int, list[Call]] = defaultdict(list)
        for call in timeline.calls:
            made = slice(bisect_right(births, call.entered), bisect_right(births, call.left))
            lasting = (life for life in timeline.lives[made] if call.reached < life.died < math.inf)
            call.saved = [life for life in lasting if life not in call.outputs]
            asked = activations == "offload" and call.checkpoints_itself
            if call.saved or (asked and call.reached < math.inf):
                blocks[call.block].append(call)
        self._blocks = list(blocks.values())
        # Masks and positions go to every block, and so stay on the device.
        self._users = Counter(life for call in timeline.calls for life in call.inputs)

    def _own_inputs(self, call: Call) -> list[Life]:
        return [life for life in call.inputs if self._users[life] == 1]

    def peak_bytes(self, modes: Sequence[Mode]) -> int:
        spans = {life: [(life.born, life.died)] for life in self._timeline.lives}
        for calls, mode in zip(self._blocks, modes, strict=True):
            for call in calls if mode is not Mode.KEEP else ():
                done = max((life.died for life in call.saved), default=call.reached)
                for life in call.saved:
                    spans[life] = [(life.born, life.born + 1), (call.reached, life.died)]
                for life in call.inputs:
                    spans[life] = [(life.born, max(spans[life][-1][1], done))]
                for life in self._own_inputs(call) if mode is Mode.OFFLOAD else ():
                    spans[life] = [(life.born, call.left + 1), (call.reached, spans[life][0][1])]
        changes: Counter[float] = Counter()
        for life, held in spans.items():
            for start, stop in held:
                changes[start] += life.nbytes
                changes[stop] -= life.nbytes
        levels = accumulate(changes[tick] for tick in sorted(changes))
        return self._timeline.held_bytes + max(levels, default=0)

    def _block(self, calls: Sequence[Call]) -> Block:
        inputs = [life for call in calls for life in self._own_inputs(call)]
        saved = sum(life.nbytes for call in calls for life in call.saved)
        # Recomputing holds inputs that keeping would have let go.
        dropped = sum(life.nbytes for life in inputs if life.died <= self._timeline.turn)
        seconds = sum(call.seconds for call in calls if call.saved)
        return Block(max(0, saved - dropped), sum(life.nbytes for life in inputs), seconds)

    def profile(self, micro_batches: int) -> Profile:
        return Profile(
            base_bytes=self.peak_bytes([Mode.RECOMPUTE] * len(self._blocks)),
            floor_bytes=self.peak_bytes([Mode.OFFLOAD] * len(self._blocks)),
            blocks=tuple(map(self._block, self._blocks)),
            forward_seconds=self._timeline.forward_seconds,
            backward_seconds=self._timeline.backward_seconds,
            micro_batches=micro_batches,
        )
