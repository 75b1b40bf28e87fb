"""Plan a whole step: the mode of each block, and the chunks' placement in the memory that is left.

The blocks' modes are searched as one number, the *level*: see ``_modes``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from overbrim.errors import DoesNotFit
from overbrim.placement import Plan, Tier
from overbrim.planner.activation_profile import Mode, Profile, offloaded_bytes, peak_bytes
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request
from overbrim.planner.search import (
    find_offloading_plan,
    find_plan,
    find_streaming_plan,
    nearest_plan,
)
from overbrim.planner.shortfall import describe, least, remedies
from overbrim.planner.spill import activation_staging_bytes
from overbrim.planner.timing import spill_seconds, step_seconds

# Activations get a margin for the allocator's rounding, library workspaces and uneven batches.
_MARGIN_SHARE, _MARGIN_BYTES = 0.06, 256 << 20
# Among plans within this factor of the fastest, the one that keeps most blocks wins.
_NEAR_TIE = 1.01
# Another placement must be this much faster than the first, which streams and offloads least.
_WORTH_CHANGING = 1.03
_MOST_BATCH_DIVISOR, _CUTS, _GRID_STEPS = 1024, 128, 8


@dataclass(frozen=True)
class StepPlan:
    """The chunks' placement and the blocks' modes, with the memory and time that they take."""

    plan: Plan
    modes: tuple[Mode, ...]
    reserve_bytes: int  # for activations, with the margin
    peak_device_bytes: int  # model state and activations, without the margin
    peak_host_bytes: int  # model state and offloaded inputs
    step_seconds: float
    spilled_bytes: int = 0  # of the offloaded inputs: those of the first blocks, which wait on disk


def plan_step(request: Request, profile: Profile, rates: Rates, activations: str) -> StepPlan:
    """Return the fastest plan that fits. ``activations`` is the setting from ``Config``.

    A profile of no bytes reserves none, which suits a device whose budget counts state alone.
    """
    if (found := find_step(request, profile, rates, activations)) is None:
        raise DoesNotFit(_shortfall(request, profile, activations))
    return found


def find_step(
    request: Request, profile: Profile, rates: Rates, activations: str
) -> StepPlan | None:
    """Return ``plan_step``'s result, or None. It skips the slow search for remedies."""

    @functools.cache
    def at(level: int) -> StepPlan | None:
        """Plan one level, with offloaded inputs on the host or, if that is better, on disk."""
        modes = _modes(profile, level)
        hosted = with_modes(modes, 0)
        spillable = _spillable_bytes(request, profile, modes)
        if not spillable or (hosted and not hosted.plan.disk_bytes):
            return hosted
        if (spilling := with_modes(modes, spillable)) is None:
            return hosted
        spare_bytes = request.host_bytes - spilling.peak_host_bytes
        spilling = with_modes(modes, max(1, spillable - spare_bytes)) or spilling
        return hosted if hosted and hosted.step_seconds < spilling.step_seconds else spilling

    def with_modes(modes: tuple[Mode, ...], spilled_bytes: int) -> StepPlan | None:
        left = _leaving_room(request, profile, modes, spilled_bytes)
        if (found := _fastest_plan(left, profile, modes, rates)) is None:
            return None
        if found[0].host_bytes and profile.micro_batches > 1 and request.ranks == 1:
            summing = _fastest_plan(replace(left, sums_on_device=True), profile, modes, rates)
            found = summing if summing and summing[1] < found[1] else found
        plan, seconds = found
        return StepPlan(
            plan,
            modes,
            left.reserve_bytes,
            plan.device_bytes + peak_bytes(profile, modes),
            plan.host_bytes + request.host_bytes - left.host_bytes,
            seconds + spill_seconds(profile, spilled_bytes, rates),
            spilled_bytes,
        )

    levels = _levels(profile, activations)
    top = at(levels[-1])
    if top and all(each.tier is Tier.DEVICE and each.resident for each in top.plan.placements):
        return top
    return _fastest(at, levels) if any(map(at, levels)) else None


