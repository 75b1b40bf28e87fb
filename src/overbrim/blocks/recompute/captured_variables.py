"""The variables outside a module that its code names, such as a global list of losses."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from overbrim.blocks.recompute.call_arguments import ATOMS, GENERATORS, is_plain_object

# These keep no such state, and have registries that are slow to go through.
_LIBRARIES = {"torch", "transformers", "peft", "numpy", "triton", "overbrim"}
_LIBRARIES |= sys.stdlib_module_names
_FUNCTIONS = FunctionType | staticmethod | classmethod
_CALL_DEPTH = 3
_UNSET = object()


@dataclass(eq=False)
class Variable:
    owner: Any  # a dict of globals, a class, a closure's cell, or an object with slots
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, _UNSET)
        try:
            return getattr(self.owner, self.name, _UNSET)
        except ValueError:  # A cell with no value yet.
            return _UNSET

    def set(self, value: Any) -> None:
        if value is self.get() or value is _UNSET:
            return
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)

    def holds_data(self) -> bool:
        kind: Any = type(self.get())
        if kind in ATOMS or kind in (Tensor, np.ndarray, ContextVar):
            return True
        if issubclass(kind, (threading.local, *GENERATORS)):
            return True
        if issubclass(kind, list | dict | set | deque | tuple):
            return kind.__module__ in ("builtins", "collections") or not _is_library(kind)
        return kind is SimpleNamespace or (is_plain_object(kind) and not _is_library(kind))


def _is_library(item: Any) -> bool:
    name = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return (name or "").partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named_in(function: Any, depth: int) -> Iterator[Variable]:
    """Yield the variables that a function names, following its calls ``depth`` deep."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or _is_library(function) or depth == 0:
        return
    yield from (Variable(cell, "cell_contents") for cell in function.__closure__ or ())
    names = {name for name in _names(function.__code__) if not name.startswith("__")}
    owners: list[Any] = [function.__globals__]
    for value in map(function.__globals__.get, names):
        if isinstance(value, ModuleType | type) and not _is_library(value):
            owners.append(value if isinstance(value, type) else vars(value))
    for owner in owners:
        space = owner if isinstance(owner, dict) else vars(owner)
        for name in names & space.keys():
            if isinstance(space[name], _FUNCTIONS):
                yield from _named_in(space[name], depth - 1)
            else:
                yield Variable(owner, name)


@functools.lru_cache(maxsize=256)
def _named_by(kind: type) -> list[Variable]:
    """Return the class attributes of a module's class, and the variables that its methods name."""
    found: list[Variable] = []
    for base in (base for base in kind.__mro__ if not _is_library(base)):
        for name, member in vars(base).items():
            if isinstance(member, _FUNCTIONS) and name != "__init__":
                found += _named_in(member, _CALL_DEPTH)
            elif not name.startswith("__"):
                found.append(Variable(base, name))
    return list({(id(variable.owner), variable.name): variable for variable in found}.values())


def variables_of(modules: list[nn.Module]) -> Iterator[Variable]:
    """Yield the outside variables that these modules' code could change."""
    kinds: set[type] = {type(module) for module in modules}
    for kind in kinds:
        yield from filter(Variable.holds_data, _named_by(kind))
