"""``GeminiManager``: each policy as a choice of plan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from overbrim.compat.gemini.chunks import ChunkManager
from overbrim.compat.options import later_keywords
from overbrim.config import format_size
from overbrim.errors import DoesNotFit, InvalidInput
from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.request import Request, stored_bytes
from overbrim.planner.search import least_plan, with_overlap


@dataclass(frozen=True, kw_only=True)
class FixedPlanner:
    """Makes plans whose placement is dictated, as shares of the weights, and not chosen.

    The last chunks leave the device first: the next forward can wait longest for their updates.
    """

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


_POLICIES = ("cuda", "cpu", "auto", "const", "static")
_CONST_CAP_BYTES = 512 << 20


@dataclass(frozen=True)
class Fractions:
    shard_param_frac: float = 1.0
    offload_optim_frac: float = 0.0
    offload_param_frac: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1:
                raise InvalidInput(f"{name}={value!r} must be from 0 to 1.")

    def shares(self, ranks: int) -> tuple[float, float]:
        """Return the share of the state that is on the host, and of the weights that stream."""
        # A chunk's stored weights live with its optimizer state, so both move together.
        hosted = max(self.offload_optim_frac, self.offload_param_frac)
        # A single rank's shard is the whole, which leaves the device only if offloaded.
        return hosted, self.shard_param_frac if ranks > 1 else self.offload_param_frac


class GeminiManager:
    """Where the chunks of ``chunk_manager`` live: cuda, cpu, auto, const or static.

    ``placement_policy`` is another name for ``policy``. Only ``static`` takes the three ``*_frac``.
    Another policy, or a fraction outside 0 to 1, raises ``InvalidInput``.

        manager = GeminiManager("static", init_chunk_manager(module), offload_optim_frac=0.5)
    """

    @later_keywords(
        "memstats", "warmup_non_model_data_ratio", "steady_cuda_cap_ratio", "max_prefetch"
    )
    def __init__(
        self,
        policy: str | None = None,
        chunk_manager: ChunkManager | None = None,
        *,
        placement_policy: str | None = None,
        **fractions: float,
    ) -> None:
        self.policy_name = policy or placement_policy
        if self.policy_name not in _POLICIES:
            raise InvalidInput(
                f"The placement policy {self.policy_name!r} is unknown. Choose one of: "
                f"{', '.join(_POLICIES)}."
            )
        if not isinstance(chunk_manager, ChunkManager):
            raise InvalidInput("GeminiManager takes a policy and a ChunkManager.")
        self.chunk_manager, self._fractions = chunk_manager, Fractions(**fractions)
        if self.policy_name != "static" and self._fractions != Fractions():
            raise InvalidInput(
                f"The policy {self.policy_name!r} places chunks itself. Leave the three *_frac "
                "out, or choose placement_policy='static'."
            )

    @property
    def keeps_idle(self) -> bool:
        """May a gathered chunk stay after its use, while the budget allows?"""
        return self.policy_name in ("auto", "const")

    def planner(self, ranks: int, keep_gathered: bool) -> FixedPlanner | None:
        """None leaves the choice to the engine, which traces memory."""
        if self.policy_name == "auto":
            return None
        hosted, sharded = float(self.policy_name != "cuda"), 1.0
        if self.policy_name == "static":
            hosted, sharded = self._fractions.shares(ranks)
        elif self.policy_name == "cuda" and ranks == 1:
            sharded = 0.0
        return FixedPlanner(
            host_share=hosted,
            streamed_share=0.0 if keep_gathered else sharded,
            window_bytes=_CONST_CAP_BYTES if self.policy_name == "const" else 0,
        )
