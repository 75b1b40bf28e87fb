"""What a block's runner needs from its surroundings: the engine, or the forecast's meta run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from overbrim.planner.activation_profile import Mode
from overbrim.planner.block_plan import BlockPlan


@dataclass(frozen=True)
class BlockCall:
    """The activations of one forward of a block."""

    # The mode that was applied. A block that cannot be recomputed has all its saved tensors
    # offloaded, and one that checkpoints inside itself is kept unless offloading was asked for.
    mode: Mode
    input_bytes: int  # of the inputs that need a gradient
    saved_bytes: int | None  # without weights and inputs; None if the block was kept


class BlockHost:
    """The defaults suit a plain model: its weights are present, and its memory has no budget.

    The thread that runs the block calls these methods, which in a recomputation is autograd's.
    """

    chooses_modes = False  # if not, blocks are kept, and ``choose`` and ``observe`` are not called

    def choose(self, index: int) -> Mode:
        """Return the mode for the forward with gradients that block ``index`` is about to run."""
        return Mode.KEEP

    def observe(self, index: int, call: BlockCall) -> None:
        """Take note of what that forward saved."""

    def untiled_limit_bytes(self) -> float:
        """Return the most that a block may save without being tiled."""
        return math.inf

    def hold(
        self, module: nn.Module, params: Mapping[int, Tensor], hidden: Tensor, *, compiled: bool
    ) -> AbstractContextManager[None]:
        """Pin ``params``, by id, as plain tensors for a compiled or tiled call on ``hidden``."""
        return nullcontext()


class BlockCompiler(Protocol):
    """``blocks.compiling.Compiler``, or the forecast's stand-in for it."""

    def compilable(self, block: nn.Module, forward: Callable[..., Any]) -> tuple[str, ...]: ...

    def run(
        self, plan: BlockPlan, block: nn.Module, eager: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any: ...
