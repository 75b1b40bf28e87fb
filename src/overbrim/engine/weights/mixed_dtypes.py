"""Retry an operation on cast operands if it fails on mixed floating dtypes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overbrim.platform.torch_private import internals


def map_floats(value: Any, cast: Callable[[Tensor], Tensor]) -> Any:
    """Apply ``cast`` to the floating tensors in nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return cast(value) if value.is_floating_point() else value
    if isinstance(value, list | tuple) or type(value) is dict:
        items = list(value.values() if isinstance(value, dict) else value)
        mapped = [map_floats(item, cast) for item in items]
        # Return an unchanged container itself, since the module may append to it.
        if all(new is old for new, old in zip(mapped, items, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, mapped, strict=True))
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return value


def cast_on_refusal(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype
) -> Any:
    """Call ``func``, and if it raises on mixed floating dtypes, cast the operands and retry.

    They are cast to ``dtype``, or for an in-place operation to the dtype of its target.
    """
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        leaves = internals.tree_leaves((args, kwargs))
        floats = [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]
        is_mixed = len({x.dtype for x in floats}) > 1
        if not is_mixed or "out" in kwargs or isinstance(error, torch.OutOfMemoryError):
            raise
    if not internals.is_in_place(func):
        args, kwargs = map_floats((args, kwargs), lambda x: x.to(dtype))
        return func(*args, **kwargs)
    rest, kwargs = map_floats((args[1:], kwargs), lambda x: x.to(floats[0].dtype))
    return func(args[0], *rest, **kwargs)
