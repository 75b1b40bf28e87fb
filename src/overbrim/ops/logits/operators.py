"""The aten operators whose results stay lazy: views, and operators that treat each row alone.

They run below autograd. Backward formulas are made of the same operators, so gradients stay lazy
too, and meet in one expression at the output layer. Each rule takes its arguments by name, with a
``View`` for each lazy tensor, and returns None if the operator needs the whole values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overbrim.ops.logits.expression import (
    Applied,
    Context,
    Moved,
    Node,
    Scalar,
    Stored,
    Zeros,
    addresses,
    evaluating,
)
from overbrim.ops.logits.views import View
from overbrim.platform.torch_private import autograd, dispatch, internals

_aten = torch.ops.aten
Named = dict[str, Any]
# A stack of at most this many tensors may be reduced across, as in a mixture of distributions.
_MOST_STACKED = 4


def alias(op: Any, view: View, args: Sequence[Any], kwargs: Named) -> View | list[View] | None:
    """Run a view operator on the geometry alone."""
    with internals.plain_torch():
        result = op(view.like, *args, **kwargs)
    if not isinstance(result, Tensor):
        return [View(view.storage, each) for each in result]
    is_plain = result.dtype == view.like.dtype and not (result.is_neg() or result.is_conj())
    return View(view.storage, result) if is_plain else None


def is_last(dim: int | Sequence[int] | None, ndim: int) -> bool:
    """Does this ``dim`` argument name the last dimension, and no other?"""
    return (list(dim) if isinstance(dim, Sequence) else [dim]) in ([-1], [ndim - 1])


def as_node(operand: View | Tensor, leading: Sequence[int], context: Context) -> Node | None:
    """Return an operand's rows, broadcast to ``leading``. An ordinary tensor is copied.

    Return None for one that is as large as logits, or that would receive a lazy gradient.
    """
    if isinstance(operand, View):
        return operand.expression(leading)
    if not operand.dim():
        with evaluating():
            return Scalar(context, operand.detach().clone())
    if operand.layout != torch.strided or operand.device != context.device:
        return None
    width = operand.size(-1)
    if width == context.vocab and operand.requires_grad and torch.is_grad_enabled():
        return None
    with evaluating():
        compact = operand.detach()
        for dim, step in enumerate(operand.stride()):
            if step == 0 and operand.size(dim) > 1:
                compact = compact.narrow(dim, 0, 1)
        columns, count = compact.size(-1), math.prod(leading)
        if math.prod(compact.shape[:-1]) == 1:
            return Stored(context, compact.reshape(1, columns).clone(), width)
        if columns == context.vocab and count * columns > context.slice_numel:
            return None
        rows = compact.expand(*leading, columns).clone(memory_format=torch.contiguous_format)
        return Stored(context, rows.view(count, columns), width)


def _row_wise(op: Any, named: Named, *, in_place: bool = False) -> View | None:
    """Record an operator that computes each row of its result from that row of its operands."""
    views = [each for each in named.values() if isinstance(each, View)]
    context = views[0].storage.context
    tensors = {k: v for k, v in named.items() if isinstance(v, View | Tensor)}
    constants = {k: v for k, v in named.items() if k not in tensors}
    # The result is contiguous. A gradient's strides do not matter.
    is_free = in_place or in_backward() or named.get("memory_format") == torch.contiguous_format
    if not (is_free or all(view.is_row_major for view in views)):
        return None
    try:
        leading = np.broadcast_shapes(*(tuple(each.shape[:-1]) for each in tensors.values()))
    except ValueError:
        return None
    operands = [as_node(each, leading, context) for each in tensors.values()]
    nodes = [each for each in operands if each is not None]
    if len(nodes) < len(operands):
        return None
    names = list(tensors)

    def function(first: Tensor, *others: Tensor) -> Tensor:
        first = first.clone(memory_format=torch.contiguous_format) if in_place else first
        return op(**dict(zip(names, (first, *others), strict=True)), **constants)

    widths = [tuple(each.shape[-1:]) for each in tensors.values()]
    if (dtype := _result_dtype(function, nodes, widths, context)) is None:
        return None
    return View.of(Applied(function, dtype, nodes, is_cast=op is internals.aten_cast), leading)


def _result_dtype(
    function: Callable[..., Any], nodes: list[Node], widths: list[tuple[int, ...]], context: Context
) -> torch.dtype | None:
    """Try the function on no rows. Return None if it fails, or its result is not like logits."""
    with internals.plain_torch(), internals.no_autocast():
        empties = [
            node.value
            if isinstance(node, Scalar)
            else torch.empty(0, *width, dtype=node.dtype, device=context.device)
            for node, width in zip(nodes, widths, strict=True)
        ]
        try:
            result = function(*empties)
        except (RuntimeError, IndexError):  # The whole operands will raise the usual error.
            return None
    if not isinstance(result, Tensor) or result.is_complex():
        return None
    fits = (result.shape, result.device) == ((0, context.vocab), context.device)
    return result.dtype if fits else None


def in_backward() -> bool:
    """Is one of torch's own backward formulas running?"""
    node = autograd.running_node()
    return node is not None and not autograd.is_custom_function(node)