def best_effort_step(
    request: Request, profile: Profile, rates: Rates, activations: str
) -> StepPlan | None:
    """Plan as ``find_step``, and if nothing fits, free as much of the device as can be freed.

    A profile may overestimate, so training lets the step try.
    """
    if (found := find_step(request, profile, rates, activations)) is not None:
        return found
    # Try offloading first: under a reduced profile, keeping the inputs would wrongly seem to fit.
    may_choose = activations == "auto" and profile.blocks
    settings = ("offload", "auto") if may_choose else (activations,)
    return next(filter(None, (_cut_to_fit(request, profile, rates, s) for s in settings)), None)


def _cut_to_fit(
    request: Request, profile: Profile, rates: Rates, activations: str
) -> StepPlan | None:
    """Plan for the largest fraction of the profile's ``base_bytes`` that fits."""

    @functools.cache
    def smaller(cuts: int) -> StepPlan | None:
        base_bytes = profile.base_bytes - profile.base_bytes * cuts // _CUTS
        return find_step(request, replace(profile, base_bytes=base_bytes), rates, activations)

    # Cut as little as possible, since state takes whatever room the profile leaves.
    cuts = least(lambda n: smaller(n) is not None, 0, _CUTS - 1)
    return None if cuts is None else smaller(cuts)


def _fastest_plan(
    request: Request, profile: Profile, modes: tuple[Mode, ...], rates: Rates
) -> tuple[Plan, float] | None:
    """Return the first placement that fits, or one that is clearly faster, with its step time."""
    if (plan := find_plan(request)) is None:
        return None
    seconds = step_seconds(request, plan, profile, modes, rates)
    pairs = zip(request.chunks, plan.placements, strict=True)
    streams_frozen = any(not (chunk.state_bytes or at.resident) for chunk, at in pairs)
    searches = [find_streaming_plan] * bool(plan.host_bytes) + [
        find_offloading_plan
    ] * streams_frozen
    for other in filter(None, (search(request) for search in searches)):
        other_seconds = step_seconds(request, other, profile, modes, rates)
        if other_seconds * _WORTH_CHANGING < seconds:
            plan, seconds = other, other_seconds
    return plan, seconds


def _modes(profile: Profile, level: int) -> tuple[Mode, ...]:
    """Return a level's modes: 0 recomputes all, +n keeps the last n, -n offloads the first n.

    Backward frees the last blocks first, and leaves most time to prefetch the first ones' inputs.
    """
    rest = (Mode.RECOMPUTE,) * (len(profile.blocks) - abs(level))
    return (Mode.OFFLOAD,) * -level + rest + (Mode.KEEP,) * level


def _levels(profile: Profile, activations: str) -> list[int]:
    """Return the uniform levels that the setting allows."""
    count = len(profile.blocks)
    named = {"offload": -count, "recompute": 0, "keep": count}
    return list(named.values()) if activations == "auto" else [named[activations]]


def _other_host_bytes(request: Request, profile: Profile, modes: tuple[Mode, ...]) -> int:
    """Return the host memory of offloaded inputs and of fp32 gradient sums."""
    carry_bytes = 0 if request.one_memory else request.carry_bytes(profile.micro_batches)
    return offloaded_bytes(profile, modes) + carry_bytes


def _spillable_bytes(request: Request, profile: Profile, modes: tuple[Mode, ...]) -> int:
    """Return how much of the offloaded inputs the disk's budget could take."""
    return min(offloaded_bytes(profile, modes), request.disk_bytes or 0)


