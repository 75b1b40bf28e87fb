"""End a module's call when an exception leaves it. torch runs no forward hook after Ctrl-C."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from overbrim.engine.weights.call_stack import CallStack
from overbrim.engine.weights.module_methods import override
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals, module_fields


@internal
class CallGuard:
    """Stands where ``module.compile()`` puts its result, which is outside the module's hooks.

    ``compiled`` is that result, if there is one. Otherwise the guard is falsy, as is the None that
    it replaces, so code that asks whether the module is compiled gets the right answer.
    """

    def __init__(
        self, module: nn.Module, call_stack: CallStack, compiled: Callable[..., Any] | None
    ) -> None:
        self._module, self._call_stack, self.compiled = weakref.ref(module), call_stack, compiled

    def __bool__(self) -> bool:
        return self.compiled is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        depth = len(self._call_stack)
        try:
            return self._run(args, kwargs)
        except BaseException:
            if len(self._call_stack) > depth:  # The caller may be compiled, and would trace this.
                torch.compiler.disable(self._call_stack.unwind)(depth)
            raise

    def _run(self, args: Any, kwargs: Any) -> Any:
        if self.compiled is not None:
            return self.compiled(*args, **kwargs)
        return getattr(self._module(), module_fields.CALL_METHOD)(*args, **kwargs)


def guard_calls(module: nn.Module, call_stack: CallStack) -> None:
    """Guard a module whose hooks open calls, also once ``module.compile()`` has replaced that."""

    def compile_and_guard(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        nn.Module.compile(module, *args, **kwargs)
        guard_calls(module, call_stack)

    if not isinstance(compiled := internals.compiled_call(module), CallGuard):
        internals.set_compiled_call(module, CallGuard(module, call_stack, compiled))
    if getattr(module.compile, "__func__", None) is nn.Module.compile:
        override(module, "compile", compile_and_guard)
