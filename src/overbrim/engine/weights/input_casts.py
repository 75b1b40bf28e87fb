"""Let inputs of another dtype meet a module's weights, and round no more of them than that takes.

A stock layer needs its weights' dtype, so its inputs are cast. Other modules may be given fp32 on
purpose, such as a residual stream or timesteps. They get their inputs as they are, and only an
operation that refuses the mixture is run again on cast operands.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.engine.preparation.inspection import ParamInfo
from overbrim.engine.preparation.precision import (
    LIBRARIES,
    STOCK,
    direct_parameters,
    home_of,
    is_matmul_layer,
)
from overbrim.engine.weights.call_guard import guard_calls
from overbrim.engine.weights.call_stack import CallStack
from overbrim.engine.weights.mixed_dtypes import cast_on_refusal, map_floats
from overbrim.platform import signals
from overbrim.platform.ownership import CastingHook, CastingMode, internal
from overbrim.platform.torch_private import compiler, internals

_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class CastInputs(CastingHook):
    """A forward pre-hook. It holds no state, so compiled code can trace it."""

    dtype: torch.dtype
    only_without_autocast: bool = False

    def __call__(self, module: nn.Module | None, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return map_floats(args, self._cast), map_floats(kwargs, self._cast)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype:
            return tensor
        may_keep = self.only_without_autocast and not tensor.is_meta  # Meta has no autocast to ask.
        if may_keep and torch.is_autocast_enabled(tensor.device.type):
            return tensor
        return tensor.to(self.dtype)


@internal
@dataclass(frozen=True)
class _CastEmbeddings:
    """Casts ``inputs_embeds``, which may be fp32: Transformers' models compute in its dtype."""

    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        given = {key: x for key, x in kwargs.items() if key.endswith("inputs_embeds")}
        return args, kwargs | map_floats(given, lambda tensor: tensor.to(self.dtype))


class _CastOnRefusal(CastingMode):
    """Runs an operator again on cast operands if it refuses their mixed dtypes."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return cast_on_refusal(func, args, kwargs or {}, self._dtype)


@internal
@dataclass(frozen=True, eq=False)
class _MixedInputs:
    """The hooks of a module with code of its own, which may be given several dtypes."""

    call_stack: CallStack
    dtype: torch.dtype
    # The dimensions of the matrices that ``prepare`` rounded. An input of such a width is cast.
    widths: frozenset[int] = frozenset()
    # Some weights in or below it stay in fp32, so any of its operations may meet both dtypes.
    has_wide_weights: bool = False
    autocast_on: str | None = None  # the kind of device, to run under autocast too
    has_own_weights: bool = True

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Cast the inputs that feed a rounded matrix. Enter autocast or ``_CastOnRefusal``."""
        if torch.compiler.is_compiling():  # A graph cannot try an operation out.
            return CastInputs(self.dtype)(module, args, kwargs) if self.has_own_weights else None
        others = []

        def cast(tensor: Tensor) -> Tensor:
            if tensor.dim() and tensor.shape[-1] in self.widths:
                return tensor.to(self.dtype)
            others.append(tensor.dtype)
            return tensor

        args, kwargs = map_floats(args, cast), map_floats(kwargs, cast)
        mixes = self.has_own_weights and any(dtype != self.dtype for dtype in others)
        states: list[Any] = []
        if self.autocast_on is not None and not torch.is_autocast_enabled(self.autocast_on):
            states.append(torch.autocast(self.autocast_on, self.dtype))
        if mixes or (self.has_wide_weights and not compiler.engine_modes()):
            states.append(_CastOnRefusal(self.dtype))
        if states:
            with signals.deferred:
                held = self.call_stack.open(module).held
                for state in states:
                    held.enter_context(state)
        return args, kwargs

    def leave(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.call_stack.close(module)


def install_input_casts(
    model: nn.Module,
    infos: Mapping[int, ParamInfo],
    precision: torch.dtype,
    call_stack: CallStack,
    device_type: str | None,
) -> None:
    """Hook every module that needs casts. ``infos`` is by id; ``device_type`` is None on meta."""
    any_half = any(info.dtype.itemsize == 2 for info in infos.values())
    is_rounded = any(info.dtype != info.given_dtype for info in infos.values())
    for module in model.modules():
        if isinstance(module, internals.RunningNorm):
            continue
        own = [infos[id(p)] for p in direct_parameters(module) if p.is_floating_point()]
        wide = any_half and any(infos[id(p)].stays_wide for p in module.parameters())
        hooks = _hooks_for(module, own, any_half, call_stack) if own else None
        if wide and _is_written_for_autocast(module):
            hooks = _MixedInputs(
                call_stack,
                precision,
                has_own_weights=False,
                has_wide_weights=True,
                autocast_on=device_type,
            )
        elif wide and not isinstance(hooks, CastInputs):
            hooks = hooks or _MixedInputs(call_stack, precision, has_own_weights=False)
            hooks = replace(hooks, has_wide_weights=True)
        if hooks is None and is_rounded and hasattr(module, "get_input_embeddings"):
            internals.add_shared_pre_hook(module, _CastEmbeddings(precision))
        elif isinstance(hooks, CastInputs):
            internals.add_shared_pre_hook(module, hooks)
        elif hooks is not None:
            internals.add_shared_pre_hook(module, hooks.enter)
            internals.add_shared_last_hook(module, hooks.leave)
            guard_calls(module, call_stack)


def _is_written_for_autocast(module: nn.Module) -> bool:
    """Is this a library's model or a stock matmul? Autocast would round the program's own."""
    if home_of(module).startswith(LIBRARIES):
        return hasattr(module, "save_pretrained")  # A whole model, and not one of its parts.
    return home_of(module).startswith(STOCK) and is_matmul_layer(module)


def _hooks_for(
    module: nn.Module, own: list[ParamInfo], any_half: bool, call_stack: CallStack
) -> CastInputs | _MixedInputs | None:
    """Return the input casts for a module whose direct parameters are ``own``, or None."""
    rounded = [info for info in own if info.dtype != info.given_dtype]
    changed = [info for info in own if info in rounded or info.dtype.itemsize == 2]
    dtype, home = (changed or own)[0].dtype, home_of(module)
    stock = home.startswith(STOCK) or type(module).__name__ == "Conv1D"
    # An fp32 norm may take a half-precision input, and then gives one back.
    wide_norm = any_half and dtype == torch.float32 and isinstance(module, _NORMS)
    uniform = all(info.dtype == dtype or not info.stays_wide for info in own)
    if uniform and (
        (stock and not wide_norm) or (isinstance(module, _MATMULS) and dtype.itemsize == 2)
    ):
        return CastInputs(dtype, not changed)
    if stock or (changed and not home.startswith(LIBRARIES)):
        shapes = (info.param.shape for info in rounded if info.param.dim() > 1)
        return _MixedInputs(call_stack, dtype, frozenset(n for shape in shapes for n in shape))
    return None
