"""Decide, from the budgets, each chunk's tier and whether its weights are resident.

The search starts from a uniform plan with the smallest buffers, widens the buffers for prefetch,
and then *promotes* chunks while the device has room: their weights become resident, or their state
moves to the device. The *window* is the buffer for streamed weights, and *transit* the one for
gradients that are being reduced or sent to the host.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_high

from overbrim.errors import DoesNotFit
from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.request import ChunkCost, Request, stored_bytes
from overbrim.planner.shortfall import PLENTY_BYTES, describe, remedies
from overbrim.planner.spill import spilled

# Before any trace, this share of the device is reserved for activations.
_ACTIVATION_SHARE = 0.3
# Buffers are widened by this many chunks, so that transfers overlap compute.
_CHUNKS_IN_FLIGHT = 4
# Accumulating into a host gradient uploads the old sum beside the new gradient.
_GRADIENTS_IN_TRANSIT = 2
# A chunk of this many times the median size is promoted first: off the device, it needs large
# buffers, and compute waits for it.
_OUTSIZED = 2
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Orders of promotion. "weights held once" makes weights resident only where that adds no copy.
_WEIGHTS_FIRST, _STATE_FIRST = ("weights", "state"), ("state", "weights held once")
# Placements are made once here, since training waits while the search's inner loops run.
_DEVICE = Tier.DEVICE
_PLACEMENTS = [[Placement(t, False), Placement(t, True)] for t in (Tier.HOST, Tier.DEVICE)]


def _placement(on_device: bool, resident: bool) -> Placement:
    return _PLACEMENTS[on_device][resident]


def least_plan(request: Request, resident: bool, tier: Tier) -> Plan:
    """Place all chunks alike, with the smallest buffers that let training go on."""
    trainable, frozen = _placement(tier is _DEVICE, resident), _placement(resident, resident)
    placements = tuple(trainable if chunk.state_bytes else frozen for chunk in request.chunks)
    largest = max((c.grad_bytes for c in request.chunks), default=0)
    quantized = any(chunk.dequantized_bytes for chunk in request.chunks)
    window = 0 if resident and not quantized else request.together_bytes + request.expanded_bytes
    if request.ranks == 1:
        transit, scratch = _GRADIENTS_IN_TRANSIT * largest * (tier is Tier.HOST), 0
    else:
        gathered = (c.weight_bytes for c in request.chunks if c.state_bytes or not resident)
        served = max([largest, *gathered])
        transit, scratch = largest, served + largest // request.shards * (tier is Tier.HOST)
    sizes = [stored_bytes(request, *pair) for pair in zip(request.chunks, placements, strict=True)]
    # During the update, the window and the activations' reserve are free for its whole tensors.
    update = max((c.update_bytes for c in request.chunks), default=0)
    update = max(0, update - window - request.reserve_bytes)
    return Plan(
        placements=placements,
        window_bytes=window,
        transit_bytes=transit,
        scratch_bytes=scratch,
        device_bytes=sum(size[0] for size in sizes) + window + transit + scratch + update,
        host_bytes=sum(size[1] for size in sizes),
        sums_on_device=request.sums_on_device,
    )


def with_overlap(request: Request, plan: Plan, limit: int) -> Plan:
    """Widen the window and transit, within ``limit`` device bytes, so transfers overlap compute."""
    if not request.chunks:
        return plan
    wanted = _CHUNKS_IN_FLIGHT * median_high(chunk.window_bytes for chunk in request.chunks)
    buffers = bool(plan.window_bytes) + bool(plan.transit_bytes)
    extra = min(wanted, (limit - plan.device_bytes) // max(buffers, 1))
    # Adapters' gradients are far smaller than the frozen weights around them.
    grads = [chunk.grad_bytes for chunk in request.chunks if chunk.grad_bytes]
    transit = min(extra, _CHUNKS_IN_FLIGHT * median_high(grads or [0])) * bool(plan.transit_bytes)
    window = plan.window_bytes + extra * bool(plan.window_bytes)
    used = plan.device_bytes + window - plan.window_bytes + transit
    # The whole of the next compiled block must arrive while this one runs.
    wanted = 2 * request.block_bytes + request.expanded_bytes
    more = max(0, min(wanted - window, limit - used)) if plan.window_bytes else 0
    return replace(
        plan,
        window_bytes=window + more,
        transit_bytes=plan.transit_bytes + transit,
        device_bytes=used + more,
    )


def _overlapping(request: Request, least: Plan, limit: int) -> Iterator[Plan]:
    """Yield ``least`` with widened buffers, widest first. Wider ones push state to the host."""
    plan = with_overlap(request, least, limit)
    adds = request.accumulates and request.ranks == 1 and not request.sums_on_device
    if adds and least.transit_bytes:
        # Make room for all of a compiled block's gradients, or the next block waits for PCIe.
        usual = median_high(chunk.grad_bytes for chunk in request.chunks)
        wanted = _GRADIENTS_IN_TRANSIT * (request.block_grad_bytes - usual)
        more = min(least.transit_bytes + wanted - plan.transit_bytes, limit - plan.device_bytes)
        if more > 0:
            yield replace(
                plan, transit_bytes=plan.transit_bytes + more, device_bytes=plan.device_bytes + more
            )
    yield plan


def _filled(request: Request, plan: Plan, limit: int, steps: Sequence[str]) -> Plan:
    """Promote chunks, by each of ``steps`` in turn, until the device holds ``limit`` bytes."""
    outsized, others = _promotion_order(tuple(chunk.weight_bytes for chunk in request.chunks))
    for step in steps:
        plan = _with_less_transit(request, plan, _promote(request, plan, limit, step, outsized))
        plan = _promote(request, plan, limit, step, others)
    return plan


@functools.lru_cache(maxsize=8)
def _promotion_order(sizes: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return the indices of the outsized chunks, and of the others, in the order of promotion.

    Every prefix of the second list is spread evenly over the model. So the unpromoted chunks are
    too, and their transfers overlap a whole pass. A little more room also moves few chunks.
    """
    usual_bytes = _OUTSIZED * median_high(sizes or [0])
    order = sorted(range(len(sizes)), key=lambda index: index * _GOLDEN_RATIO % 1)
    outsized = [index for index in order if sizes[index] > usual_bytes]
    return outsized, [index for index in order if sizes[index] <= usual_bytes]


