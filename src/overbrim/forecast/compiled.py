"""What compiling a block does to its trace: operators between the matmuls are fused."""

from __future__ import annotations

from bisect import bisect_right

from overbrim.forecast.liveness import MetaTrace, TracedBlockCall


def fuse_allocations(trace: MetaTrace, call: TracedBlockCall, *, selective: bool) -> None:
    """After fusion, only matmul inputs and outputs are allocated. ``selective`` saves outputs."""
    starts = [allocation.allocated_at for allocation in trace.allocations]

    def made(after: float, until: float) -> slice:
        return slice(bisect_right(starts, after), bisect_right(starts, until))

    forward = [a for a in trace.allocations[made(call.entered, call.left)] if a not in call.outputs]
    ends = [a.freed_at for a in forward if call.reached < a.freed_at < float("inf")]
    for allocation in forward:
        if selective and allocation.low_rank:
            continue  # An adapter's output is added to its layer's, and only the sum is saved.
        if ends and (allocation.from_product or (allocation.into_product and not selective)):
            # The last matmul's result is not saved, and stands for the block's input, which is.
            allocation.freed_at = max(allocation.freed_at, (call.reached + max(ends)) / 2)
        elif allocation.into_product:
            allocation.freed_at = min(allocation.freed_at, call.left)
        elif not allocation.from_product:
            allocation.nbytes = 0
    for allocation in trace.allocations[made(call.reached, max(ends, default=0))]:
        allocation.nbytes *= allocation.from_product or allocation.into_product
