"""A step's peaks, where they differ from the bounds that the planner adds up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch.optim import Optimizer

from overbrim.chunks.storage_format import StorageFormat
from overbrim.config import Config
from overbrim.engine import ParamInfo
from overbrim.forecast.liveness import Liveness, MetaTrace
from overbrim.forecast.meta_tracer import Allocation
from overbrim.optim.state_size import state_size
from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.packing import Pack
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request
from overbrim.planner.step import StepPlan, best_effort_step

Placed = list[tuple[ParamInfo, Placement]]


@dataclass(frozen=True)
class Peaks:
    """The peaks of one traced model, under any plan for it."""

    members: Sequence[ParamInfo]
    packs: Sequence[Pack]
    optimizers: Sequence[Optimizer]
    config: Config
    request: Request
    trace: MetaTrace
    liveness: Liveness

    def device_bytes(self, step: StepPlan, activation_bytes: int, micro_batches: int) -> int:
        """Return the device's peak. For one micro-batch on one rank, buffers fill in backward."""
        plan = step.plan
        if micro_batches > 1 or self.request.ranks > 1:  # The buffers may be full at any time.
            carry_bytes = self.request.device_carry_bytes(micro_batches)
            return plan.device_bytes + carry_bytes + activation_bytes
        transit = _in_transit(place(self.members, self.packs, plan), plan.transit_bytes, self.trace)
        lasting_bytes = plan.device_bytes - plan.transit_bytes
        return lasting_bytes + self.liveness.simulate_peak_bytes(step.modes, transit)

    def host_bytes(self, step: StepPlan, rates: Rates) -> int:
        """Return the host's peak. A long batch's first step may set it: its estimate leans high."""
        guess, request, config = self.trace.estimate, self.request, self.config
        first = best_effort_step(request, guess, rates, config.activations) if guess else None
        if first is None:
            return step.peak_host_bytes
        placed = place(self.members, self.packs, first.plan)
        unmade_bytes = _unmade_host_bytes(placed, self.optimizers, config.moments)
        return max(step.peak_host_bytes, first.peak_host_bytes - unmade_bytes // request.shards)


def place(members: Sequence[ParamInfo], packs: Sequence[Pack], plan: Plan) -> Placed:
    """Pair each parameter that is in a chunk with that chunk's placement."""
    packed = [member for member in members if not member.local]
    return [
        (packed[index], placement)
        for each, placement in zip(packs, plan.placements, strict=True)
        for index in each.items
    ]


def _in_transit(placed: Placed, transit_bytes: int, trace: MetaTrace) -> list[Allocation]:
    """Return the transit buffer as allocations, which appear as backward makes each gradient."""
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


def _unmade_host_bytes(placed: Placed, optimizers: Sequence[Optimizer], moments: str) -> int:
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
