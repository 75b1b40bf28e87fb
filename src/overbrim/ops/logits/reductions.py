"""The aten operators that reduce the vocabulary, evaluated a slice of the rows at a time.

Each rule takes its arguments by name, with a ``View`` for each lazy tensor. It returns ordinary
tensors, or None if the operator needs the whole values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overbrim.ops.logits.expression import Evaluator, evaluating
from overbrim.ops.logits.operators import Named, is_last
from overbrim.ops.logits.views import View
from overbrim.platform.torch_private import dispatch

_aten = torch.ops.aten


def _by_slices(view: View, function: Callable[[Tensor, slice], Any]) -> Any:
    """Join ``function(values, at)`` of all slices. It gives a tensor, or a tuple of them."""
    evaluate, rows, leading = Evaluator(view.node), view.rows().reshape(-1), view.shape[:-1]
    results: list[Tensor] = []
    for at in view.storage.context.slices(len(rows)):
        found = function(evaluate(rows[at]), at)
        parts = found if isinstance(found, tuple) else (found,)
        results = results or [part.new_empty((*leading, *part.shape[1:])) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result.view(len(rows), *part.shape[1:])[at] = part
    return tuple(results) if isinstance(found, tuple) else results[0]


def _each_row(op: Any, named: Named) -> Any:
    view = named["self"]
    dim = named.get("dim", -1 if op is _aten.topk.default else None)
    if not is_last(dim, len(view.shape)):
        return None
    last = {"dim": [-1] if isinstance(dim, list) else -1}
    return _by_slices(view, lambda values, _: op(**named | last | {"self": values}))


def _total(op: Any, named: Named) -> Tensor | None:
    """A sum or mean. Over several dimensions it adds up the rows' sums, in fp32 at least."""
    view, ndim = named["self"], len(named["self"].shape)
    if "dim" in named and is_last(named["dim"], ndim):
        return _each_row(op, named)
    dims, dtype = named.get("dim") or list(range(ndim)), named.get("dtype") or view.like.dtype
    if not (dtype.is_floating_point and any(is_last(dim, ndim) for dim in dims)):
        return None
    wide = torch.promote_types(dtype, torch.float32)
    sums = _by_slices(view, lambda values, _: values.to(dtype).sum(-1, True, dtype=wide))
    total = sums.sum(dims, named.get("keepdim", False))
    if op in (_aten.mean.default, _aten.mean.dim):
        total /= float(np.prod([view.shape[dim] for dim in dims]))
    return total.to(dtype)


def _gather(op: Any, named: Named) -> Tensor | None:
    view, index = named["self"], named["index"]
    if not is_last(named["dim"], len(view.shape)) or not isinstance(index, Tensor):
        return None
    if index.dim() != len(view.shape) or index.shape[:-1] != view.shape[:-1]:
        return None
    flat = index.reshape(math.prod(index.shape[:-1]), index.size(-1))
    return _by_slices(view, lambda values, at: op(values, -1, flat[at]))


def _nll_loss(op: Any, named: Named) -> tuple[Tensor, Tensor] | None:
    view, target, ignore_index = named["self"], named["target"], named["ignore_index"]
    if named["weight"] is not None or len(view.shape) != 2 or target.shape != view.shape[:1]:
        return None

    def each_row(values: Tensor, at: slice) -> Tensor:
        return op(values, target[at], None, dispatch.REDUCE_NONE, ignore_index)[0]

    losses = _by_slices(view, each_row)
    if named["reduction"] == dispatch.REDUCE_NONE:
        return losses, losses.new_zeros(())
    count = (target != ignore_index).sum()
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if named["reduction"] == dispatch.REDUCE_MEAN:
        total /= count
    return total.to(losses.dtype), count.to(losses.dtype)


_EACH_ROW = _aten.logsumexp, _aten.amax, _aten.amin, _aten.argmax, _aten.argmin, _aten.topk
_TOTALS = _aten.sum.default, _aten.sum.dim_IntList, _aten.mean.default, _aten.mean.dim
_RULES: dict[Any, Callable[[Any, Named], Any]] = {
    **{packet.default: _each_row for packet in _EACH_ROW},
    **dict.fromkeys((_aten.max.dim, _aten.min.dim, _aten.all.dim, _aten.any.dim), _each_row),
    **dict.fromkeys(_TOTALS, _total),
    _aten.gather.default: _gather,
    _aten.nll_loss_forward.default: _nll_loss,
}


def reduce(op: Any, named: Named) -> Any:
    if op not in _RULES or not isinstance(named["self"], View):
        return None
    with evaluating():
        return _RULES[op](op, named)
