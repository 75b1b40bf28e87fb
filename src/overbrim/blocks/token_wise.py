"""Show that a module treats each token alone, from the operators that it runs on fake tensors.

A comparison of values could miss what happens only at some lengths or for some inputs. Here every
tensor that depends on the input must have one row for each token, and every operator on it must be
one that is known to keep rows apart.
"""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from overbrim.blocks.recompute.first_pass import checkpoint_probe
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import autograd, internals, meta_ops

_RESHAPES = {"view", "_unsafe_view", "detach", "alias", "unsqueeze", "squeeze"}
_ELEMENTWISE = {"_to_copy", "clone", "gelu", "silu", "mish", "softplus", "leaky_relu", "elu"}
_OVER_THE_LAST = {"native_layer_norm", "_fused_rms_norm"}
# The position of the argument that names the dimension.
_ALONG = dict.fromkeys(("mean", "sum", "amax", "var", "slice", "cat", "glu", "_softmax"), 1)
_ALONG |= dict.fromkeys(("split", "split_with_sizes", "linalg_vector_norm"), 2)
_ROWS_AT = {"mm": 0, "addmm": 1}


class _MayMixTokens(Exception):
    pass


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in meta_ops.tree_leaves(tree) if isinstance(each, Tensor)]


def _is_borrowed(x: Tensor) -> bool:
    """Is this a weight from outside the part? Tiles would miss its gradient, and edits of it."""
    return (x.requires_grad or isinstance(x, nn.Parameter)) and not meta_ops.is_fake(x)


@internal
class _NoHiddenEffects(TorchFunctionMode):
    """Refuses tensor hooks and assignments to ``.data``, which run no operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.register_hook, Tensor.retain_grad, internals.SET_DATA):
            raise _MayMixTokens
        return func(*args, **(kwargs or {}))


class _RowChecker(meta_ops.TorchDispatchMode):
    """Raises at an operator that may mix tokens. ``operators`` must be equal for every length."""

    def __init__(
        self, hidden: Tensor, weights: Sequence[Tensor], is_in_checkpoint: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._is_in_checkpoint, self.saw_checkpoint = is_in_checkpoint, False
        self._rows = math.prod(hidden.shape[:-1])
        self.by_token = {id(hidden): hidden}
        self.operators: list[Any] = []
        self._made = {id(x): ((0, at), x) for at, x in enumerate((hidden, *weights))}

    def name(self, x: Tensor) -> Any:
        """Return what stands for a tensor at every length: its place in the trace, or its id."""
        return self._made.get(id(x), (id(x),))[0], x.dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, meta_ops.traits(op)
        # Note a checkpoint and go on: an exception in its code that saves inputs aborts Python.
        self.saw_checkpoint |= self._is_in_checkpoint()
        if op.namespace == "prim" or self.saw_checkpoint:
            return op(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        rows = [x for x in inputs if id(x) in self.by_token]
        shared = [x for x in inputs if id(x) not in self.by_token]
        if (
            torch.Tag.nondeterministic_seeded in op.tags
            or traits.name == "lift_fresh"  # A constant from Python, which may be the length.
            or any(map(_is_borrowed, shared))
            or (traits.writes and (id(args[0]) not in self.by_token or "out" in kwargs))
            or (rows and not self._keeps_rows_apart(op, traits.name, args, shared))
        ):
            raise _MayMixTokens
        result = op(*args, **kwargs)
        outputs = _tensors(result)
        if rows and not all(x.dim() > 1 and math.prod(x.shape[:-1]) == self._rows for x in outputs):
            raise _MayMixTokens
        self.by_token |= {id(x): x for x in outputs if rows}
        operands = args[0] if rows and traits.name in _RESHAPES else (args, kwargs)
        shapes = [x.shape[-1:] if rows else x.shape for x in outputs]
        self.operators.append((op, shapes, meta_ops.tree_map_only(Tensor, self.name, operands)))
        self._made |= {id(x): ((len(self.operators), at), x) for at, x in enumerate(outputs)}
        return result

    def _keeps_rows_apart(self, op: Any, name: str, args: Any, shared: list[Tensor]) -> bool:
        """Does each output row of this operator depend on the same input row alone?"""
        if name in _ROWS_AT:
            others = [x for at, x in enumerate(args) if at != _ROWS_AT[name]]
            return len(shared) == len(others) and (name == "mm" or args[0].dim() == 1)
        if not all(math.prod(x.shape[:-1]) == 1 for x in shared):
            return False
        if name in _OVER_THE_LAST:
            return len(args[1]) == 1
        if name in _ALONG:
            dims = args[_ALONG[name]] if len(args) > _ALONG[name] else None
            last = -1, _tensors(args)[0].dim() - 1
            return (dims[0] if isinstance(dims, list) and len(dims) == 1 else dims) in last
        return torch.Tag.pointwise in op.tags or name in _RESHAPES or name in _ELEMENTWISE


def _has_custom_backward(output: Tensor) -> bool:
    """Is a custom autograd function in the graph? Its backward could mix tokens unseen."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += autograd.successors(node)
    return any(map(autograd.is_custom_function, seen))


def is_token_wise(
    function: Callable[[Tensor, Sequence[Tensor]], Any],
    hidden: Tensor,
    weights: Sequence[Tensor],
    shapes: Iterable[Sequence[int]],
    for_input: bool,
) -> bool:
    """Does ``function(hidden, weights)`` do the same to each row, at each of these shapes?

    With ``for_input`` its input is a leaf that needs a gradient, so an edit in place raises.
    """

    def blank(like: Tensor, shape: Sequence[int]) -> Tensor:
        options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        return torch.empty(shape, **options, requires_grad=like.requires_grad)

    def trace(shape: Sequence[int]) -> tuple[list[Any], list[weakref.ref[Tensor]]]:
        fake = blank(hidden, shape).requires_grad_(for_input)
        stand_ins = [blank(weight, weight.shape) for weight in weights]
        with _RowChecker(fake, stand_ins, checkpoint_probe()) as checker, _NoHiddenEffects():
            output = function(fake, stand_ins)
        if id(output) not in checker.by_token or output.shape[:-1] != fake.shape[:-1]:
            raise _MayMixTokens
        if checker.saw_checkpoint or _has_custom_backward(output):
            raise _MayMixTokens
        made = list(map(weakref.ref, checker.by_token.values()))
        return [*checker.operators, checker.name(output)], made

    def operators(shape: Sequence[int]) -> list[Any]:
        found, made = trace(shape)
        if any(ref() is not None for ref in made):
            gc.collect()
        # A tensor that outlives the call is a side output, which would cover one tile only.
        if any(ref() is not None for ref in made):
            raise _MayMixTokens
        return found

    try:
        with meta_ops.fake_tensors():
            first, *others = map(operators, shapes)
    except Exception:  # Code that needs values, or real memory, may raise anything.
        return False
    return all(each == first for each in others)
