"""What ``overbrim.stats`` returns: a prepared model's memory, and the plan in force."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from torch import nn

from overbrim.config import format_size
from overbrim.engine.engine import Engine
from overbrim.engine.prepared_models import model_of
from overbrim.placement import Tier
from overbrim.planner.activation_profile import Mode


@dataclass(frozen=True, kw_only=True)
class PlanSummary:
    """The plan that a prepared model runs under now. Printing it gives one line.

    The counts of parameters and blocks have the meanings that they have in a ``Forecast``.

    Attributes:
        model: The name of the model's class.
        parameters: The number of parameters.
        precision: "bf16", "fp16" or "fp32".
        optimizers: The names of the optimizers' classes; none if the model is frozen.
        ranks: The number of ranks.
        device_bytes: The model state that this rank holds on the device.
        host_bytes: The same on the host.
        disk_bytes: The same on disk.
        host_parameters: Trainable parameters whose optimizer state is on the host.
        disk_parameters: Those whose optimizer state is on disk.
        streamed_parameters: Parameters whose weights leave the device between uses.
        kept_blocks: Repeated blocks that keep their activations. On a GPU with
            ``activations="auto"``, all three counts are 0 until a step has been planned.
        recomputed_blocks: Those that run again in backward.
        offloaded_blocks: Those that run again from inputs on the host.

    Example:
        >>> print(overbrim.stats(model).plan)
    """

    model: str
    parameters: int
    precision: str
    optimizers: tuple[str, ...]
    ranks: int
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    host_parameters: int
    disk_parameters: int
    streamed_parameters: int
    kept_blocks: int
    recomputed_blocks: int
    offloaded_blocks: int

    def __str__(self) -> str:
        role = f"trained by {' and '.join(self.optimizers)}" if self.optimizers else "frozen"
        tiers = {"device": self.device_bytes, "host": self.host_bytes, "disk": self.disk_bytes}
        sizes = ", ".join(f"{format_size(size)} {tier}" for tier, size in tiers.items() if size)
        ranks = f" on each of {self.ranks} ranks" if self.ranks > 1 else ""
        return (
            f"{self.model}, {self.parameters:,} parameters in {self.precision}, {role}: "
            f"{sizes}{ranks}; {self.streamed_parameters / max(self.parameters, 1):.0%} of the "
            "weights streamed"
        )


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One model's state on this rank. Activations and ignored parameters are not counted.

    Attributes:
        device_bytes: What it holds on the device now, temporary buffers included.
        peak_device_bytes: The most that ``device_bytes`` has been.
        host_bytes: What it holds in host memory.
        disk_bytes: What it holds under ``Config.disk_dir``.
        host_parameters: How many trainable elements have all their state on the host.
        plan: The plan in force.
    """

    device_bytes: int
    peak_device_bytes: int
    host_bytes: int
    disk_bytes: int
    host_parameters: int
    plan: PlanSummary


def collect_stats(engine: Engine) -> Stats:
    """Read the engine's ledgers and placements. It runs no collective and fetches no weight."""
    tiers, model, trained = engine.tiers, model_of(engine), engine.trainable_slots()
    members = model if isinstance(model, nn.ModuleList) else [model]
    sizes = {f"{tier.value}_bytes": tiers.ledger(tier).used_bytes for tier in Tier}
    slots, local_numel = engine.all_slots(), sum(p.param.numel() for p in engine.local_params())
    planned = engine.replanner and engine.replanner.block_modes()
    modes = Counter(planned or engine.fixed_modes)
    plan = PlanSummary(
        model=" + ".join(type(member).__name__ for member in members),
        parameters=sum(slot.numel for slot in slots) + local_numel,
        precision=engine.precision_name,
        optimizers=tuple(engine.optimizer_names.values()),
        ranks=engine.world_size,
        **sizes,
        host_parameters=sum(slot.numel for slot in trained if slot.chunk.shard.tier is Tier.HOST),
        disk_parameters=sum(slot.numel for slot in trained if slot.chunk.shard.tier is Tier.DISK),
        streamed_parameters=sum(slot.numel for slot in slots if not slot.chunk.resident),
        kept_blocks=modes[Mode.KEEP],
        recomputed_blocks=modes[Mode.RECOMPUTE],
        offloaded_blocks=modes[Mode.OFFLOAD],
    )
    return Stats(
        **sizes,
        peak_device_bytes=tiers.on_device.peak_bytes,
        host_parameters=sum(s.piece_numel for s in trained if s.chunk.shard.tier is Tier.HOST),
        plan=plan,
    )
