"""Finds the tensors in whatever a module takes, returns or keeps."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from types import MemberDescriptorType, ModuleType

from torch import Tensor, nn

_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, nn.Module)


def tensors_in(*roots: object) -> Iterator[Tensor]:
    """Search collections and the attributes of objects, but not modules or iterators."""
    frontier = list(roots)
    seen: dict[int, object] = {}  # Holding each object keeps its id from being used again.
    while frontier:
        item = frontier.pop()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            yield item
            continue
        if isinstance(item, Mapping):
            frontier.extend(item.values())
        elif isinstance(item, list | tuple | set | frozenset | deque):
            frontier.extend(item)
        if not callable(item):
            frontier.extend(_attributes(item))


def _attributes(item: object) -> Iterator[object]:
    yield from getattr(item, "__dict__", {}).values()
    for cls in type(item).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, MemberDescriptorType):
                    yield getattr(item, name, None)
