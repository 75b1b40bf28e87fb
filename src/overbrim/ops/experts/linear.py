"""A linear layer with a matrix for each expert, as torch operators. See Note [Routed rows].

The gradients of ``routed_linear`` and ``routed_outer`` are calls of the same two operators, so they
have derivatives of any order. None of them reads a value on the host of a GPU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from overbrim.kernels import fallback, kernels_for, routed
from overbrim.kernels.routed import Routing
from overbrim.ops.experts import stacks
from overbrim.platform.torch_private.meta_ops import flop_formula
from overbrim.platform.torch_private.operators import called_directly


def _kernels(x: Tensor) -> Any:
    if not x.is_cuda or x.dtype == torch.float64 or kernels_for(x) is fallback:
        return routed
    from overbrim.kernels import routed_gpu

    return routed_gpu


@called_directly
@torch.library.custom_op("overbrim::sort_choices", mutates_args=())
def sort_choices(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return ``order`` and ``offsets`` for tokens x ``top_k`` choices, all below ``experts``."""
    return _kernels(chosen).sort(chosen.contiguous().view(-1), experts)


@sort_choices.register_fake
def _(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    order = chosen.new_empty(chosen.numel(), dtype=torch.int64)
    return order, chosen.new_empty(experts + 1, dtype=torch.int32)


@called_directly
@torch.library.custom_op("overbrim::routed_linear", mutates_args=())
def routed_linear(
    x: Tensor,
    weights: Tensor | None,
    key: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    width: int,
    transposed: bool,
    from_tokens: bool,
    to_tokens: bool,
) -> tuple[Tensor, Tensor]:
    """Multiply each row by its expert's matrix plus ``up @ down``, which is never formed.

    Args:
        x: A line for each token if ``from_tokens``, and else for each row.
        weights: Experts x ``width`` x inputs, or with ``transposed``, experts x inputs x ``width``.
        key: Stands for ``weights`` that are read in pieces, or guards those that are given.
        down: An adapter's first factor, experts x rank x inputs.
        up: Its second, experts x ``width`` x rank.
        to_tokens: Sum the rows of each token.

    Returns:
        The result, and each row's product with ``down``.
    """
    kernels, x, routing = _kernels(x), x.contiguous(), Routing(order, offsets, top_k)
    low = x.new_empty(order.size(0), 0 if down is None else down.size(1))
    out, sides = (
        x.new_empty(order.size(0), width),
        {"by_token": from_tokens, "by_choice": to_tokens},
    )
    if down is not None:
        kernels.matmul(x, down.mT, None, low, routing, by_token=from_tokens, by_choice=False)
    for first, piece in stacks.pieces(weights, key, out):
        factor, part, last = up, routing, first + piece.size(0)
        if piece.size(0) < offsets.size(0) - 1:
            factor = None if up is None else up[first:last]
            part = Routing(order, offsets[first : last + 1], top_k)
        adapter = None if factor is None else (low, factor.mT)
        kernels.matmul(x, piece if transposed else piece.mT, adapter, out, part, **sides)
    # The dtype is named, or autocast would return fp32.
    return (out.view(-1, top_k, width).sum(1, dtype=x.dtype) if to_tokens else out), low


@routed_linear.register_fake
def _(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    _, _, down, _, order, _, top_k, width, _, _, to_tokens = args
    rows, rank = order.size(0), 0 if down is None else down.size(1)
    return x.new_empty(rows // top_k if to_tokens else rows, width), x.new_empty(rows, rank)


@called_directly
@torch.library.custom_op("overbrim::routed_outer", mutates_args=())
def routed_outer(
    left: Tensor,
    right: Tensor,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    left_by_token: bool,
    right_by_token: bool,
) -> Tensor:
    """Return ``left.T @ right`` over each expert's rows: the gradient of a stack."""
    routing, by_token = Routing(order, offsets, top_k), (left_by_token, right_by_token)
    return _kernels(left).outer(left.contiguous(), right.contiguous(), routing, by_token=by_token)


@routed_outer.register_fake
def _(left: Tensor, right: Tensor, order: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return left.new_empty(offsets.size(0) - 1, left.size(1), right.size(1))


@flop_formula(torch.ops.overbrim.routed_linear)
def _(x: Any, weights: Any, key: Any, down: Any, up: Any, order: Any, *args: Any) -> int:
    depth, width, rank = x.size(1), args[2], 0 if down is None else down.size(1)
    return 2 * len(order) * (depth * width + rank * (depth + width))


@flop_formula(torch.ops.overbrim.routed_outer)
def _(left: Any, right: Any, order: Any, *args: Any) -> int:
    return 2 * len(order) * left.size(1) * right.size(1)


def plain_linear(
    x: Tensor, weights: Tensor, routing: Routing, from_tokens: bool, to_tokens: bool
) -> Tensor:
    """Return ``routed_linear`` with whole ``weights``, experts x outputs x inputs, alone."""
    sides = weights.size(1), False, from_tokens, to_tokens
    return routed_linear(x, weights, None, None, None, *routing, *sides)[0]


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weights, key, down, up, order, offsets, ctx.top_k, _, *ctx.flags = inputs
    ctx.depth = x.size(1)
    ctx.set_materialize_grads(False)
    trains = any(each is not None and each.requires_grad for each in (weights, down))
    ctx.save_for_backward(x if trains else None, weights, key, down, up, output[1], order, offsets)


def _linear_backward(ctx: Any, grad: Tensor | None, grad_low: Tensor | None) -> Any:
    """``grad_low`` is None but in a second derivative."""
    x, weights, key, down, up, low, order, offsets = ctx.saved_tensors
    routing, (transposed, from_tokens, to_tokens) = Routing(order, offsets, ctx.top_k), ctx.flags
    needs_x, needs_weights, _, needs_down, needs_up = ctx.needs_input_grad[:5]
    for_x = for_weights = for_down = for_up = for_low = None
    if grad is not None:
        grad = grad.contiguous()
        if needs_x:
            factors = (None, None) if up is None else (up.mT, down.mT)
            sides = ctx.depth, not transposed, to_tokens, from_tokens
            for_x, for_low = routed_linear(grad, weights, key, *factors, *routing, *sides)
        elif needs_down:
            for_low = plain_linear(grad, up.mT, routing, to_tokens, False)
        if needs_weights and transposed:
            for_weights = routed_outer(x, grad, *routing, from_tokens, to_tokens)
        elif needs_weights:
            for_weights = routed_outer(grad, x, *routing, to_tokens, from_tokens)
        if needs_up:
            for_up = routed_outer(grad, low, *routing, to_tokens, False)
    if grad_low is not None and down is not None:
        for_low = grad_low if for_low is None else for_low + grad_low
        if needs_x:
            more = plain_linear(grad_low, down.mT, routing, False, from_tokens)
            for_x = more if for_x is None else for_x + more
    if needs_down and for_low is not None:
        for_down = routed_outer(for_low, x, *routing, False, from_tokens)
    return for_x, for_weights, None, for_down, for_up, *[None] * 7


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.top_k, *ctx.by_token = inputs[4:]


def _outer_backward(ctx: Any, grad: Tensor) -> Any:
    left, right, order, offsets = ctx.saved_tensors
    routing, (left_by_token, right_by_token) = Routing(order, offsets, ctx.top_k), ctx.by_token
    for_left = plain_linear(right, grad, routing, right_by_token, left_by_token)
    for_right = plain_linear(left, grad.mT, routing, left_by_token, right_by_token)
    return for_left, for_right, *[None] * 5


routed_linear.register_autograd(_linear_backward, setup_context=_save_linear)
routed_outer.register_autograd(_outer_backward, setup_context=_save_outer)
