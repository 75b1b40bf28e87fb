"""The time of a step whose optimizer has no tuned kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.optim import Optimizer

from overbrim.engine import ParamInfo
from overbrim.optim.support import has_fused_kernel
from overbrim.planner.activation_profile import Profile
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request
from overbrim.planner.step import StepPlan
from overbrim.planner.timing import spill_seconds, step_seconds

# torch's own update rules pass over the state once for each operator, and Overbrim's Adam once.
_PASSES = 10


def has_stock_update(members: Sequence[ParamInfo], optimizers: Sequence[Optimizer]) -> bool:
    """Does most of the state go without the tuned kernel?"""
    balance = 0
    for member in members:
        if member.optimizer is not None:
            tuned = has_fused_kernel(optimizers[member.optimizer], member.dtype)
            balance += member.param.numel() * (-1 if tuned else 1)
    return balance > 0


def with_stock_time(step: StepPlan, request: Request, profile: Profile, rates: Rates) -> StepPlan:
    """Only the time changes, since training chooses its plan by the tuned kernel's speed."""
    rates = replace(rates, update_passes=_PASSES)
    if any(chunk.update_bytes for chunk in request.chunks):
        # The passes are on the device, and the host's state crosses the link once each way.
        both_ways = 2 * rates.duplex_bytes_per_second
        rates = replace(rates, host_update_bytes_per_second=_PASSES * both_ways)
    seconds = step_seconds(request, step.plan, profile, step.modes, rates)
    return replace(step, step_seconds=seconds + spill_seconds(profile, step.spilled_bytes, rates))
