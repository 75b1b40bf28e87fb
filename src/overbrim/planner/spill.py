"""Move to disk what the host has no room for, starting with the model's last chunks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.request import Request, frozen_remainder_bytes, stored_bytes

# Direct I/O moves whole pages, between aligned addresses and aligned offsets.
PAGE_BYTES = 4096
# A slab is one staging buffer. It holds at least whole pages of fp32 values and of 8-bit moments.
_LEAST_SLAB_BYTES, _FULL_SLAB_BYTES = 10 * PAGE_BYTES, 16 << 20
# This many requests in flight fill an NVMe queue.
_SLABS = 8
_STAGING_SHARE = 0.25  # at most, of the host's budget and of the state


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE_BYTES) * PAGE_BYTES


def slabs(staging_bytes: int) -> tuple[int, int]:
    """Return the number and the size of the slabs that this much staging memory is cut into."""
    count = max(1, min(_SLABS, staging_bytes // _LEAST_SLAB_BYTES))
    return count, staging_bytes // count // PAGE_BYTES * PAGE_BYTES


def staging_bytes(request: Request) -> int:
    """Return the host memory to allocate for staging disk traffic; 0 if it exists already."""
    if request.staged:
        return 0
    state_bytes = sum(chunk.weight_bytes + chunk.state_bytes for chunk in request.chunks)
    share = int(_STAGING_SHARE * min(request.host_bytes, state_bytes // request.shards))
    count, slab_bytes = slabs(max(_LEAST_SLAB_BYTES, min(share, _SLABS * _FULL_SLAB_BYTES)))
    return count * slab_bytes


def activation_staging_bytes(host_bytes: int) -> int:
    """Return the host memory that spilled activations pass through."""
    count, slab_bytes = slabs(max(_LEAST_SLAB_BYTES, min(host_bytes // 64, _SLABS * (4 << 20))))
    return count * slab_bytes


def spilled(request: Request, plan: Plan) -> Plan:
    """Return the plan with as little on disk as the host allows. It need not fit."""
    placements, disk = list(plan.placements), 0
    host = plan.host_bytes + (staging := staging_bytes(request))
    for index, new, forced in _moves(request, plan):
        if host <= request.host_bytes and not forced:
            break
        chunk = request.chunks[index]
        before, after = (stored_bytes(request, chunk, at) for at in (placements[index], new))
        padding = chunk.arrays * PAGE_BYTES * (placements[index].tier is not Tier.DISK)
        placements[index] = new
        host, disk = host + after.host - before.host, disk + after.disk - before.disk + padding
    pairs = zip(request.chunks, placements, strict=True)
    remainders = [frozen_remainder_bytes(request, *pair) for pair in pairs]
    if host > request.host_bytes and any(remainders):
        host, disk = host - sum(remainders), disk + sum(map(whole_pages, remainders))
        plan = replace(plan, frozen_remainders_on_disk=True)
    if not disk:
        return plan
    return replace(
        plan, placements=tuple(placements), host_bytes=host, disk_bytes=disk, staging_bytes=staging
    )


def _moves(request: Request, plan: Plan) -> Iterator[tuple[int, Placement, bool]]:
    """Yield chunks in the order of spilling, each with its placement and whether it is forced.

    Optimizer state goes first, since only the update needs it. Weights and gradients, which every
    micro-batch needs, go if they must: the frozen ones first, as they are never written.
    """
    hosted = [i for i, at in enumerate(plan.placements) if at.tier is Tier.HOST][::-1]
    frozen = [i for i in hosted if not request.chunks[i].state_bytes]
    trained = [i for i in hosted if request.chunks[i].state_bytes and request.state != "host"]
    for index in trained:
        yield index, Placement(Tier.DISK, plan.placements[index].resident), request.state == "disk"
    for index in (*frozen, *trained):
        yield index, Placement(Tier.DISK, plan.placements[index].resident, all_on_disk=True), False
