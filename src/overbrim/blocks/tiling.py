"""Run the token-wise parts of a block, such as its MLP and norms, on a tile of tokens at a time.

A tiled part saves only its input. Backward runs each tile again, and sums the tiles' gradients, so
a weight gets one gradient as usual.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks.history import ChoiceHistory
from overbrim.blocks.host import BlockHost
from overbrim.blocks.parts import run_with_parts
from overbrim.blocks.recompute.execution_state import ExecutionState, generator_states
from overbrim.blocks.recompute.module_state import ModuleState
from overbrim.blocks.recompute.side_effects import VersionSnapshot
from overbrim.blocks.token_wise import is_token_wise
from overbrim.errors import DoesNotFit
from overbrim.placement import TERMS_IN_A_SUM
from overbrim.planner import block_plan
from overbrim.planner.block_plan import is_long
from overbrim.platform.torch_private import compiler


def _tile_length(hidden: Tensor) -> tuple[int, int]:
    """Return the dimension to cut, and a tile's length, for at most ``TERMS_IN_A_SUM`` tiles."""
    leading = hidden.shape[:-1]
    dim, count = leading.index(max(leading)), math.prod(leading) // block_plan.TILE_ROWS
    return dim, -(-leading[dim] // min(count, TERMS_IN_A_SUM))


class Tiler:
    """Tiles the parts of one block. The thread that runs the block calls it."""

    def __init__(self, host: BlockHost) -> None:
        self._host, self._verdicts = host, ChoiceHistory[bool]()

    def run(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call ``forward``, with the outermost parts that treat each token alone run in tiles."""
        busy: list[nn.Module] = []  # the part being checked or tiled, whose own parts are not

        def run_part(part: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if busy or kwargs or len(args) != 1 or not _has_many_rows(args[0]):
                return forward(*args, **kwargs)
            busy.append(part)
            try:
                tiled = self._try(_TiledCall(self._host, part, forward), args[0])
            finally:
                busy.clear()
            return forward(*args) if tiled is None else tiled

        return run_with_parts(run_part, list(block.modules())[1:], forward, args, kwargs)

    def _try(self, call: _TiledCall, hidden: Tensor) -> Tensor | None:
        """Return the part's result, or None if it cannot be tiled."""
        if not self._verdicts.choose((id(call.part), hidden.shape), lambda: call.can_tile(hidden)):
            return None
        hidden.dim()  # Touch the input: a recomputation keeps only those that were read.
        with call.holding(hidden):
            return _Tiled.apply(
                call, hidden.requires_grad, _Saved.apply(hidden, *call.weights), *call.weights
            )


def _has_many_rows(x: object) -> bool:
    if type(x) is not Tensor or x.is_nested or not x.is_floating_point():
        return False
    return is_long(math.prod(x.shape[:-1]))


class _TiledCall:
    """One call of a part, with what it takes to run its tiles again."""

    def __init__(self, host: BlockHost, part: nn.Module, forward: Callable[..., Any]) -> None:
        self.part, self._forward, self._host = part, forward, host
        self._modules, self.with_grad = list(part.modules()), torch.is_grad_enabled()
        self._in_use = compiler.weights_in_use(self._modules)
        self.weights = list(self._in_use.values())
        self.state, self.settings = ModuleState([part], with_variables=True), ExecutionState()

    @contextmanager
    def holding(self, hidden: Tensor) -> Iterator[None]:
        with (
            compiler.without_function_modes(),
            self._host.hold(self.part, (hidden,), compiled=False),
        ):
            yield

    def __call__(self, tile: Tensor, stand_ins: Sequence[Tensor], with_grad: bool = True) -> Any:
        """Run the part on one tile. Stand-ins keep the weights' hooks from seeing its gradients."""
        by_id = dict(zip(self._in_use, stand_ins, strict=True))
        # Shadow the caller's saved-tensor hooks, which would count a tile's tensors as the block's.
        own = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with compiler.plain_modules(self._modules, by_id), own, torch.set_grad_enabled(with_grad):
            return self._forward(tile.view_as(tile))  # Autocast would cache the cast of a leaf.

    def detached_weights(self) -> list[Tensor]:
        return [weight.detach().requires_grad_(weight.requires_grad) for weight in self.weights]

    def can_tile(self, hidden: Tensor) -> bool:
        """Run the part on fake tensors. Does it treat each token alone, with no side effect?"""
        if not compiler.is_unwatched(self._modules) or compiler.has_programs_mode():
            return False
        dim, length = _tile_length(hidden)
        shapes = {hidden.shape, *(tile.shape for tile in hidden.split(length, dim))}
        # Always trace a training call too, so that a part is tiled with gradients and without.
        kinds, verdicts = {(True, True), (self.with_grad, hidden.requires_grad)}, []

        def check() -> None:
            draws = generator_states()
            for with_grad, for_input in kinds:
                run = functools.partial(self, with_grad=with_grad)
                verdicts.append(is_token_wise(run, hidden, self.weights, shapes, for_input))
            verdicts.append(draws == generator_states())

        try:
            with (
                torch.inference_mode(False),
                self.holding(hidden[..., :0]),
                self.settings.restored(),
            ):
                return not self.state.is_changed_by(check) and all(verdicts)
        except DoesNotFit:  # The budget has no room for all of its weights at once.
            return False


class _Saved(torch.autograd.Function):
    """Saves a part's input and weights before any tile runs.

    A block's recomputation stops at its last saved tensor, and so skips the tiles of its last part.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, *weights)
        ctx.set_materialize_grads(False)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Tiled(torch.autograd.Function):
    """Forward joins the tiles' results. Backward runs each tile again, and sums the gradients."""

    @staticmethod
    def forward(ctx: Any, call: _TiledCall, for_input: bool, hidden: Tensor, *_: Tensor) -> Tensor:
        ctx.call, ctx.for_input, ctx.saved = call, for_input, hidden.grad_fn
        ctx.versions = VersionSnapshot(call.state.shared)
        (dim, length), weights = _tile_length(hidden), call.detached_weights()
        output: Any = None
        for number, tile in enumerate(hidden.detach().split(length, dim)):
            tile = tile.contiguous().detach().requires_grad_(for_input)
            result = call(tile, weights, call.with_grad).detach()
            if output is None:
                output = result.new_empty(*hidden.shape[:-1], result.size(-1))
            output.narrow(dim, number * length, result.size(dim)).copy_(result)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, hidden, again = ctx.call, ctx.saved.saved_tensors[0], torch.is_grad_enabled()
        ctx.versions.refuse_edits(type(call.part).__name__)
        dim, length = _tile_length(hidden)
        for_hidden = torch.empty_like(hidden) if ctx.for_input else None
        sums: list[Tensor | None] = [None] * len(call.weights)
        with call.holding(hidden), call.state.restored():
            weights = [w.view_as(w) for w in call.weights] if again else call.detached_weights()
            trained = [at for at, weight in enumerate(weights) if weight.requires_grad]
            for start in range(0, hidden.size(dim), length):
                span = dim, start, min(length, hidden.size(dim) - start)
                tile = hidden.narrow(*span).contiguous()
                tile = tile if again else tile.detach().requires_grad_(ctx.for_input)
                with call.settings.restored():
                    result = call.state.context().run(call, tile, weights)
                if not result.requires_grad:  # Its code detaches it.
                    return (None,) * len(ctx.needs_input_grad)
                inputs = [weights[at] for at in trained] + [tile] * ctx.for_input
                found = torch.autograd.grad(
                    result, inputs, grad.narrow(*span), create_graph=again, allow_unused=True
                )
                for at, part in zip(trained, found, strict=False):
                    sums[at] = part if (before := sums[at]) is None else before + part
                if for_hidden is not None:
                    for_hidden.narrow(*span).copy_(0 if found[-1] is None else found[-1])
                del found, result
        return None, None, for_hidden, *sums
