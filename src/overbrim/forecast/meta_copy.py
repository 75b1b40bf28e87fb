"""Copies of a model and its optimizers that hold other tensors, so the originals stay as they are.

``copy.deepcopy`` would fail on a lock or a file, and duplicate whatever else the model can reach.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.platform.torch_private import meta_ops


class MetaCopy:
    """Copies modules, optimizers and containers, converts tensors, and shares all else."""

    def __init__(self, convert: Callable[[Tensor], Tensor], *, uncompile: bool = False) -> None:
        self._convert, self._uncompile = convert, uncompile
        # With the original, so that its id stays taken.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._copy(value)
        return self._seen[id(value)][1]

    def _copy(self, value: Any) -> Any:
        copied: Any
        if isinstance(value, Tensor):
            return self._convert(value)
        if isinstance(value, nn.Module | Optimizer):
            return self._copy_object(value)
        if isinstance(value, dict | list | set):
            copied = copy.copy(value)
            self._seen[id(value)] = value, copied
            if not isinstance(value, set):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    copied[key] = self(item)
            return copied
        if type(value) is tuple:
            return tuple(map(self, value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self(value.__self__))
        if type(value) is functools.partial:
            return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        return value

    def _copy_object(self, value: nn.Module | Optimizer) -> Any:
        uncompile = self._uncompile and isinstance(value, nn.Module)
        if uncompile and isinstance(value, nn.Module) and meta_ops.uncompiled(value) is not value:
            return self(meta_ops.uncompiled(value))
        copied: Any = object.__new__(type(value))
        self._seen[id(value)] = value, copied
        vars(copied).update({name: self(item) for name, item in vars(value).items()})
        if uncompile:
            meta_ops.drop_compiled_call(copied)
        return copied