def _leaving_room(
    request: Request, profile: Profile, modes: tuple[Mode, ...], spilled_bytes: int = 0
) -> Request:
    """Return the request for the chunks, in the memory that these modes' activations leave."""
    peak, host_bytes = peak_bytes(profile, modes), _other_host_bytes(request, profile, modes)
    if spilled_bytes:
        host_bytes += activation_staging_bytes(request.host_bytes) - spilled_bytes
    return replace(
        request,
        reserve_bytes=peak and int(peak * (1 + _MARGIN_SHARE)) + _MARGIN_BYTES,
        device_bytes=request.device_bytes - request.device_carry_bytes(profile.micro_batches),
        host_bytes=request.host_bytes - host_bytes,
        disk_bytes=request.disk_bytes and request.disk_bytes - spilled_bytes,
        accumulates=profile.micro_batches > 1,
    )


def _fastest(at: Callable[[int], StepPlan | None], levels: list[int]) -> StepPlan:
    """Return the plan of the fastest level. Planning them all would stall training.

    A coarse grid comes first, since each placement makes a valley of its own. Then the steps halve.
    """
    found: dict[int, StepPlan] = {}

    def visit(*wanted: int) -> int:
        for level in wanted:
            if levels[0] <= level <= levels[-1] and (plan := at(level)) is not None:
                found[level] = plan
        return min(found, key=lambda level: (found[level].step_seconds, -level))

    stride = max(1, (levels[-1] - levels[0]) // _GRID_STEPS)
    best = visit(*levels, *range(levels[0], levels[-1], stride))
    while stride > 1:
        stride = (stride + 1) // 2
        best = visit(best - stride, best + stride)
    bearable = found[best].step_seconds * _NEAR_TIE
    return found[max(level for level, plan in found.items() if plan.step_seconds <= bearable)]


def fits(request: Request, profile: Profile, activations: str) -> bool:
    """Does any plan fit, with all blocks in one of the modes that the setting allows?"""
    choices = (_modes(profile, level) for level in dict.fromkeys(_levels(profile, activations)))
    return any(
        find_plan(_leaving_room(request, profile, modes, spilled_bytes))
        for modes in choices
        for spilled_bytes in {0, _spillable_bytes(request, profile, modes)}
    )


def _divided(request: Request, profile: Profile, divisor: int) -> Profile:
    """Return the memory of a batch 1/``divisor`` the size. A weight's gradient does not shrink."""
    gradient = max((chunk.grad_bytes for chunk in request.chunks), default=0)

    def shrunk(nbytes: int) -> int:
        return min(nbytes, gradient + nbytes // divisor)

    blocks = tuple(
        replace(b, saved_bytes=b.saved_bytes // divisor, input_bytes=b.input_bytes // divisor)
        for b in profile.blocks
    )
    base, floor = shrunk(profile.base_bytes), shrunk(profile.floor_bytes)
    return replace(profile, base_bytes=base, floor_bytes=floor, blocks=blocks)


def _shortfall(request: Request, profile: Profile, activations: str) -> str:
    """Word the message of ``DoesNotFit``, with the changes that would make the step fit."""
    changes = remedies(request, lambda changed: fits(changed, profile, activations))
    if activations != "auto" and fits(request, profile, "auto"):
        changes.append("leave activations='auto'")
    if request.carry_bytes(profile.micro_batches) and fits(
        request, replace(profile, micro_batches=1), activations
    ):
        changes.append("set gradients='working' (lossy)")
    divisor = least(
        lambda n: fits(request, _divided(request, profile, n), activations), 1, _MOST_BATCH_DIVISOR
    )
    if divisor:
        changes.append(f"make the micro-batch 1/{divisor} of its size (fewer or shorter rows)")
    modes = _modes(profile, _levels(profile, activations)[0])
    left = _leaving_room(request, profile, modes)
    plan = nearest_plan(left)
    host_bytes = plan.host_bytes + _other_host_bytes(request, profile, modes)
    shown = replace(request, reserve_bytes=left.reserve_bytes)
    return describe(shown, replace(plan, host_bytes=host_bytes), changes)
