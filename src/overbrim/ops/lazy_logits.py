"""Logits that are computed when they are read, from copies of that forward's inputs and weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from overbrim.platform.torch_private import absence, compiler, internals

_aten = torch.ops.aten
# With no other tensor, each acts on every element alone, so it can be repeated on any slice.
_ELEMENTWISE = {_aten.tanh.default, _aten.sigmoid.default, internals.aten_cast}
_ELEMENTWISE |= {op for f in (_aten.mul, _aten.div, _aten.add) for op in (f.Tensor, f.Scalar)}
_NEEDS_MEMORY = "tolist numpy __array__ __repr__ __reduce_ex__ __deepcopy__ __dlpack__ data_ptr"
_EXPORTS = {
    getattr(Tensor, name)
    for name in (*_NEEDS_MEMORY.split(), "untyped_storage", "storage", "share_memory_")
}
_WATCHES = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward}


@dataclass(eq=False)
class Watch:
    """Has the program asked for the gradient of these logits, or of any made from them?"""

    wanted: bool = False


@dataclass(frozen=True)
class Recipe:
    hidden: Tensor  # one row for each token
    weight: Tensor
    bias: Tensor | None
    watch: Watch
    # What the model has done to them since, such as scaling, soft-capping or a cast.
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    only_widened: bool = True

    def finish(self, product: Tensor) -> Tensor:
        for step in self.steps:
            product = step(product)
        return product


class LazyLogits(absence.Shell):
    """Autograd treats it as any other tensor. Below that, an operator gets the computed values."""

    recipe: Recipe
    _computed: list[Tensor]  # at most one, shared with detached aliases

    @staticmethod
    def __new__(cls, recipe: Recipe, like: Tensor) -> LazyLogits:
        logits = absence.shell(cls, like, recipe.hidden.device)
        logits.recipe, logits._computed = recipe, []
        return logits

    @property
    def values_(self) -> Tensor | None:
        return self._computed[0] if self._computed else None

    def computed(self) -> Tensor:
        if not self._computed:
            recipe = self.recipe
            with internals.plain_torch(), internals.no_autocast():
                product = F.linear(recipe.hidden, recipe.weight, recipe.bias)
                self._computed.append(recipe.finish(product).view(self.shape))
        return self._computed[0]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return compiler.call_eagerly(func, args, kwargs)
        if func in _WATCHES:
            for each in internals.tree_leaves((args, kwargs)):
                if isinstance(each, LazyLogits):
                    each.recipe.watch.wanted = True
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented  # Such as a streamed weight, which must be fetched first.
        with internals.no_subclasses():
            if func in _EXPORTS:
                args = args[0].view_as(args[0]), *args[1:]
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, *rest = args
        kwargs = kwargs or {}
        if op is _aten.detach.default and first.values_ is None:  # As when tanh saves its result.
            alias = LazyLogits(first.recipe, first)
            alias._computed = first._computed
            return alias
        if op in _ELEMENTWISE and _stays_lazy(first, rest, kwargs):
            options = {k: v for k, v in kwargs.items() if k in ("dtype", "alpha")}

            def step(values: Tensor) -> Tensor:
                return op(values, *rest, **options)

            with internals.plain_torch():
                like = step(torch.empty(first.shape, dtype=first.dtype, device="meta"))
            widens = op is internals.aten_cast and like.dtype == torch.float32
            old = first.recipe
            new = replace(old, steps=(*old.steps, step), only_widened=old.only_widened and widens)
            if like.is_floating_point():
                return LazyLogits(new, like)
        real_args, real_kwargs = internals.tree_map_only(cls, cls.computed, (args, kwargs))
        result = op(*real_args, **real_kwargs)
        written = internals.written_arguments(op, args, kwargs)
        edited = {id(each.values_): each for each in written if isinstance(each, LazyLogits)}
        return edited.get(id(result), result)


def _stays_lazy(first: Any, rest: list[Any], kwargs: dict[str, Any]) -> bool:
    return (
        isinstance(first, LazyLogits)
        and first.values_ is None
        and all(isinstance(each, int | float) for each in rest)
        and kwargs.get("device") in (None, first.device)
    )


class _OutputLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, shape: Any) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        with internals.plain_torch():
            like = torch.empty(shape, dtype=hidden.dtype, device="meta")
        return LazyLogits(Recipe(hidden, weight, bias, Watch()), like)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        if grad is None:
            return None, None, None, None
        grad, needs = grad.reshape(len(hidden), -1), ctx.needs_input_grad
        return (
            grad @ weight if needs[0] else None,
            grad.T @ hidden if needs[1] else None,
            grad.sum(0) if needs[2] else None,
            None,
        )


def lazy_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
    """``F.linear``. The copies keep the result safe from a later step or edit."""
    shape = *hidden.shape[:-1], len(weight)
    rows = hidden.clone(memory_format=torch.contiguous_format).view(-1, hidden.size(-1))
    return _OutputLayer.apply(rows, weight.clone(), None if bias is None else bias.clone(), shape)
