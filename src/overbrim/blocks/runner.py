"""Run each repeated block as its ``BlockPlan`` says.

One wrapper intercepts a block's calls. For each call it gathers the facts, asks the planner, and
applies the plan's layers from the outside in: recomputation, fp8, then tiles or compiled code.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks import fp8, offloaded_tensors
from overbrim.blocks.compiling import Compiler
from overbrim.blocks.history import ChoiceHistory
from overbrim.blocks.host import BlockCall, BlockCompiler, BlockHost
from overbrim.blocks.huggingface import (
    CHECKPOINT,
    checkpoints_in_forward,
    checkpoints_itself,
    offload_checkpoint,
    run_inside_checkpoint,
)
from overbrim.blocks.recompute.call import run_block
from overbrim.blocks.recompute.first_pass import is_checkpointed
from overbrim.blocks.search import find_places
from overbrim.blocks.tiling import Tiler
from overbrim.hooks.forward_wrapper import (
    ForwardWrapper,
    has_method,
    outermost_attribute,
    shadowing,
)
from overbrim.planner.activation_profile import Mode
from overbrim.planner.block_plan import BlockPlan, BlockPolicy, is_worth_compiling, plan_block
from overbrim.planner.profile.widths import saved_bytes_per_row
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals, recomputation


class _RunnerWrapper(ForwardWrapper):
    """A wrapper whose handler is a ``BlockRunner``'s."""


def without_runner(module: nn.Module, until: ExitStack) -> None:
    """If the module is a block, let its calls go straight to its own code for a while."""
    if isinstance(wrapper := vars(module).get("forward"), _RunnerWrapper):
        own = wrapper.shadowed or MethodType(type(module).forward, module)
        shadowing(module, "forward", own, until)


