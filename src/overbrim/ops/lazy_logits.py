"""Logits that are computed when they are read, from copies of that forward's inputs and weights.

Autograd records every operator on them as usual, so hooks, custom functions and edits of views mean
what they always do. Below autograd, a row-wise operator only extends an expression, and a reduction
of the vocabulary evaluates that a slice at a time. Backward builds the gradient as another such
expression, which the output layer evaluates in one pass. Any other operator gets the whole values.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from overbrim.ops.logits import gradients, moves, operators, reductions
from overbrim.ops.logits.expression import Context, Evaluator, Linear, Zeros, evaluating
from overbrim.ops.logits.linear_grads import LinearGrads
from overbrim.ops.logits.views import View
from overbrim.platform.torch_private import absence, compiler, dispatch, internals

SLICE_NUMEL = 1 << 24
# Evaluation recurses, and each forward in an expression holds a copy of its weight.
_MOST_DEPTH, _MOST_FORWARDS = 160, 4
_aten = torch.ops.aten
# Methods that read memory without an operator. The second kind also looks at autograd's state.
_READS = {Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage}
_EXPORT_NAMES = "numpy __array__ __repr__ __reduce_ex__ __deepcopy__ __dlpack__ share_memory_"
_EXPORTS = {getattr(Tensor, name) for name in _EXPORT_NAMES.split()}
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_WATCHES = {Tensor.register_hook, Tensor.retain_grad, *_BACKWARDS}
_FACTORIES = {getattr(_aten, f"new_{name}").default for name in ("empty", "zeros", "ones", "full")}


class LazyLogits(absence.Shell):
    """Logits, a tensor made from them, or the gradient of either."""

    view_: View

    @staticmethod
    def __new__(cls, view: View) -> LazyLogits:
        logits = absence.shell(cls, view.like, view.storage.context.device)
        logits.view_ = view
        return logits

    @property
    def values_(self) -> Tensor | None:
        """Its values, if they have been computed."""
        return None if self.view_.storage.values is None else self.view_.computed()

    def computed(self) -> Tensor:
        return self.view_.computed()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return compiler.call_eagerly(func, args, kwargs)
        if func in _WATCHES:
            for each in _lazy_leaves(args, kwargs):
                for watch in each.view_.storage.context.watches:
                    watch.wanted = True
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented  # Such as a streamed weight, which must be fetched first.
        if func in _BACKWARDS and _has_edges(args, kwargs):
            return _from_edges(func, args, kwargs)
        if func is F.kl_div and (loss := gradients.kl_div(*args, **kwargs)) is not None:
            return loss
        with internals.no_subclasses():
            if func in _READS or func in _EXPORTS:
                with internals.plain_torch():
                    values = args[0].computed()
                args = values if func in _READS else args[0].view_as(args[0]), *args[1:]
            elif func == internals.SET_DATA and isinstance(args[0], cls):
                return _set_data(*args)
            elif func in gradients.RULES and args and _takes_lazy_gradient(args[0]):
                zeros = partial(_zeros, args[0].view_.storage.context, args[0].view_.like)
                if (result := gradients.RULES[func](zeros, func, *args, **kwargs)) is not None:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with internals.no_torch_functions():
            if (composite := dispatch.composite_kernel(op)) is not None:
                return composite(*args, **kwargs)
            if len(types) == 1 and (result := _without_values(op, args, kwargs)) is not None:
                return result
            if op in _FACTORIES:
                with evaluating():
                    blank = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
                return op(blank, *args[1:], **kwargs)
        return _with_values(op, args, kwargs)


def _lazy_leaves(*trees: Any) -> list[LazyLogits]:
    return [each for each in internals.tree_leaves(trees) if isinstance(each, LazyLogits)]


def _has_edges(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Does torch accept gradient edges in place of this backward call's lazy tensors?"""
    needs_tensors = kwargs.get("is_grads_batched") or kwargs.get("materialize_grads")
    return not needs_tensors and all(
        each.requires_grad for each in _lazy_leaves(args, kwargs.get("inputs"))
    )


