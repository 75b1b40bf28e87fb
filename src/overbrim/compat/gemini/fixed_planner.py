"""Plans whose placement is dictated, as shares of the weights, and not chosen."""

from __future__ import annotations

from dataclasses import dataclass, replace

from overbrim.config import format_size
from overbrim.errors import DoesNotFit
from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.request import Request, stored_bytes
from overbrim.planner.search import least_plan, with_overlap


@dataclass(frozen=True, kw_only=True)
class FixedPlanner:
    """The last chunks go first: the next forward can wait longest for their updates."""

    host_share: float
    streamed_share: float
    window_bytes: int = 0  # for streamed weights, if that is more than they need

    def __call__(self, request: Request) -> Plan:
        placements = self._placements(request)
        resident = all(placement.resident for placement in placements)
        hosted = any(placement.tier is Tier.HOST for placement in placements)
        least = least_plan(request, resident, Tier.HOST if hosted else Tier.DEVICE)
        sizes = [
            stored_bytes(request, *pair) for pair in zip(request.chunks, placements, strict=True)
        ]
        buffers = least.window_bytes + least.transit_bytes + least.scratch_bytes
        plan = replace(
            least,
            placements=placements,
            device_bytes=sum(size[0] for size in sizes) + buffers,
            host_bytes=sum(size[1] for size in sizes),
        )
        if plan.device_bytes > request.device_bytes or plan.host_bytes > request.host_bytes:
            raise DoesNotFit(
                f"This placement needs {format_size(plan.device_bytes)} of the device and "
                f"{format_size(plan.host_bytes)} of the host, which have "
                f"{format_size(request.device_bytes)} and {format_size(request.host_bytes)}. "
                "Choose the placement 'auto'."
            )
        plan = with_overlap(request, plan, request.device_bytes)
        wanted = 0 if resident else max(0, self.window_bytes - plan.window_bytes)
        extra = min(wanted, request.device_bytes - plan.device_bytes)
        return replace(
            plan, window_bytes=plan.window_bytes + extra, device_bytes=plan.device_bytes + extra
        )

    def _placements(self, request: Request) -> tuple[Placement, ...]:
        total = left = sum(chunk.weight_bytes for chunk in request.chunks)
        placements = []
        for chunk in request.chunks:
            middle = (left - chunk.weight_bytes / 2) / total
            left -= chunk.weight_bytes
            resident = middle > self.streamed_share
            # A frozen chunk that stays has nothing to keep anywhere else.
            hosted = middle <= self.host_share and (chunk.state_bytes > 0 or not resident)
            placements.append(Placement(Tier.HOST if hosted else Tier.DEVICE, resident))
        return tuple(placements)
