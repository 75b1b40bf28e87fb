"""A step's peaks, where they differ from the bounds that the planner adds up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch.optim import Optimizer

from overbrim.chunks.storage_format import StorageFormat
from overbrim.engine.init.inspection import ParamInfo
from overbrim.forecast.liveness import MetaTrace
from overbrim.forecast.meta_tracer import Allocation
from overbrim.optim.state_size import state_size
from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.packing import Pack

Placed = list[tuple[ParamInfo, Placement]]


def place(members: Sequence[ParamInfo], packs: Sequence[Pack], plan: Plan) -> Placed:
    """Pair each parameter that is in a chunk with that chunk's placement."""
    packed = [member for member in members if not member.local]
    return [
        (packed[index], placement)
        for each, placement in zip(packs, plan.placements, strict=True)
        for index in each.items
    ]


def in_transit(placed: Placed, transit_bytes: int, trace: MetaTrace) -> list[Allocation]:
    """The buffers for gradients that leave the device fill only as backward makes those."""
    leaving = sorted(
        (trace.gradient_ticks[id(m.param)], m.format.grad_bytes(m.param.numel()))
        for m, at in placed
        if at.tier is not Tier.DEVICE and id(m.param) in trace.gradient_ticks
    )
    buffers = []
    for tick, nbytes in leaving:
        buffers.append(Allocation(min(nbytes, transit_bytes), tick))
        transit_bytes -= buffers[-1].nbytes
    return buffers


def unmade_host_bytes(placed: Placed, optimizers: Sequence[Optimizer], moments: str) -> int:
    """Return the optimizers' own state, which does not exist before the first update."""
    # Summed first, since ``state_size`` may try a step.
    numels = Counter[tuple[int, StorageFormat]]()
    for member, at in placed:
        if at.tier is Tier.HOST and member.optimizer is not None:
            numels[member.optimizer, member.format] += member.param.numel()
    return sum(
        numel * state_size(optimizers[index], format, moments).itemsize
        for (index, format), numel in numels.items()
    )