def _from_edges(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Start backward with subclasses enabled: it runs hooks and recomputation, which need them."""
    if func is Tensor.backward:
        func, kwargs = torch.autograd.backward, dict(kwargs)
        kwargs["grad_tensors"] = kwargs.pop("gradient", None)
    if inputs := _lazy_leaves(kwargs.get("inputs")):
        for each in inputs:
            each.retain_grad()
        kwargs["inputs"] = internals.tree_map_only(LazyLogits, get_gradient_edge, kwargs["inputs"])
    return func(*internals.tree_map_only(LazyLogits, get_gradient_edge, args), **kwargs)


def _takes_lazy_gradient(logits: Any) -> bool:
    return (
        isinstance(logits, LazyLogits)
        and torch.is_grad_enabled()
        and logits.view_.is_lazy
        and logits.requires_grad
        and not compiler.is_transformed()
    )


def _zeros(context: Context, like: Tensor) -> LazyLogits:
    return LazyLogits(View.of(Zeros(context, like.dtype), like.shape[:-1]))


def _without_values(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator without computing any operand's storage, or return None."""
    lazies = _lazy_leaves(args, kwargs)
    if dispatch.only_views(op):
        if args[0] is not lazies[0] or lazies[0].view_.storage.node is None:
            return None
        if (views := operators.alias(op, lazies[0].view_, args[1:], kwargs)) is None:
            return None
        # Autograd gives a view its base's version counter, which an inference tensor lacks.
        with torch.inference_mode(lazies[0].is_inference()):
            return LazyLogits(views) if isinstance(views, View) else [*map(LazyLogits, views)]
    if not all(each.view_.is_lazy for each in lazies):
        return None
    named = dispatch.named_arguments(op, args, kwargs)
    named = internals.tree_map_only(LazyLogits, lambda each: each.view_, named)
    if (result := reductions.reduce(op, named)) is not None:
        return result
    if (view := moves.RULES.get(op, operators.record)(op, named)) is None:
        return None
    node = view.node
    is_unwieldy = node.depth > _MOST_DEPTH or len(node.context.watches) > _MOST_FORWARDS
    if view is lazies[0].view_:  # An edit.
        if is_unwieldy:
            view.computed()
        return lazies[0]
    # A program may keep many small results, and each would hold on to a copy of the weight.
    is_small = view.like.numel() <= node.context.slice_numel
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in lazies)
    if is_unwieldy or (is_small and not is_recorded and internals.backward_id() < 0):
        return view.computed()
    return LazyLogits(view)


def _with_values(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on the computed values. Return the lazy tensor itself for an edit of one."""
    values = {id(each): each.computed() for each in _lazy_leaves(args, kwargs)}
    real = internals.tree_map_only(LazyLogits, lambda each: values[id(each)], (args, kwargs))
    result, edited = op(*real[0], **real[1]), {}
    for logits in _lazy_leaves(internals.written_arguments(op, args, kwargs)):
        now, like = values[id(logits)], logits.view_.like
        edited[id(now)] = logits
        if torch.Tag.inplace_view in op.tags or now.shape != like.shape:  # Such as squeeze_.
            _set_data(logits, now)
    return internals.tree_map_only(Tensor, lambda each: edited.get(id(each), each), result)


def _set_data(logits: LazyLogits, source: Tensor) -> None:
    """``logits.data = source``."""
    if isinstance(source, LazyLogits):
        view = source.view_
    else:
        view = View.holding(source.detach(), logits.view_.storage.context)
    with torch.inference_mode(logits.is_inference()):
        absence.set_data(logits, LazyLogits(view))
    logits.view_ = view


class _OutputLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, leading: Any, slice_numel: int
    ) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        layer = Linear(hidden, weight, bias, slice_numel)
        ctx.watch = layer.watch
        return LazyLogits(View.of(layer, leading))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        if grad is None:
            return (None,) * 5
        if isinstance(grad, LazyLogits) and grad.view_.is_lazy and not torch.is_grad_enabled():
            return *_by_slices(grad.view_, LinearGrads(hidden, weight, needs)), None, None
        grad = grad.reshape(len(hidden), -1)
        return (
            grad @ weight if needs[0] else None,
            grad.T @ hidden if needs[1] else None,
            grad.sum(0) if needs[2] else None,
            None,
            None,
        )


def _by_slices(grad: View, grads: LinearGrads) -> tuple[Tensor | None, ...]:
    evaluate, rows = Evaluator(grad.node), grad.rows().reshape(-1)
    with evaluating():
        for at in grad.storage.context.slices(len(rows)):
            grads.add(at, evaluate(rows[at]))
        return grads.totals()


def lazy_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, slice_numel: int = SLICE_NUMEL
) -> LazyLogits:
    """``F.linear``. The copies keep the result safe from a later step or edit."""
    rows = hidden.clone(memory_format=torch.contiguous_format).view(-1, hidden.size(-1))
    copies = rows, weight.clone(), None if bias is None else bias.clone()
    return _OutputLayer.apply(*copies, hidden.shape[:-1], slice_numel)
