"""A snapshot of a call's arguments, from which they are rebuilt for the second pass.

The second pass gets copies of containers and plain objects, so it finds a key-value cache as the
first did, and what it appends is discarded. Holding the originals would also make a reference cycle
through the autograd graph, which the garbage collector cannot see.
"""

from __future__ import annotations

import copy
import enum
import functools
import random
import sys
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator


@functools.lru_cache(maxsize=1024)
def is_plain_object(kind: type) -> bool:
    """Is all the state of such an object in its attributes, and is it the program's own?"""
    if kind is SimpleNamespace:
        return True
    package = (kind.__module__ or "").partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "numpy", "overbrim"):
        return False
    if issubclass(kind, enum.Enum | nn.Module) or hasattr(kind, "__del__"):
        return False
    try:
        object.__new__(kind)
    except TypeError:  # Part of it is written in C.
        return False
    return True


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> list[str]:
    fields = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [k for each in fields for k, v in each.items() if isinstance(v, MemberDescriptorType)]


def attributes(item: Any) -> dict[str, Any]:
    """Return an object's attributes, those in slots included."""
    kind: type = type(item)
    slots = {name: getattr(item, name) for name in slots_of(kind) if hasattr(item, name)}
    return getattr(item, "__dict__", {}) | slots


@dataclass(eq=False)
class _TensorIndex:
    index: int  # in the list of tensors


@dataclass(eq=False)
class _ObjectTemplate:
    original_id: int
    kind: Any
    blank: Any  # an empty one, for containers that have settings of their own
    items: Any
    attributes: dict[str, Any]


class CallArguments:
    """Splits arguments into a flat list of tensors and a template of all the rest."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []  # each once; the owner takes them away
        self.direct: set[int] = set()  # those that are not inside an object, such as a cache
        self.stateful: list[Any] = []  # modules, generators and arrays, which are not copied
        seen: dict[int, Any] = {}
        self._templates = [self._describe(each, seen, direct=True) for each in (args, kwargs)]

    def _describe(self, item: Any, seen: dict[int, Any], *, direct: bool) -> Any:
        """Return the template of ``item``, and collect its tensors and stateful objects."""
        kind: type = type(item)
        if kind in ATOMS:
            return item
        if isinstance(item, Tensor):
            if id(item) not in seen:
                seen[id(item)] = _TensorIndex(len(self.tensors))
                self.tensors.append(item)
            if direct:
                self.direct.add(seen[id(item)].index)
        if id(item) in seen:
            return seen[id(item)]
        if isinstance(item, (nn.Module, np.ndarray, *GENERATORS)):
            self.stateful.append(item)
            return item
        is_container = isinstance(item, tuple | list | dict | deque)
        fields = attributes(item) if is_container or is_plain_object(kind) else {}
        if not (is_container or fields):
            return item
        seen[id(item)] = template = _ObjectTemplate(id(item), kind, _blank(item), (), {})
        if isinstance(item, dict):
            template.items = [(k, self._describe(v, seen, direct=direct)) for k, v in item.items()]
        elif is_container:
            template.items = [self._describe(each, seen, direct=direct) for each in item]
        # A dataclass is a way to pass tensors; any other object keeps them for its own ends.
        direct = direct and hasattr(kind, "__dataclass_fields__")
        template.attributes = {k: self._describe(v, seen, direct=direct) for k, v in fields.items()}
        return template

    def owned_indices(self) -> list[int]:
        """Return the indices of tensors that likely only this call holds, unlike masks."""
        return [i for i in sorted(self.direct) if i == 0 or self.tensors[i].requires_grad]

    def build(self, tensors: list[Tensor], kept: Mapping[int, Any]) -> tuple[Any, dict[str, Any]]:
        """Return new ``args`` and ``kwargs``, with ``tensors`` in place of the first ones.

        An object whose id is in ``kept`` is not copied: the module can reach it in another way.
        """
        built = dict(kept)
        args, kwargs = (_build(template, tensors, built) for template in self._templates)
        return args, kwargs


def _blank(item: Any) -> Any:
    """Return an empty copy of a container with settings, such as a deque's ``maxlen``."""
    if isinstance(item, deque | defaultdict):
        blank = copy.copy(item)
        blank.clear()
        return blank
    return None


def _build(template: Any, tensors: list[Tensor], built: dict[int, Any]) -> Any:
    """Make an argument from its template. ``built`` keeps shared objects shared."""
    if type(template) is _TensorIndex:
        return tensors[template.index]
    if type(template) is not _ObjectTemplate:
        return template
    kind, key = template.kind, template.original_id
    if key in built:
        return built[key]
    if issubclass(kind, tuple):
        items = [_build(each, tensors, built) for each in template.items]
        item = built[key] = kind(*items) if hasattr(kind, "_fields") else kind(items)
    elif template.blank is not None:
        item = built[key] = copy.copy(template.blank)
    else:
        maker: Any = kind if issubclass(kind, dict | list | SimpleNamespace) else object
        item = built[key] = maker.__new__(kind)
    for name, value in template.attributes.items():
        object.__setattr__(item, name, _build(value, tensors, built))
    if isinstance(item, dict):
        for key, value in template.items:
            item[key] = _build(value, tensors, built)
    elif isinstance(item, list | deque):
        item.extend(_build(each, tensors, built) for each in template.items)
    return item