def _promote(request: Request, plan: Plan, limit: int, step: str, indices: Sequence[int]) -> Plan:
    """Apply one kind of promotion to each of these chunks that still fits in ``limit``."""
    placements, device, host = list(plan.placements), plan.device_bytes, plan.host_bytes
    for index in indices:
        chunk, old = request.chunks[index], placements[index]
        new = _promotion(request, chunk, old, step)
        if new is old:
            continue
        before, after = stored_bytes(request, chunk, old), stored_bytes(request, chunk, new)
        if device + after[0] - before[0] <= limit:
            placements[index] = new
            device, host = device + after[0] - before[0], host + after[1] - before[1]
    return replace(plan, placements=tuple(placements), device_bytes=device, host_bytes=host)


def _with_less_transit(request: Request, before: Plan, after: Plan) -> Plan:
    """In one process, shrink transit if the largest gradient no longer leaves the device."""
    if request.ranks > 1 or after.host_bytes == before.host_bytes:
        return after

    def largest(plan: Plan) -> int:
        pairs = zip(request.chunks, plan.placements, strict=True)
        leaving = (c.grad_bytes for c, at in pairs if at.tier is not _DEVICE)
        return max(leaving, default=0)

    spare = _GRADIENTS_IN_TRANSIT * (largest(before) - largest(after))
    return replace(
        after, transit_bytes=after.transit_bytes - spare, device_bytes=after.device_bytes - spare
    )


def _promotion(request: Request, chunk: ChunkCost, old: Placement, step: str) -> Placement:
    """Return a chunk's placement after this promotion, or ``old`` if the settings forbid it."""
    if step != "state":
        twice = chunk.state_bytes and old.tier is not _DEVICE
        if old.resident or request.weights != "auto" or (twice and step == "weights held once"):
            return old
        return _placement(old.tier is _DEVICE or not chunk.state_bytes, True)
    if chunk.state_bytes:
        may_move = request.state == "auto"
    else:
        may_move = request.state in ("auto", "device") and request.shards > 1
    return _placement(True, old.resident) if may_move else old


def _uniform_plans(request: Request) -> Iterator[Plan]:
    """Yield the uniform plans that the user's choices allow, fastest first."""
    state = "host" if request.state == "disk" else request.state  # It is spilled from there.
    for tier in (Tier.DEVICE, Tier.HOST):
        for resident, setting in ((True, "resident"), (False, "streamed")):
            if state in ("auto", tier.value) and request.weights in ("auto", setting):
                yield least_plan(request, resident, tier)


