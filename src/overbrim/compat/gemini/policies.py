"""``GeminiManager``: each policy as a choice of plan."""

from __future__ import annotations

from dataclasses import dataclass

from overbrim.compat.gemini.chunk_manager import ChunkManager
from overbrim.compat.gemini.fixed_planner import FixedPlanner
from overbrim.errors import InvalidInput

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
