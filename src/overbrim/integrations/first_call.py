"""Put off a decision about a model until it, or any module in it, is first called."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals, module_fields


def on_first_call(model: nn.Module, action: Callable[[nn.Module], object]) -> None:
    """Run ``action(model)`` once, before the call. It replaces any action set earlier."""
    for module in model.modules():
        vars(module)[module_fields.CALL_METHOD] = _FirstCall(model, module, action)


def cancel(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get(module_fields.CALL_METHOD), _FirstCall):
            del vars(module)[module_fields.CALL_METHOD]


@internal
class _FirstCall:
    """Not a pre-hook: torch lists a call's hooks first, and would miss those of the action."""

    def __init__(
        self, model: nn.Module, module: nn.Module, action: Callable[[nn.Module], object]
    ) -> None:
        self._model, self._module, self._action = model, module, action

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (torch.compiler.disable(self._act) if torch.compiler.is_compiling() else self._act)()
        return getattr(self._module, module_fields.CALL_METHOD)(*args, **kwargs)

    def _act(self) -> None:
        cancel(self._model)
        cancel(self._module)  # It may have been taken out of the model.
        with_grad = torch.is_grad_enabled()  # Leaving inference mode would turn it on.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(with_grad),
            internals.no_autocast(),
        ):
            self._action(self._model)

    def __deepcopy__(self, memo: dict[int, Any]) -> _FirstCall:
        module = copy.deepcopy(self._module, memo)
        return _FirstCall(memo.get(id(self._model), module), module, self._action)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the weights' values, and the ordinary call."""
        method = getattr(nn.Module, module_fields.CALL_METHOD)
        return functools.partial, (method, self._module)