class BlockRunner:
    """Runs the calls of one block. The block's wrapper keeps it alive, and it keeps no module.

    The thread that runs forward calls it, and so does autograd's under a checkpoint of the user's.
    """

    def __init__(
        self,
        index: int,
        block: nn.Module,
        policy: BlockPolicy,
        host: BlockHost,
        compiler: BlockCompiler,
    ) -> None:
        self._index, self._policy, self._host, self._compiler = index, policy, host, compiler
        self._tiler, self._plans = Tiler(host), ChoiceHistory[BlockPlan]()
        with internals.no_subclasses():
            self._numel = sum(param.numel() for param in block.parameters())
            self._saved_width = saved_bytes_per_row(block, 1)
        # A block that the user compiled is wrapped outside that code, and only its mode is ours.
        self._is_eager = outermost_attribute(block) == "forward"

    def wrap(self, block: nn.Module) -> ForwardWrapper:
        """Only a mode that the user named may break the graph of a model compiled as a whole."""
        breaks = self._is_eager and self._policy.forced_mode in (Mode.RECOMPUTE, Mode.OFFLOAD)
        return _RunnerWrapper(block, outermost_attribute(block), self._call, breaks_graph=breaks)

    def _call(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_eager and checkpoints_in_forward(block):
            return run_inside_checkpoint(self._run, block, forward, args, kwargs)
        return self._run(block, forward, args, kwargs)

    def _run(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Plan one call, run it, and tell the host what it saved."""
        has_mode = self._host.chooses_modes and _may_drop_activations(block)
        mode = self._host.choose(self._index) if has_mode else Mode.KEEP
        leaves = internals.tree_leaves((args, kwargs))
        hidden = next((x for x in leaves if isinstance(x, Tensor) and not x.is_nested), None)
        plan = self._plans.choose(
            None if hidden is None else hidden.shape,
            lambda: self._plan(block, forward, hidden, mode),
        )
        compute = functools.partial(self._compute, plan, block, forward)
        if not has_mode:
            return compute(*args, **kwargs)
        if plan.mode is Mode.KEEP:
            result, saved_bytes = compute(*args, **kwargs), None
        else:
            result, mode, saved_bytes = run_block(plan.mode, block, compute, args, kwargs)
        self._host.observe(self._index, BlockCall(mode, _input_bytes(leaves), saved_bytes))
        return result

    def _plan(
        self, block: nn.Module, forward: Callable[..., Any], hidden: Tensor | None, mode: Mode
    ) -> BlockPlan:
        """``hidden`` is the call's first tensor, whose leading dimensions count the tokens."""
        if hidden is None or not self._is_eager:
            return BlockPlan(mode, fp8=self._policy.fp8)
        rows = math.prod(hidden.shape[:-1])
        saved_bytes = rows * self._saved_width * hidden.itemsize * hidden.is_floating_point()
        # Looking for hooks walks the whole block, so a small call such as a decode step skips it.
        worthwhile = is_worth_compiling(self._policy, rows, self._numel)
        return plan_block(
            self._policy,
            mode,
            rows=rows,
            numel=self._numel,
            too_large=saved_bytes > self._host.untiled_limit_bytes(),
            compilable=self._compiler.compilable(block, forward) if worthwhile else (),
        )

    def _compute(
        self,
        plan: BlockPlan,
        block: nn.Module,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run the block's own code once. A recomputation calls this again with the same plan."""
        with fp8.matmuls(list(block.modules())) if plan.fp8 else nullcontext():
            if plan.tiled:
                return self._tiler.run(block, forward, args, kwargs)
            if plan.compiled:
                return self._compiler.run(plan, block, forward, args, kwargs)
            return forward(*args, **kwargs)


def _may_drop_activations(block: nn.Module) -> bool:
    """Does this call save activations that no checkpoint of the user's is in charge of?"""
    return (
        torch.is_grad_enabled()
        and not (checkpoints_itself(block) or is_checkpointed())
        and internals.saved_tensor_hooks_allowed()
    )


def _input_bytes(leaves: list[Any]) -> int:
    tensors = (x for x in leaves if isinstance(x, Tensor) and not isinstance(x, nn.Parameter))
    return sum(x.numel() * x.itemsize for x in tensors if x.requires_grad)


@internal
class _ModelHook:
    """A forward hook that does nothing in compiled code, or in a copy of the model."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, model: nn.Module, *values: Any) -> None:
        if not torch.compiler.is_compiling() and self._action is not None:
            self._action(*values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelHook, ()


def is_block_hook(hook: object) -> bool:
    """Is this one of the hooks that ``install_runners`` puts on the model?"""
    return isinstance(hook, _ModelHook)


def install_runners(
    model: nn.Module, policy: BlockPolicy, host: BlockHost, compiler: BlockCompiler | None = None
) -> None:
    """Give each block a runner, now and before each forward: the user may compile or replace it."""
    places = [(weakref.ref(parent), name) for parent, name, _ in find_places(model)]
    if not (places and (host.chooses_modes or policy.compile or policy.may_tile or policy.fp8)):
        return
    if compiler is None:
        compiler = Compiler(host, only_attention=policy.compile == "auto")
        for module in model.modules() if policy.compile else ():
            if has_method(module, "generate"):
                ForwardWrapper(module, "generate", compiler.generate)
    # An entry dies when the user overwrites the attribute that holds its wrapper.
    wrappers = weakref.WeakValueDictionary[Any, ForwardWrapper]()

    def lacks_wrapper(key: Any, block: nn.Module, attribute: str) -> bool:
        """Also close a wrapper that is outdated. Code of the user's may still call through it."""
        old = wrappers.get(key)
        if old is not None and (old.module() is not block or old.attribute != attribute):
            wrappers.pop(key).close()
        return key not in wrappers

    def wrap_blocks(*, compiled_too: bool) -> None:
        for index, (parent, name) in enumerate(places):
            if (owner := parent()) is None or (block := recomputation.child(owner, name)) is None:
                continue
            attribute = outermost_attribute(block)
            ready = compiled_too or attribute != recomputation.COMPILED_CALL
            if ready and lacks_wrapper(index, block, attribute):
                wrappers[index] = BlockRunner(index, block, policy, host, compiler).wrap(block)
            offloads = policy.forced_mode is Mode.OFFLOAD and attribute == "forward"
            key = index, CHECKPOINT
            if offloads and CHECKPOINT in vars(block) and lacks_wrapper(key, block, CHECKPOINT):
                wrappers[key] = ForwardWrapper(block, CHECKPOINT, offload_checkpoint)

    model.register_forward_pre_hook(_ModelHook(lambda args: wrap_blocks(compiled_too=True)))
    if host.chooses_modes:
        model.register_forward_hook(_ModelHook(offloaded_tensors.prefetch_when_backward_starts))
    # The engine wraps compiled code at the first forward. It must be first, so that the runner is
    # outside it and a recomputation fetches the weights too.
    wrap_blocks(compiled_too=False)