def _in_memory(request: Request) -> Iterator[Plan]:
    """Yield each uniform plan, widened and promoted if it fits the device. None uses the disk."""
    limit = request.device_bytes - request.reserve_bytes
    for least in _uniform_plans(request):
        if least.device_bytes > limit:
            yield least
            continue
        # Without a window there is only state to promote, so the order does not matter.
        orders = (_WEIGHTS_FIRST, _STATE_FIRST)[: 1 + bool(least.window_bytes)]
        for start in (*_overlapping(request, least, limit), least):
            for steps in orders:
                yield _filled(request, start, limit, steps)


def _candidates(request: Request) -> Iterator[Plan]:
    """Yield plans, fastest first, and then with the host's overflow on disk. They need not fit."""
    plans = []
    for plan in _in_memory(request):
        plans.append(plan)
        if request.state != "disk":
            yield plan
    if request.disk_bytes is not None:
        # The disk is far slower than PCIe, so streaming pays if it keeps state off the disk.
        roomy = find_streaming_plan(replace(request, host_bytes=PLENTY_BYTES))
        for plan in (roomy, *plans) if roomy else plans:
            yield spilled(request, plan)


def _within_budgets(request: Request, plan: Plan) -> bool:
    return (
        plan.device_bytes <= request.device_bytes - request.reserve_bytes
        and plan.host_bytes <= request.host_bytes
        and plan.disk_bytes <= (request.disk_bytes or 0)
    )


def find_plan(request: Request) -> Plan | None:
    """Return the first plan that fits. It streams few weights: the safe choice without times."""
    return next((plan for plan in _candidates(request) if _within_budgets(request, plan)), None)


def find_streaming_plan(request: Request) -> Plan | None:
    """Return the plan that streams weights so as to keep more state on the device.

    It is the faster one when the host's update is the bottleneck and PCIe has time to spare.
    """
    return _promoted_from_host(request, _STATE_FIRST)


def find_offloading_plan(request: Request) -> Plan | None:
    """Return the plan that offloads state so as to keep more weights on the device.

    It is the faster one when PCIe is the bottleneck, as under adapters on a large mixture of
    experts, which has many bytes for little arithmetic.
    """
    return _promoted_from_host(request, _WEIGHTS_FIRST)


def _promoted_from_host(request: Request, steps: Sequence[str]) -> Plan | None:
    if request.state != "auto" or request.weights != "auto":
        return None
    limit = request.device_bytes - request.reserve_bytes
    least = least_plan(request, False, Tier.HOST)
    if least.device_bytes > limit:
        return None
    starts = _overlapping(request, least, limit)
    plans = (_filled(request, start, limit, steps) for start in starts)
    return next((plan for plan in plans if _within_budgets(request, plan)), None)


def nearest_plan(request: Request) -> Plan:
    """Return the plan that misses the budgets by least, in the order of the tiers."""
    limit = request.device_bytes - request.reserve_bytes

    def misses(plan: Plan) -> tuple[int, ...]:
        host = max(plan.host_bytes, request.host_bytes)
        return max(plan.device_bytes, limit), host, plan.disk_bytes, plan.host_bytes

    return min(_candidates(request), key=misses)


def with_reserve(request: Request) -> Request:
    """Reserve device memory for a first step's activations: 30%, or less if only that fits.

    That step can also use the room of optimizer state, which is not allocated until its end.
    """
    whole = int(request.device_bytes * _ACTIVATION_SHARE)
    choices = [replace(request, reserve_bytes=whole // divisor) for divisor in (1, 2, 6)]
    for disk_bytes in dict.fromkeys((None, request.disk_bytes)):
        for choice in choices:
            if find_plan(replace(choice, disk_bytes=disk_bytes)):
                return choice
    return choices[-1]


def make_plan(request: Request) -> Plan:
    """Return ``find_plan``'s result, or raise ``DoesNotFit`` with changes that would fit."""
    if (plan := find_plan(request)) is not None:
        return plan

    def fits(changed: Request) -> bool:
        # Before any trace the reserve is a share of the device, so it grows with it.
        reserve = -(-request.reserve_bytes * changed.device_bytes // max(1, request.device_bytes))
        return find_plan(replace(changed, reserve_bytes=reserve)) is not None

    raise DoesNotFit(describe(request, nearest_plan(request), remedies(request, fits)))
