"""Derive a ``Profile`` from a meta run that kept every activation, by liveness analysis."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from overbrim.forecast.meta_tracer import Allocation
from overbrim.planner.activation_profile import Block, Mode, Profile


@dataclass
class TracedBlockCall:
    """One forward of a repeated block: the ticks after ``entered``, up to and with ``left``."""

    block: int
    entered: int
    left: int
    seconds: float
    inputs: set[Allocation]
    outputs: set[Allocation]
    checkpoints_itself: bool
    compiled: bool = False
    reached: float = math.inf  # the tick at which backward reaches it
    saved: list[Allocation] = field(default_factory=list)


@dataclass
class MetaTrace:
    """What a meta run allocated, and when its blocks ran. Times are ticks, one an operator."""

    allocations: list[Allocation]  # in the order that they were made
    held_bytes: int  # alive throughout: buffers and inputs
    calls: list[TracedBlockCall] = field(default_factory=list)
    backward_start: float = math.inf  # the first tick of backward
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    guessed: bool = False  # the model read a value that had to be guessed
    gradient_ticks: dict[int, int] = field(default_factory=dict)  # by the id of the parameter
    estimate: Profile | None = None  # of a long batch: what its first step is planned from


class Liveness:
    """Works out which allocations would be live together, were blocks recomputed or offloaded.

    It lists the blocks that save something. One that the user checkpoints saves nothing, and is
    listed only if ``activations`` is "offload", which moves its inputs.
    """

    def __init__(self, trace: MetaTrace, activations: str) -> None:
        self._trace = trace
        starts = [allocation.allocated_at for allocation in trace.allocations]
        blocks: defaultdict[int, list[TracedBlockCall]] = defaultdict(list)
        for call in trace.calls:
            made = slice(bisect_right(starts, call.entered), bisect_right(starts, call.left))
            inner = (each for each in trace.allocations[made] if each not in call.outputs)
            call.saved = [each for each in inner if call.reached < each.freed_at < math.inf]
            asked = activations == "offload" and call.checkpoints_itself
            if call.saved or (asked and call.reached < math.inf):
                blocks[call.block].append(call)
        self._blocks = list(blocks.values())
        # Masks and positions go to every block, and so stay on the device.
        self._users = Counter(allocation for call in trace.calls for allocation in call.inputs)

    def _own_inputs(self, call: TracedBlockCall) -> list[Allocation]:
        """Return the inputs that no other block call takes. Only those can be offloaded."""
        return [allocation for allocation in call.inputs if self._users[allocation] == 1]

    def simulate_peak_bytes(self, modes: Sequence[Mode], others: Sequence[Allocation] = ()) -> int:
        """Replay the trace under these modes, with ``others`` allocated too; return its peak."""
        allocations = *self._trace.allocations, *others
        spans = {each: [(each.allocated_at, each.freed_at)] for each in allocations}
        for calls, mode in zip(self._blocks, modes, strict=True):
            for call in calls if mode is not Mode.KEEP else ():
                done = max((each.freed_at for each in call.saved), default=call.reached)
                for each in call.saved:  # Dropped at once in forward, and made again in backward.
                    start = each.allocated_at
                    spans[each] = [(start, start + 1), (call.reached, each.freed_at)]
                for each in call.inputs:  # Held until the block's backward is done.
                    spans[each] = [(each.allocated_at, max(spans[each][-1][1], done))]
                for each in self._own_inputs(call) if mode is Mode.OFFLOAD else ():
                    ((start, stop),) = spans[each]
                    spans[each] = [(start, call.left + 1), (call.reached, stop)]
        changes: Counter[float] = Counter()
        for allocation, held in spans.items():
            for start, stop in held:
                changes[start] += allocation.nbytes
                changes[stop] -= allocation.nbytes
        levels = accumulate(changes[tick] for tick in sorted(changes))
        return self._trace.held_bytes + max(levels, default=0)

    def _block(self, calls: Sequence[TracedBlockCall]) -> Block:
        """Sum the calls of one block into its entry in the ``Profile``."""
        inputs = [allocation for call in calls for allocation in self._own_inputs(call)]
        saved = sum(allocation.nbytes for call in calls for allocation in call.saved)
        # Subtract inputs that only recomputation holds: a kept block frees them in forward.
        dropped = sum(each.nbytes for each in inputs if each.freed_at <= self._trace.backward_start)
        seconds = sum(call.seconds for call in calls if call.saved)
        return Block(max(0, saved - dropped), sum(each.nbytes for each in inputs), seconds)

    def profile(self, micro_batches: int) -> Profile:
        """Return the planner's description of the traced micro-batch."""
        return Profile(
            base_bytes=self.simulate_peak_bytes([Mode.RECOMPUTE] * len(self._blocks)),
            floor_bytes=self.simulate_peak_bytes([Mode.OFFLOAD] * len(self._blocks)),
            blocks=tuple(map(self._block, self._blocks)),
            forward_seconds=self._trace.forward_seconds,
            backward_seconds=self._trace.backward_seconds,
            micro_batches=micro_batches,
        )
