"""Override a method on one module, and leave all that Overbrim added out of the module's copies."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from overbrim.hooks.forward_wrapper import ForwardWrapper
from overbrim.platform.ownership import internal, is_internal
from overbrim.platform.torch_private import internals, module_fields


@internal
class ModuleMethod:
    """Shadows a method of one module, without changing its class or making a cycle."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    @property
    def owner(self) -> Any:
        return self._function.__self__  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)


def override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Make ``module.name(...)`` call ``function(module, ...)``."""
    vars(module)[name] = ModuleMethod(function, module)


def make_copies_plain(module: nn.Module) -> None:
    """Let ``copy.deepcopy`` and pickling give an ordinary module, with the masters as weights."""
    if parametrize.is_parametrized(module):  # Its class copies ``__dict__``, and refuses pickling.
        override(module, "__deepcopy__", _copy_parametrized)
    else:
        override(module, "__getstate__", _plain_state)


def added_fields(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that Overbrim has put on a module so far."""
    plain = _plain(vars(module))
    return {name: value for name, value in vars(module).items() if name not in plain}


def make_plain(module: nn.Module, kept: dict[str, Any]) -> None:
    """Remove all that Overbrim added to the module itself, except the ``kept`` attributes."""
    fields, plain = vars(module), _plain(vars(module))
    for name in module_fields.HOOK_FIELDS:
        if isinstance(table := fields.get(name), dict):  # The user's handles refer to these.
            for key in table.keys() - plain[name].keys():
                del table[key]
            plain[name] = table
    fields.clear()
    fields.update(kept | plain)


def _plain_state(module: Any) -> dict[str, Any]:
    """The ``__getstate__`` of a prepared module."""
    kind: Any = type(module)
    return _plain(kind.__getstate__(module))


def _copy_parametrized(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """The ``__deepcopy__`` of a prepared module that has parametrizations."""
    replica = memo[id(module)] = object.__new__(type(module))
    vars(replica).update(copy.deepcopy(_plain(vars(module)), memo))
    return replica


def _is_ours(value: object) -> bool:
    return is_internal(internals.unwrapped_hook(value))


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    """Return a module's ``__dict__`` without the hooks, wrappers and tables that we installed."""
    plain = {}
    for name, value in state.items():
        while isinstance(value, ForwardWrapper) and value.shadowed is not None:
            value = value.shadowed
        if name == module_fields.PARAMETERS:
            plain[name] = dict(value.items())
        elif name in module_fields.HOOK_FIELDS and isinstance(value, dict):
            plain[name] = type(value)(each for each in value.items() if not _is_ours(each[1]))
        elif not (name.startswith("_overbrim_") or (callable(value) and _is_ours(value))):
            plain[name] = value
    # A later prepare may register another kind of hook under a key that is left here.
    for flags, hooks in module_fields.HOOK_FLAGS.items():
        if flags in plain:
            plain[flags] = type(plain[flags])(
                x for x in plain[flags].items() if x[0] in plain[hooks]
            )
    return plain
