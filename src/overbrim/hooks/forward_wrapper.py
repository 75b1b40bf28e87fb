"""Intercept a module's calls, without changing its class or its parameters' names."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import nn

from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals, recomputation

Handler = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def outermost_attribute(module: nn.Module) -> str:
    """Return the attribute at which a wrapper is outside compiled code, and breaks no graph."""
    if internals.compiled_call(module) is not None:
        return recomputation.COMPILED_CALL
    return recomputation.CALL if internals.has_compiled_forward(module) else "forward"


def has_own_forward(module: nn.Module) -> bool:
    """Does a call reach the class's ``forward`` through nothing but our wrappers?"""
    forward = vars(module).get("forward")
    while isinstance(forward, ForwardWrapper):
        forward = forward.shadowed
    # A copy of a wrapped module holds the original method.
    return forward is None or forward == _original(module, "forward", None)


def has_method(module: nn.Module, name: str) -> bool:
    """Does the module's class have an ordinary method of this name, which a wrapper can shadow?"""
    return inspect.isfunction(inspect.getattr_static(type(module), name, None))


def _original(module: nn.Module, attribute: str, shadowed: Any) -> Callable[..., Any]:
    return MethodType(getattr(type(module), attribute), module) if shadowed is None else shadowed


def shadowing(module: nn.Module, attribute: str, value: Any, until: ExitStack) -> None:
    """Set an attribute past ``Module.__setattr__``, and restore it when ``until`` closes.

    If the program sets it meanwhile, that value stays.
    """
    fields, absent = vars(module), attribute not in vars(module)
    before, fields[attribute] = fields.get(attribute), value

    def restore() -> None:
        if fields.get(attribute) is value:
            fields[attribute] = before
            if absent:
                del fields[attribute]

    until.callback(restore)


@internal
class ForwardWrapper:
    """Shadows a method of one module, and hands each call to ``handler``.

    It is an attribute of the module and refers back weakly, so it makes no reference cycle. Code
    that the user compiles bypasses the handler, unless ``breaks_graph`` makes the call eager.
    """

    def __init__(
        self, module: nn.Module, attribute: str, handler: Handler, *, breaks_graph: bool = False
    ) -> None:
        self.module, self.attribute = weakref.ref(module), attribute
        self._handler: Handler | None = handler
        self._breaks_graph = breaks_graph
        self.shadowed = vars(module).get(attribute)
        vars(module)[attribute] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if torch.compiler.is_compiling():
            if self._breaks_graph:
                return torch.compiler.disable(self.__call__)(*args, **kwargs)
            if self.shadowed is None:
                return getattr(type(module), self.attribute)(module, *args, **kwargs)
            return self.shadowed(*args, **kwargs)
        function = _original(module, self.attribute, self.shadowed)
        if self._handler is None:
            return function(*args, **kwargs)
        return self._handler(module, function, args, kwargs)

    def close(self) -> None:
        """Stop calling the handler, but stay installed: another wrapper may hold this one."""
        self._handler, self._breaks_graph = None, False

    def remove(self) -> None:
        self.close()
        module = self.module()
        if module is not None and vars(module).get(self.attribute) is self:
            if self.shadowed is None:
                del vars(module)[self.attribute]
            else:
                vars(module)[self.attribute] = self.shadowed

    @property
    def __signature__(self) -> inspect.Signature:
        module: Any = self.module()
        return inspect.signature(_original(module, self.attribute, self.shadowed))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets the original method."""
        return _original, (self.module(), self.attribute, self.shadowed)
