"""Reductions whose stock backward would allocate a gradient of the logits' size.

Each calls the stock function in forward, and gives a lazy gradient. It saves what the stock
function saves, because a checkpoint may run one of the two in forward and the other in backward.

A rule takes ``zeros``, which makes a lazy tensor of zeros like its input, and then the stock
function and its arguments. It returns None to leave the call to torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from overbrim.ops.logits.operators import is_last

MakeZeros = Callable[[], Tensor]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, saved: tuple[Tensor, ...], zeros: MakeZeros, call: Any
    ) -> Tensor:
        ctx.save_for_backward(*saved)  # The index comes first.
        ctx.zeros = zeros
        return call()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, zeros = ctx.saved_tensors[0], ctx.zeros()
        if index.dim() < zeros.dim():  # From max or min without keepdim.
            index, grad = index.unsqueeze(-1), grad.unsqueeze(-1)
        # take_along_dim accepts negative indices.
        return zeros.scatter_add(-1, index.long() % zeros.size(-1), grad), None, None, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, kept: list[int], divisor: int, zeros: MakeZeros, call: Any
    ) -> Tensor:
        ctx.kept, ctx.divisor, ctx.zeros = kept, divisor, zeros
        return call()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zeros = ctx.zeros()
        return zeros + (grad.reshape(ctx.kept) / ctx.divisor).to(zeros.dtype), *[None] * 4


def _gather(
    zeros: MakeZeros, func: Any, logits: Tensor, /, dim: Any = None, index: Any = None, **rest: Any
) -> Tensor | None:
    if rest or not _picks_from_each_row(logits, dim, index):
        return None
    return _Gather.apply(logits, (index, logits), zeros, lambda: func(logits, dim, index))


def _take_along_dim(
    zeros: MakeZeros, func: Any, logits: Tensor, /, indices: Any, dim: Any = None, **rest: Any
) -> Tensor | None:
    if rest or not _picks_from_each_row(logits, dim, indices):
        return None
    return _Gather.apply(logits, (indices, logits), zeros, lambda: func(logits, indices, dim))


def _picks_from_each_row(logits: Tensor, dim: Any, index: Any) -> bool:
    if not (isinstance(index, Tensor) and isinstance(dim, int) and is_last(dim, logits.dim())):
        return False
    return index.dim() == logits.dim() and index.shape[:-1] == logits.shape[:-1]


def _total(zeros: MakeZeros, func: Any, logits: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A sum or mean over dimensions that include the last."""
    dim, shape = args[0] if args else kwargs.get("dim", kwargs.get("axis")), logits.shape
    dims = [dim] if isinstance(dim, int) else range(len(shape)) if dim is None else dim
    if "out" in kwargs or not isinstance(dims, list | tuple | range):
        return None
    if not all(isinstance(each, int) for each in dims):
        return None
    reduced = {each % len(shape) for each in dims}
    if len(shape) - 1 not in reduced:
        return None
    kept = [1 if each in reduced else size for each, size in enumerate(shape)]
    divisor = math.prod(shape[each] for each in reduced) if func in _MEANS else 1
    return _Total.apply(logits, kept, divisor, zeros, lambda: func(logits, *args, **kwargs))


def _extremes(zeros: MakeZeros, func: Any, logits: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """``max``, ``min`` or ``topk`` along the vocabulary: the gradient is that of a gather."""
    position, default = (1, -1) if func in _TOP_K else (0, None)
    dim = args[position] if len(args) > position else kwargs.get("dim", default)
    if {"out", "axis"} & set(kwargs) or not (isinstance(dim, int) and is_last(dim, logits.dim())):
        return None
    found = func(logits.detach(), *args, **kwargs)
    values = _Gather.apply(logits, (found.indices,), zeros, lambda: found.values)
    return type(found)((values, found.indices))


def kl_div(given: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    """``F.kl_div``, with its sum in a call of its own that ``RULES`` applies to."""
    reduction = options.get("reduction")
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if is_legacy or reduction not in ("sum", "batchmean"):
        return None
    log_target = options.get("log_target", False)
    total = F.kl_div(given, target, reduction="none", log_target=log_target).sum()
    return total / given.size(0) if reduction == "batchmean" and given.dim() else total


_MEANS, _TOP_K = (torch.mean, Tensor.mean), (torch.topk, Tensor.topk)
RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.gather, Tensor.gather), _gather),
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _take_along_dim),
    **dict.fromkeys((torch.sum, Tensor.sum, *_MEANS), _total),
    **dict.fromkeys((torch.max, Tensor.max, torch.min, Tensor.min, *_TOP_K), _extremes),
}
