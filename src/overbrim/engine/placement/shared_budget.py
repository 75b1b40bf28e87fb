"""Fit a new model into budgets that earlier models on the device already use."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from overbrim.config import Config
from overbrim.engine.engine import Engine
from overbrim.engine.prepared_models import engines
from overbrim.engine.weights.module_hooks import hook_again
from overbrim.memory.ledger import Ledger
from overbrim.memory.runtime import Runtime
from overbrim.placement import Plan, Tier
from overbrim.planner.search import find_plan

# The shares of their device memory that earlier models may be asked to keep, in the order tried.
KEPT_SHARES = (1.0, 0.5, 0.25, 0.12, 0.06, 0.03, 0.01)


class Sizes(NamedTuple):
    device: int
    host: int


def _most_bytes(ledger: Ledger, shared: list[Ledger], budget_bytes: int) -> int:
    """Return the most that a ledger's budget may be, beside a new one that ``shared`` are under."""
    if ledger.stated_bytes is not None and ledger not in shared:
        return ledger.stated_bytes
    unclaimed_bytes = budget_bytes - sum(each.claimed_bytes for each in shared)
    return ledger.claimed_bytes + ledger.claimed_by_others() + unclaimed_bytes


class EarlierModels:
    """The live models that count against a new one's budgets, stated or detected."""

    def __init__(self, runtime: Runtime, config: Config) -> None:
        self._on_device = runtime.on_device.sharing(config._bytes("device_memory"))
        self._on_host = runtime.on_host.sharing(config._bytes("host_memory"))
        self._runtime = runtime
        live = {model: reference() for model, reference in engines.items()}
        self._engines = {m: e for m, e in live.items() if e and e.tiers.runtime is runtime}

    def allocated(self) -> Sizes:
        """Return the memory that these models have allocated, which no longer shows as free."""
        everyone = [engine.migrator for engine in self._engines.values()]
        return Sizes(
            *(sum(m.allocated_bytes(t) for m in everyone) for t in (Tier.DEVICE, Tier.HOST))
        )

    def return_to_plans(self) -> None:
        """Undo what these models did for calls without gradients."""
        for engine in self._engines.values():
            if not engine.param_fetcher.call_stack:
                engine.room.give_back()

    def claimed(self, kept_share: float = 1.0) -> Sizes:
        """Return how much of the shared budgets these models would claim after ``shrink``."""
        plans = {
            e.tiers: plan for e in self._engines.values() if (plan := self._plan(e, kept_share))
        }
        planned = {tiers.on_device: plan.device_bytes for tiers, plan in plans.items()}
        planned |= {tiers.on_host: plan.host_bytes for tiers, plan in plans.items()}
        return Sizes(
            sum(planned.get(ledger, ledger.claimed_bytes) for ledger in self._on_device),
            sum(planned.get(ledger, ledger.claimed_bytes) for ledger in self._on_host),
        )

    def claimed_apart(self) -> int:
        """Return the device and host bytes that lie outside the new model's budgets.

        A budget of another stated size counts whole.
        """
        total, runtime = 0, self._runtime
        for tier, shared in (
            (runtime.on_device, self._on_device),
            (runtime.on_host, self._on_host),
        ):
            apart = [ledger for ledger in tier.parts if ledger not in shared]
            total += sum({ledger.stated_bytes or 0 for ledger in apart})
            total += sum(ledger.claimed_bytes for ledger in apart if ledger.stated_bytes is None)
        return total

    def confine(self, budgets: Sizes) -> None:
        """Fit these models' budgets to the new model's split of one memory for GPU and host."""
        for engine in self._engines.values():
            migrator, device, host = engine.migrator, engine.tiers.on_device, engine.tiers.on_host
            most_bytes = _most_bytes(device, self._on_device, budgets.device)
            excess_bytes = max(0, migrator.budget_bytes - most_bytes)
            migrator.budget_bytes -= excess_bytes
            device.budget_bytes = max(device.budget_bytes - excess_bytes, device.claimed_bytes)
            most_bytes = _most_bytes(host, self._on_host, budgets.host)
            host.budget_bytes = min(host.budget_bytes, most_bytes)

    def shrink(self, kept_share: float) -> None:
        """Offload each model to ``kept_share`` of its device memory, unless a graph is pending."""
        for engine in self._engines.values():
            if (plan := self._plan(engine, kept_share)) is not None:
                engine.migrator.adopt(plan)
                hook_again(engine)

    def _plan(self, engine: Engine, kept_share: float) -> Plan | None:
        """Plan one model for that share, or the nearest above it that fits. None keeps its plan."""
        migrator = engine.migrator
        shares_budget = engine.tiers.on_device in self._on_device
        if not (engine.may_replan and shares_budget) or engine.room.is_parked:
            return None
        for share in sorted(share for share in KEPT_SHARES[1:] if share >= kept_share):
            device_bytes = int(migrator.plan.device_bytes * share)
            request = replace(migrator.request, device_bytes=device_bytes, reserve_bytes=0)
            if (plan := find_plan(migrator.movable_part(request))) is not None:
                return migrator.with_fixed_part(plan)
        return None
