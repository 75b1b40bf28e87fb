"""Run the token-wise parts of a block, such as its MLP, experts and norms, a tile at a time.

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
from overbrim.ops.experts import layers as experts
from overbrim.ops.experts.forward import activate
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
            layer = experts.layer_at(part)
            takes = experts.is_plain_call(args, kwargs) if layer else len(args) == 1 and not kwargs
            if busy or not takes or not _has_many_rows(args[0]):
                return forward(*args, **kwargs)
            busy.append(part)
            try:
                tiled = self._try(_TiledCall(self._host, part, forward), layer, args)
            finally:
                busy.clear()
            return forward(*args) if tiled is None else tiled

        return run_with_parts(run_part, list(block.modules())[1:], forward, args, kwargs)

    def _try(
        self, call: _TiledCall, layer: experts.ExpertLayer | None, inputs: Sequence[Tensor]
    ) -> Tensor | None:
        """Return the part's result, or None if it cannot be tiled. ``layer``: it is experts."""
        hidden = inputs[0]

        def can_tile() -> bool:
            return call.can_tile(hidden) if layer is None else self._can_tile_experts(layer, hidden)

        if not self._verdicts.choose((id(call.part), hidden.shape), can_tile):
            return None
        for each in inputs:
            each.dim()  # Touch the input: a recomputation keeps only those that were read.
        needs = [each.requires_grad for each in inputs]
        with call.holding(hidden):
            saved = _Saved.apply(*inputs, *call.weights)
            return _Tiled.apply(call, needs, saved, *inputs[1:], *call.weights)

    def _can_tile_experts(self, layer: experts.ExpertLayer, hidden: Tensor) -> bool:
        """Routed matmuls keep tokens apart, so only the model's own activation needs a check."""
        if not layer.is_routable() or getattr(layer.experts, "has_post_expert_norm", False):
            return False
        call = _TiledCall(self._host, layer.outermost, functools.partial(activate, layer.experts))
        width = layer.stacks()[0].size(2 if layer.experts.is_transposed else 1)
        return call.can_tile(hidden[:, :1].expand(-1, width))


def _has_many_rows(x: object) -> bool:
    if type(x) is not Tensor or x.is_nested or not x.is_floating_point():
        return False
    return is_long(math.prod(x.shape[:-1]))


class _TiledCall:
    """One call of a part, with what it takes to run its tiles again."""

    def __init__(self, host: BlockHost, part: nn.Module, forward: Callable[..., Any]) -> None:
        self.part, self._forward, self._host = part, forward, host
        self._modules, self.with_grad = list(part.modules()), torch.is_grad_enabled()
        in_pieces = experts.BlockExperts(self._modules).in_pieces
        self._params = compiler.parameters_of(self._modules, without=in_pieces)
        self._in_use = compiler.weights_in_use(self._modules, self._params)
        self.weights = list(self._in_use.values())
        self.state, self.settings = ModuleState([part], with_variables=True), ExecutionState()

    @contextmanager
    def holding(self, hidden: Tensor) -> Iterator[None]:
        with (
            compiler.without_function_modes(),
            self._host.hold(self.part, self._params, hidden, compiled=False),
        ):
            yield

    def __call__(
        self, tile: Tensor, stand_ins: Sequence[Tensor], *routing: Tensor, with_grad: bool = True
    ) -> Any:
        """Run the part on one tile. Stand-ins keep the weights' hooks from seeing its gradients."""
        by_id = dict(zip(self._in_use, stand_ins, strict=True))
        # Shadow the caller's saved-tensor hooks, which would count a tile's tensors as the block's.
        own = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with compiler.plain_modules(self._modules, by_id), own, torch.set_grad_enabled(with_grad):
            # Pass views, since autocast would cache the cast of a leaf.
            return self._forward(*(each.view_as(each) for each in (tile, *routing)))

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
    """Saves a part's inputs and weights before any tile runs.

    A block's recomputation stops at its last saved tensor, and so skips the tiles of its last part.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, *others)
        ctx.set_materialize_grads(False)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Tiled(torch.autograd.Function):
    """Forward joins the tiles' results. Backward runs each tile again, and sums the gradients.

    The tensors are the part's inputs, of which ``needs`` says whether each needs a gradient, and
    then its weights. Experts have three inputs, and all are cut alike.
    """

    @staticmethod
    def forward(ctx: Any, call: _TiledCall, needs: list[bool], *tensors: Tensor) -> Tensor:
        hidden = tensors[0]
        ctx.call, ctx.needs, ctx.saved = call, needs, hidden.grad_fn
        ctx.versions = VersionSnapshot(call.state.shared)
        (dim, length), weights = _tile_length(hidden), call.detached_weights()
        output: Any = None
        for start in range(0, hidden.size(dim), length):
            span = dim, start, min(length, hidden.size(dim) - start)
            tile, *routing = _tiles(tensors, needs, span, attached=False)
            result = call(tile, weights, *routing, with_grad=call.with_grad).detach()
            if output is None:
                output = result.new_empty(*hidden.shape[:-1], result.size(-1))
            output.narrow(*span).copy_(result)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, needs, again = ctx.call, ctx.needs, torch.is_grad_enabled()
        inputs = ctx.saved.saved_tensors[: len(needs)]
        ctx.versions.refuse_edits(type(call.part).__name__)
        hidden, (dim, length) = inputs[0], _tile_length(inputs[0])
        for_inputs = {at: torch.empty_like(x) for at, x in enumerate(inputs) if needs[at]}
        sums: list[Tensor | None] = [None] * len(call.weights)
        with call.holding(hidden), call.state.restored():
            weights = [w.view_as(w) for w in call.weights] if again else call.detached_weights()
            trained = [at for at, weight in enumerate(weights) if weight.requires_grad]
            for start in range(0, hidden.size(dim), length):
                span = dim, start, min(length, hidden.size(dim) - start)
                tiles = _tiles(inputs, needs, span, attached=again)
                with call.settings.restored():
                    result = call.state.context().run(call, tiles[0], weights, *tiles[1:])
                if not result.requires_grad:  # Its code detaches it.
                    return (None,) * len(ctx.needs_input_grad)
                wanted = [weights[at] for at in trained] + [tiles[at] for at in for_inputs]
                found = torch.autograd.grad(
                    result, wanted, grad.narrow(*span), create_graph=again, allow_unused=True
                )
                for at, part in zip(trained, found, strict=False):
                    if part is not None:
                        sums[at] = part if (before := sums[at]) is None else before + part
                for whole, part in zip(for_inputs.values(), found[len(trained) :], strict=True):
                    whole.narrow(*span).copy_(0 if part is None else part)
                del found, result
        return None, None, *map(for_inputs.get, range(len(needs))), *sums


def _tiles(
    inputs: Sequence[Tensor], needs: list[bool], span: tuple[int, int, int], *, attached: bool
) -> list[Tensor]:
    """Cut one tile from each input. Unless ``attached`` to their graph, they are new leaves."""
    tiles = [(x.narrow(*span).contiguous(), need) for x, need in zip(inputs, needs, strict=False)]
    return [tile if attached else tile.detach().requires_grad_(need) for tile, need in tiles]
