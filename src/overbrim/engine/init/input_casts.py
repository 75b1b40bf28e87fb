"""Let inputs of another dtype meet a module's weights, and round no more of them than that takes.

A stock layer needs its weights' dtype, so its inputs are cast. Other modules may be given fp32 on
purpose, such as a residual stream or timesteps. They get their inputs as they are, and only an
operation that refuses the mixture is run again on cast operands.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from overbrim.engine.params.call_stack import CallStack
from overbrim.platform.torch_private import internals

# Their models are written to run in half precision.
_LIBRARIES = ("transformers.", "diffusers.", "peft.")
_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def _direct_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return a module's own parameters, with those in holders that have no forward."""
    found = list(module.parameters(recurse=False))
    for name, child in module.named_children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict) or name == "parametrizations":
            found += child.parameters()
    return found


def _mapped(value: Any, cast: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return cast(value) if value.is_floating_point() else value
    if isinstance(value, list | tuple) or type(value) is dict:
        items = list(value.values() if isinstance(value, dict) else value)
        mapped = [_mapped(item, cast) for item in items]
        # An untouched container stays the same object: the module may append to it.
        if all(new is old for new, old in zip(mapped, items, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, mapped, strict=True))
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return value


@dataclass(frozen=True)
class CastInputs:
    """A forward pre-hook. It holds no state, so compiled code can trace it."""

    dtype: torch.dtype
    only_without_autocast: bool = False

    def __call__(self, module: nn.Module | None, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return _mapped(args, self._cast), _mapped(kwargs, self._cast)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype:
            return tensor
        may_keep = self.only_without_autocast and not tensor.is_meta  # Meta has no autocast to ask.
        if may_keep and torch.is_autocast_enabled(tensor.device.type):
            return tensor
        return tensor.to(self.dtype)


class _CastOnRefusal(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            name, leaves = getattr(func, "__name__", ""), internals.tree_leaves((args, kwargs))
            dtypes = {x.dtype for x in leaves if isinstance(x, Tensor) and x.is_floating_point()}
            if len(dtypes) < 2 or "out" in kwargs or isinstance(error, torch.OutOfMemoryError):
                raise
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        args, kwargs = CastInputs(args[0].dtype if in_place else self._dtype)(None, args, kwargs)
        return func(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class _MixedInputs:
    """The hooks of a module with code of its own."""

    call_stack: CallStack
    dtype: torch.dtype
    # The sides of the matrices that ``prepare`` rounded. Their code has only ever met one dtype.
    widths: frozenset[int]

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if torch.compiler.is_compiling():  # A graph cannot try an operation out.
            return CastInputs(self.dtype)(module, args, kwargs)
        others = []

        def cast(tensor: Tensor) -> Tensor:
            if tensor.dim() and tensor.shape[-1] in self.widths:
                return tensor.to(self.dtype)
            others.append(tensor.dtype)
            return tensor

        args, kwargs = _mapped(args, cast), _mapped(kwargs, cast)
        if any(dtype != self.dtype for dtype in others):
            opened = self.call_stack.open(module, sys._getframe(1))
            opened.thread_state.enter_context(_CastOnRefusal(self.dtype))
        return args, kwargs

    def leave(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.call_stack.close(module)


def install_input_casts(
    model: nn.Module, originals: dict[int, torch.dtype], call_stack: CallStack
) -> None:
    """The parameters have their working dtypes, and ``originals`` holds the earlier ones by id."""
    any_half = any(param.dtype.itemsize == 2 for param in model.parameters())
    for module in model.modules():
        params = [p for p in _direct_parameters(module) if p.is_floating_point()]
        if not params or isinstance(module, internals.RunningNorm):
            continue
        changed = [p for p in params if p.dtype != originals[id(p)] or p.dtype.itemsize == 2]
        dtype, home = (changed or params)[0].dtype, type(module).forward.__module__ or ""
        stock = home.startswith("torch.nn.") or type(module).__name__ == "Conv1D"
        # An fp32 norm may take a half-precision input, and then gives one back.
        wide_norm = any_half and dtype == torch.float32 and isinstance(module, _NORMS)
        if (stock and not wide_norm) or (isinstance(module, _PRODUCTS) and dtype.itemsize == 2):
            internals.add_shared_pre_hook(module, CastInputs(dtype, not changed))
        elif stock or (changed and not home.startswith(_LIBRARIES)):
            matrices = (p for p in params if p.dim() > 1 and p.dtype != originals[id(p)])
            hooks = _MixedInputs(call_stack, dtype, frozenset(n for p in matrices for n in p.shape))
            internals.add_shared_pre_hook(module, hooks.enter)
            internals.add_shared_last_hook(module, hooks.leave)
