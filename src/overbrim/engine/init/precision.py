"""Which dtype each parameter works in, and the casts of what enters its module."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.errors import Unsupported
from overbrim.platform.torch_private import internals

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def choose_precision(name: str, where: torch.device) -> torch.dtype:
    has_bf16 = where.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bf16" and where.type == "cuda" and not has_bf16:
        raise Unsupported("This GPU has no bf16. Choose precision='fp16' or 'fp32'.")
    return _PRECISIONS.get(name, torch.bfloat16 if has_bf16 else torch.float32)


def working_dtypes(model: nn.Module, precision: torch.dtype) -> dict[int, torch.dtype]:
    """Return a dtype for the id of each parameter."""
    dtypes = {
        id(param): precision if param.dtype in _PRECISIONS.values() else param.dtype
        for param in model.parameters()
    }
    for module in model.modules():
        # These kernels take half-precision inputs, but need weights like their statistics.
        if isinstance(module, internals.RunningNorm):
            dtypes |= {id(param): param.dtype for param in module.parameters()}
    return dtypes


def direct_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return a module's own parameters, with those in holders that have no forward."""
    found = list(module.parameters(recurse=False))
    for name, child in module.named_children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict) or name == "parametrizations":
            found += child.parameters()
    return found


@dataclass(frozen=True)
class CastInputs:
    """A forward pre-hook. It holds no state, so compiled code can trace it."""

    dtype: torch.dtype
    only_without_autocast: bool

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return self._cast(args), self._cast(kwargs)

    def _cast(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype == self.dtype or not value.is_floating_point():
                return value
            if self.only_without_autocast and torch.is_autocast_enabled(value.device.type):
                return value
            return value.to(self.dtype)
        if isinstance(value, list | tuple) or type(value) is dict:
            items = list(value.values() if isinstance(value, dict) else value)
            cast = [self._cast(item) for item in items]
            # An untouched container stays the same object: the module may append to it.
            if all(new is old for new, old in zip(cast, items, strict=True)):
                return value
            if isinstance(value, dict):
                return dict(zip(value, cast, strict=True))
            return type(value)(*cast) if hasattr(value, "_fields") else type(value)(cast)
        return value


def input_cast(module: nn.Module, originals: dict[int, torch.dtype]) -> CastInputs | None:
    """Return the hook for a module whose parameters already have their working dtypes."""
    params = [p for p in direct_parameters(module) if p.is_floating_point()]
    if isinstance(module, internals.RunningNorm):
        return None
    if changed := [p for p in params if p.dtype != originals[id(p)] or p.dtype.itemsize == 2]:
        return CastInputs(changed[0].dtype, only_without_autocast=False)
    # Elsewhere the module's own code may mix dtypes on purpose, and works as it did before.
    if params and type(module).__module__.startswith("torch.nn."):
        return CastInputs(params[0].dtype, only_without_autocast=True)
    return None
