"""Run a meta model's blocks through training's own runners, and record each call in the trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from overbrim.blocks.host import BlockHost
from overbrim.blocks.huggingface import checkpoints_itself, has_fused_attention
from overbrim.blocks.runner import install_runners
from overbrim.blocks.search import find_blocks
from overbrim.forecast.liveness import MetaTrace, TracedBlockCall
from overbrim.forecast.meta_tracer import MetaTracer
from overbrim.ops.experts.layers import routed_stacks
from overbrim.ops.linear_attention.layers import is_fused
from overbrim.planner.block_plan import WHOLE, BlockPlan, BlockPolicy
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import compiler, meta_ops


def trace_blocks(
    model: nn.Module, policy: BlockPolicy, limit_bytes: float, tracer: MetaTracer, trace: MetaTrace
) -> None:
    """Keep every block. Tiles really run; compiling and fp8 are applied to the trace instead."""
    recorder = _Recorder(policy, limit_bytes, tracer, trace)
    install_runners(model, replace(policy, forced_mode=None, fp8=False), recorder, recorder)
    for block in find_blocks(model):
        block.register_forward_pre_hook(recorder.enter)
        block.register_forward_hook(recorder.leave, with_kwargs=True)


@internal
class _Recorder(BlockHost):
    """The runners' host, and a compiler that runs the eager code and marks the call as compiled."""

    def __init__(
        self, policy: BlockPolicy, limit_bytes: float, tracer: MetaTracer, trace: MetaTrace
    ) -> None:
        self._policy, self._limit_bytes = policy, limit_bytes
        self._tracer, self._trace = tracer, trace
        self._entered: list[tuple[int, float]] = []  # the tick and the time of each open call
        self._compiled = False  # whether the latest call was

    def untiled_limit_bytes(self) -> float:
        return self._limit_bytes

    def compilable(self, block: nn.Module, forward: Callable[..., Any]) -> tuple[str, ...]:
        """Under ``auto``, a layer is expected to compile if its attention and experts are fused."""
        scans = list(filter(is_fused, block.modules()))
        known = {
            id(p) for p in (*routed_stacks(block), *(p for m in scans for p in m.parameters()))
        }
        plain = all(param.dim() < 3 or id(param) in known for param in block.parameters())
        attends = bool(scans) or has_fused_attention(block)
        expected = self._policy.compile is True or (plain and attends)
        return (WHOLE,) if expected and compiler.is_unwatched(list(block.modules())) else ()

    def run(
        self, plan: BlockPlan, block: nn.Module, eager: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        # These costs stay for the rest of the trace: little but matmuls runs outside the blocks.
        self._compiled, self._tracer.costs = True, replace(self._tracer.costs, compiled=True)
        return eager(*args, **kwargs)

    def enter(self, block: nn.Module, args: Any) -> None:
        self._entered.append((self._tracer.tick, self._tracer.seconds))
        self._compiled = False
        self._tracer.costs = replace(self._tracer.costs, fp8=self._policy.fp8)

    def leave(self, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        (tick, seconds), tracer = self._entered.pop(), self._tracer
        if tracer.tick >= self._trace.backward_start:
            return  # The user's checkpoint is running the block again.
        inputs, outputs = tracer.allocations_in((args, kwargs)), tracer.allocations_in(output)
        seconds, own = tracer.seconds - seconds, checkpoints_itself(block)
        call = TracedBlockCall(
            id(block), tick, tracer.tick, seconds, inputs, outputs, own, self._compiled
        )
        self._trace.calls.append(call)

        def reached(_: Tensor) -> None:
            call.reached = min(call.reached, tracer.tick + 1)

        for tensor in meta_ops.tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(reached)
