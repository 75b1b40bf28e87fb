"""The engine's side of a block's runner: the block's weights, and the plan for its activations."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from overbrim.blocks.host import BlockCall, BlockHost
from overbrim.engine.engine import Engine
from overbrim.engine.prepared_models import engines
from overbrim.engine.weights.saved_weights import saving_weights
from overbrim.planner import block_plan
from overbrim.planner.activation_profile import Mode
from overbrim.platform import signals
from overbrim.platform.torch_private import internals


class EngineHost(BlockHost):
    """The model's blocks keep it alive, so it refers to the engine weakly."""

    def __init__(self, engine: Engine, policy: block_plan.BlockPolicy) -> None:
        self._engine: Any = weakref.ref(engine)
        self._policy, forced = policy, policy.forced_mode
        self.chooses_modes = forced is not Mode.KEEP and bool(forced or engine.replanner)

    def choose(self, index: int) -> Mode:
        replanner = self._engine().replanner
        return replanner.choose(index) if replanner else self._policy.forced_mode or Mode.KEEP

    def observe(self, index: int, call: BlockCall) -> None:
        if (replanner := self._engine().replanner) is not None:
            replanner.observe(index, call)

    def untiled_limit_bytes(self) -> float:
        """A frozen model follows those that train, so that a reference agrees with its policy."""
        engine = self._engine()
        if engine.replanner is not None:
            return engine.replanner.untiled_limit_bytes()
        if engine.device.meter is None or not engine.may_replan:  # No budget counts activations.
            return block_plan.CPU_BYTES if self._policy.forced_mode else math.inf
        others = (e for ref in engines.values() if (e := ref()) and e.device is engine.device)
        limits = (each.replanner.untiled_limit_bytes() for each in others if each.replanner)
        return min(limits, default=block_plan.TILED_SHARE * engine.migrator.request.device_bytes)

    @contextmanager
    def hold(
        self, module: nn.Module, params: Mapping[int, Tensor], hidden: Tensor, *, compiled: bool
    ) -> Iterator[None]:
        """Compiled and tiled code runs no fetch hook, so pin all its weights at once."""
        engine = self._engine()
        fetcher, slots = engine.param_fetcher, list(filter(None, map(engine.slots.get, params)))
        with ExitStack() as held:
            with signals.deferred, internals.no_subclasses():
                fetcher.forget_pointers()
                held.enter_context(fetcher.call_stack.during())
                fetcher.pin_plain(slots, held)
            with saving_weights(fetcher.has_streamed_chunks):
                yield
            if engine.replanner is not None:
                fp8 = self._policy.fp8
                engine.replanner.count_work(
                    module, [hidden], whole=True, compiled=compiled, fp8=fp8
                )
