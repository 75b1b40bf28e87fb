"""Tensors whose values are elsewhere, and which tell us when C++ code is about to use them.

``torch.tensor(x)``, ``t.data = x`` and TorchScript call no ``__torch_function__``. So a placeholder
carries a dispatch key that torch leaves unused. ``x.data = placeholder`` copies the key to ``x``,
and every operator on ``x`` then reaches ``_fall_back`` first.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from overbrim.errors import Unsupported

_C: Any = torch._C


def key_set(names: str) -> Any:
    """Return the set of these space-separated dispatch keys."""
    keys = (_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in names.split())
    return functools.reduce(operator.or_, keys)


# Both keys rank above autograd.
ABSENT_KEY, _SHELL_KEY = "DeferredInit", "TESTING_ONLY_GenericWrapper"
_ABSENT, _SHELL = key_set(ABSENT_KEY), key_set(_SHELL_KEY)
# What ``t.data = x`` asks before it takes the memory of ``x``.
MAY_SHARE_MEMORY = torch.ops.aten._has_compatible_shallow_copy_type.default


def ignored() -> AbstractContextManager[None]:
    """Inside, operators treat a placeholder as the one NaN that it is."""
    return _C._ExcludeDispatchKeyGuard(_ABSENT)


def noticed() -> AbstractContextManager[None]:
    """Undo an enclosing ``ignored``."""
    return _C._SetExcludeDispatchKeyGuard(_C._parse_dispatch_key(ABSENT_KEY), False)


def _has_key(tensor: Tensor, keys: Any) -> bool:
    return bool((_C._dispatch_keys(tensor) & keys).raw_repr())


def is_absent(tensor: Tensor) -> bool:
    return _has_key(tensor, _ABSENT)


def set_data(tensor: Tensor, data: Tensor) -> None:
    """``tensor.data = data``, whatever their classes, and also if one of them is absent."""
    with _C.DisableTorchFunction(), ignored():
        _C.TensorBase.data.__set__(tensor, data)


class Shell(Tensor):
    """The base of the classes that ``shell`` makes."""

    # These two read the device from the dispatch keys, where ours would come first.
    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return torch.empty(0, dtype=self.dtype, device=self.device).new_tensor(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return NotImplemented


_scalars = weakref.WeakValueDictionary[tuple[torch.dtype, torch.device], Tensor]()


def placeholder(shape: Sequence[int], dtype: torch.dtype, where: torch.device) -> Tensor:
    """Return an absent tensor. Taking its address raises, and a stray read gives no crash."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._InferenceMode(False), ignored():
        if (scalar := _scalars.get((dtype, where))) is None:
            fill = float("nan") if dtype.is_floating_point or dtype.is_complex else 0
            scalar = torch.full((), fill, dtype=dtype, device=where)
            keyed = Tensor._make_wrapper_subclass(
                Shell, (), dtype=dtype, device=where, _extra_dispatch_keys=_ABSENT
            )
            torch._functionalize_unsafe_set(keyed, scalar)
            set_data(scalar, keyed)
            _C._set_throw_on_mutable_data_ptr(scalar)
            _scalars[dtype, where] = scalar
        return scalar.expand(shape)


def shell(cls: Any, like: Tensor, where: torch.device, alias_of: Tensor | None = None) -> Any:
    """Make a ``cls`` with the geometry of ``like`` and no memory, for ``__torch_dispatch__``."""
    tensor = Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=like.dtype,
        device=where,
        _extra_dispatch_keys=_SHELL,
    )
    if alias_of is None:
        _C._set_throw_on_mutable_data_ptr(tensor)
    else:
        torch._functionalize_unsafe_set(tensor, alias_of)
    return tensor


def _fall_back(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Let the class of an absent operand make it present, and run the operator again."""
    absent = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and is_absent(x))
    if (run := getattr(type(next(absent)), "run_with_values", None)) is None:
        raise Unsupported(
            f"{op} got a tensor whose values are in a prepared model's shards, by a way that "
            "cannot fetch them. Pass a clone of it."
        )
    return run(op, args, kwargs)


def usual_may_share(target: Tensor, source: Tensor) -> bool:
    """Return torch's own answer, for a caller that will see to ``target.data = source`` itself."""
    return MAY_SHARE_MEMORY._op_dk(_C.DispatchKey.CompositeImplicitAutograd, target, source)


def _may_share(target: Tensor, source: Tensor) -> bool:
    """Without this, ``tensor.data = shell`` would copy a null pointer, and a read would crash."""
    compatible = usual_may_share(target, source)
    if compatible and not _has_key(target, _SHELL):
        raise Unsupported(
            f"A {type(source).__name__} has no memory for `tensor.data = ...` to share. Use "
            "`tensor.data.copy_(...)`, or assign a lazy tensor inside lazy_init()."
        )
    return compatible


_fallbacks, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallbacks.fallback(_fall_back, ABSENT_KEY)
_fallbacks.fallback(torch.library.fallthrough_kernel, _SHELL_KEY)
_kernels.impl(MAY_SHARE_MEMORY, _may_share, _SHELL_KEY)