def _along_vocabulary(op: Any, named: Named) -> View | None:
    """Softmax and its kin, whose operands do not broadcast."""
    shapes = {tuple(v.shape[:-1]) for v in named.values() if isinstance(v, View | Tensor)}
    if len(shapes) > 1 or not is_last(named["dim"], len(shapes.pop()) + 1):
        return None
    return _row_wise(op, named | {"dim": -1})


def _in_place(op: Any, named: Named) -> View | None:
    target = named.get("self")
    if not isinstance(target, View) or len(np.unique(target.rows())) < target.rows().size:
        return None
    result = _row_wise(op, named, in_place=True)
    if result is None or result.shape != target.shape:
        return None
    target.assign(result.node)
    return target


def _across_a_stack(op: Any, named: Named) -> View | None:
    """``logsumexp(stack([a, b]), 0)``."""
    view = named["self"]
    if named["dim"] != [0] or named.get("keepdim") or not 0 < view.shape[0] <= _MOST_STACKED:
        return None
    if len(view.shape) < 2 or not view.like.is_floating_point():
        return None
    parts = [Moved([view.node], addresses(0, np.asarray(rows))) for rows in view.rows()]
    node = Applied(lambda *values: op(torch.stack(values), [0]), view.like.dtype, parts)
    return View.of(node, view.shape[1:-1])


def _new_zeros(op: Any, named: Named) -> View | None:
    """The buffer that the backward of an index, or of an edit of a view, goes on to fill."""
    view, size = named["self"], named["size"]
    context = view.storage.context
    if not in_backward() or size[-1:] != [context.vocab]:
        return None
    if named.get("device") not in (None, context.device):
        return None
    zeros = View.of(Zeros(context, named.get("dtype") or view.like.dtype), size[:-1])
    strides = zeros.like.stride()
    return zeros if tuple(named.get("stride", strides)) == strides else None


def _nll_loss_backward(op: Any, named: Named) -> View | None:
    view, grad, target = named["self"], named["grad_output"], named["target"]
    if named["weight"] is not None or len(view.shape) != 2 or isinstance(grad, View):
        return None
    context, leading = view.storage.context, view.shape[:1]
    with evaluating():
        total, ignore_index = named["total_weight"].clone(), named["ignore_index"]
        grad = grad / total if named["reduction"] == dispatch.REDUCE_MEAN else grad
        columns = [each.expand(leading).unsqueeze(1).clone() for each in (grad, target)]

    def function(like: Tensor, grad: Tensor, target: Tensor) -> Tensor:
        grad, target = grad[:, 0].contiguous(), target[:, 0].contiguous()
        return op(grad, like, target, None, dispatch.REDUCE_NONE, ignore_index, total)

    operands = [Zeros(context, view.like.dtype), *(Stored(context, c, 1) for c in columns)]
    return View.of(Applied(function, view.like.dtype, operands), leading)


Rule = Callable[[Any, Named], View | None]
_RULES: dict[Any, Rule] = {
    internals.aten_cast: _row_wise,
    _aten.copy_.default: _in_place,
    _aten.masked_fill_.Scalar: _in_place,
    _aten.scatter_add.default: _along_vocabulary,
    **dict.fromkeys(dispatch.SOFTMAX_OPS, _along_vocabulary),
    _aten.logsumexp.default: _across_a_stack,
    _aten.new_zeros.default: _new_zeros,
    _aten.new_empty_strided.default: _new_zeros,
    _aten.nll_loss_backward.default: _nll_loss_backward,
}


def record(op: Any, named: Named) -> View | None:
    """Return the operator's result as an expression, which for an edit is the edited view."""
    if op in _RULES:
        return _RULES[op](op, named)
    if torch.Tag.pointwise not in op.tags or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    written = internals.written_arguments(op, (), named)
    if not written:
        return _row_wise(op, named)
    is_edit = len(written) == 1 and "out" not in named and written[0] is named.get("self")
    return _in_place(op, named) if is_edit else None
