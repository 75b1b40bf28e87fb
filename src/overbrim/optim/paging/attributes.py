"""All that an optimizer keeps, in ``state`` or elsewhere, as a tree of plain values.

A node is a list that starts with its kind. Parameters appear by name and pages by number, so a
checkpoint can hold the tree without pickling anything.
"""

from __future__ import annotations

import enum
import functools
import inspect
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.optim.paging import random_state
from overbrim.optim.paging.page import Page
from overbrim.optim.paging.pager import PageRef
from overbrim.optim.paging.tensor import PagedTensor, on_page
from overbrim.platform.torch_private import internals

Node = list[Any]
_LEAVES = (type(None), bool, int, float, complex, str, bytes, range, np.ndarray)
_TORCH_LEAVES = (torch.dtype, torch.device, torch.Size)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
# These types, and functions, hold no state that a resumed run needs.
_STATELESS = (type, functools.partial, enum.Enum, torch.Stream, torch.Event)
_ABSENT = object()


def _packages(optimizer: Optimizer) -> set[str]:
    """Return the top-level packages that define the optimizer's classes, except torch and ours."""
    kinds = (kind for kind in type(optimizer).__mro__ if issubclass(kind, Optimizer))
    return {kind.__module__.partition(".")[0] for kind in kinds} - {"torch", "overbrim"}


def _bookkeeping(optimizer: Optimizer) -> set[str]:
    """Return the attributes that hold hooks, or that schedulers and ``prepare`` have added."""
    return {"step", "optimizer_step", *filter(internals.is_torchs_own, vars(optimizer))}


class Unsaved(NamedTuple):
    """A value that a tree leaves out. ``place`` is the path of attributes and keys to it."""

    value: Any
    place: str
    in_state: bool


class GivenObjects:
    """The objects that an optimizer had before its code first ran, and that a tree leaves out.

    Its constructor or the user made them, so a new optimizer will have them too. An object that
    appears later is state, which a checkpoint must hold.
    """

    def __init__(self, optimizer: Optimizer, names: Mapping[int, str]) -> None:
        snapshot = Snapshot(optimizer, names)
        self._in_state = {id(each.value) for each in snapshot.unsaved if each.in_state}
        # By id: each object, with all that it refers to. Holding them keeps their ids from reuse.
        self._reached = {id(each.value): snapshot.reach(each.value) for each in snapshot.unsaved}
        self._ids = {id(value) for values in self._reached.values() for value in values}

    def is_unchanged(self, reached: list[Any]) -> bool:
        """Return whether ``Snapshot.reach`` of a given object lists the same values as at first."""
        return list(map(id, self._reached.get(id(reached[0]), ()))) == list(map(id, reached))

    def is_lost(self, unsaved: Unsaved) -> bool:
        """Return whether a resumed run would miss a value that the tree leaves out."""
        stateless = inspect.isroutine(unsaved.value) or isinstance(unsaved.value, _STATELESS)
        if unsaved.in_state:
            return not (stateless and id(unsaved.value) in self._in_state)
        return not (stateless or id(unsaved.value) in self._ids)


class Snapshot:
    """Walks containers, inner optimizers, and helper objects from the optimizer's own package.

    Attributes:
        tree: The root node. It refers to ordinary tensors, and copies none.
        pages: The pages that it names, by number.
        tensors: Every tensor that is no parameter, with the parameter whose state it is, if any.
        classes: The module and name of each class that restoring must find.
        unsaved: The values that it leaves out.
    """

    def __init__(
        self, optimizer: Optimizer, names: Mapping[int, str], given: GivenObjects | None = None
    ) -> None:
        """Walk the optimizer now. ``names`` gives each parameter's name by its id.

        With ``given``, a helper object that is new or has changed is walked even if it has no
        tensors.
        """
        self._names, self._packages, self._given = names, _packages(optimizer), given
        self._path: list[Any] = []  # the keys that lead to the value being walked
        self.unsaved: list[Unsaved] = []
        self._seen: dict[int, int] = {}
        self._alive: list[Any] = []  # keeps the ids in ``_seen`` from reuse
        self.pages: dict[Page, int] = {}
        self.tensors: list[tuple[Tensor, Tensor | None]] = []
        self.classes: set[tuple[str, str]] = set()
        self.tree = self._node(optimizer, None)

    def _node(self, value: Any, param: Tensor | None) -> Node:
        """Return the node for a value in the state of ``param``.

        A repeated object becomes ``same``.
        """
        if isinstance(value, Tensor) and id(value) in self._names:
            return ["param", self._names[id(value)]]
        if type(value) is int and value in self._names:
            return ["id", self._names[value]]
        if type(value) in (*_LEAVES, *_TORCH_LEAVES) or isinstance(value, np.generic):
            return ["value", value]
        if id(value) in self._seen:
            return ["same", self._seen[id(value)]]
        if type(value) in (tuple, frozenset):
            return [type(value).__name__, None, [self._node(item, param) for item in value], None]
        number = self._seen[id(value)] = len(self._seen)
        self._alive.append(value)
        kind, *content = self._content(value, param)
        return [kind, number, *content]

    def _content(self, value: Any, param: Tensor | None) -> Node:
        """Return the kind and contents of an object's node, and record its tensors and pages."""
        if hasattr(value, "__tensor_flatten__") and self._is_own(type(value)):
            names, context = value.__tensor_flatten__()  # Such as quantized moments.
            inner = self._node(({name: getattr(value, name) for name in names}, context), param)
            return ["subclass", self._name_of(type(value)), inner, value.shape, value.stride()]
        if isinstance(value, Tensor):
            self.tensors.append((value, param))
        if isinstance(value, PagedTensor):
            page = value.ref.page
            if page.is_master and page.owner is not None:
                place: int | str = self._names[id(page.owner.param)]
            else:
                place = self.pages.setdefault(page, len(self.pages))
            geometry = value.shape, value.stride(), value.storage_offset()
            return ["paged", place, value.dtype, *geometry]
        if isinstance(value, Tensor):
            return ["tensor", value]
        if isinstance(value, torch.Generator):
            return ["generator", value.device.type, value.get_state()]
        if (captured := random_state.capture(value)) is not None:
            return ["random", *captured]
        if type(value) in _SEQUENCES.values():
            items = [self._node(item, param) for item in value]
            return [type(value).__name__, items, getattr(value, "maxlen", None)]
        if isinstance(value, dict):
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return ["dict", self._pairs(value, param), factory, isinstance(value, OrderedDict)]
        if isinstance(value, Optimizer):
            self._packages |= _packages(value)
            own = {k: v for k, v in vars(value).items() if k not in _bookkeeping(value)}
            return ["optimizer", self._pairs(own, None)]
        if isinstance(value, enum.Enum) and self._is_own(type(value)):
            return ["enum", self._name_of(type(value)), value.name]
        if isinstance(value, tuple) and self._is_own(type(value)):
            return ["record", self._name_of(type(value)), [self._node(x, param) for x in value]]
        if self._is_helper(value, param):
            return ["object", self._name_of(type(value)), self._pairs(vars(value), param)]
        keys = [key for key in self._path if isinstance(key, str)]
        self.unsaved.append(Unsaved(value, ".".join(keys), param is not None or "state" in keys))
        return ["unsaved", type(value).__name__]

    def _pairs(self, mapping: Mapping[Any, Any], param: Tensor | None) -> list[Node]:
        """Return a key node and a value node for each item. A parameter as key owns its value."""
        pairs = []
        for key, value in mapping.items():
            owner = key if isinstance(key, Tensor) and id(key) in self._names else param
            self._path.append(key)
            pairs.append([self._node(key, param), self._node(value, owner)])
            self._path.pop()
        return pairs

    def _is_own(self, kind: type) -> bool:
        """Return whether a load could find this class in the optimizer's own packages."""
        own = kind.__module__.partition(".")[0] in self._packages
        return kind is types.SimpleNamespace or (own and "<locals>" not in kind.__qualname__)

    def reach(self, value: Any) -> list[Any]:
        """Return an object, the values in its attributes, and those in its helpers' attributes."""
        reached, opened = [value], set[int]()
        for each in reached:
            if id(each) not in opened and self._may_be_helper(each):
                opened.add(id(each))
                reached += internals.tree_leaves(vars(each))
        return reached

    def _may_be_helper(self, value: Any) -> bool:
        """Return whether an object is of the optimizer's package, with no model or optimizer."""
        if not (self._is_own(type(value)) and hasattr(value, "__dict__")):
            return False
        return not any(isinstance(x, nn.Module | Optimizer) for x in (value, *vars(value).values()))

    def _is_helper(self, value: Any, param: Tensor | None) -> bool:
        """Return whether to save an object's attributes, because they may be state.

        A given object that has no tensors and has not changed is taken for the user's settings.
        """
        if not self._may_be_helper(value):
            return False
        held = internals.tree_leaves(vars(value))
        if param is not None or any(isinstance(each, Tensor) for each in held):
            return True
        return self._given is not None and not self._given.is_unchanged(self.reach(value))

    def _name_of(self, kind: type) -> tuple[str, str]:
        """Record a class that restoring must find, and return its module and name."""
        self.classes.add(name := (kind.__module__, kind.__qualname__))
        return name


def find_class(optimizer: Optimizer, module: str, name: str) -> Any:
    """Return a saved class if it is already imported and in the optimizer's package, else None."""
    if (module, name) == ("types", "SimpleNamespace"):
        return types.SimpleNamespace
    inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
    if module.partition(".")[0] not in set().union(*map(_packages, [optimizer, *inner])):
        return None
    found = functools.reduce(
        lambda outer, part: getattr(outer, part, None), name.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) and found.__module__ == module else None


class Restorer:
    """Rebuilds a tree's values. Containers are refilled in place, since schedulers hold the groups.

    ``restore`` calls the method ``_<kind>_node`` for each kind of node.
    """

    def __init__(
        self,
        classes: Mapping[tuple[str, str], Any],
        params: Mapping[str, Tensor],
        page_of: Callable[[int | str], PageRef],
    ) -> None:
        self._classes, self._params, self._page_of = classes, params, page_of
        self._param_ids = set(map(id, params.values()))
        self._made: dict[int, Any] = {}
        self._refilled: set[int] = set()
        self.lost: list[str] = []  # the types of values that were not saved, and are not here

    def restore(self, node: Node, current: Any = _ABSENT) -> Any:
        """Return the value of ``node``, reusing the ``current`` object where possible."""
        kind, first, *content = node
        if kind in ("param", "id"):
            return self._params[first] if kind == "param" else id(self._params[first])
        if kind in ("value", "same"):
            return first if kind == "value" else self._made[first]
        if id(current) in self._refilled:  # It is shared here, but was two objects when saved.
            current = _ABSENT
        if kind in _SEQUENCES:
            return self._sequence(_SEQUENCES[kind], first, current, *content)
        self._made[first] = getattr(self, f"_{kind}_node")(first, current, *content)
        return self._made[first]

    def _sequence(self, kind: Any, number: Any, current: Any, nodes: Any, maxlen: Any) -> Any:
        """Restore a list, set or deque in place if possible, or build a new tuple or frozenset."""
        olds = list(current) if type(current) is kind else []
        olds += [_ABSENT] * len(nodes)
        items = (self.restore(node, old) for node, old in zip(nodes, olds, strict=False))
        items = (None if item is _ABSENT else item for item in items)
        if number is None:
            return kind(items)
        if type(current) is not kind or getattr(current, "maxlen", None) != maxlen:
            current = deque(maxlen=maxlen) if kind is deque else kind()
        self._claim(number, current).clear()
        (current.update if kind is set else current.extend)(items)
        return current

    def _claim(self, number: int, container: Any) -> Any:
        """Record ``container`` as the value of node ``number``, before its contents refer to it."""
        self._made[number] = container
        self._refilled.add(id(container))
        return container

    def _refill(
        self, mapping: MutableMapping[Any, Any], pairs: list[Node], kept: Collection[str] = ()
    ) -> None:
        """Replace a mapping's items with the restored ``pairs``, except for the ``kept`` keys."""
        olds = {key: mapping.pop(key) for key in list(mapping) if key not in kept}
        for key_node, node in pairs:
            key = self.restore(key_node)
            if key is not _ABSENT:
                value = self.restore(node, olds.pop(key, _ABSENT))
                if value is not _ABSENT:
                    mapping[key] = value

    def _dict_node(self, number: int, current: Any, pairs: Any, factory: Any, ordered: bool) -> Any:
        if not isinstance(current, dict):
            plain: dict[Any, Any] = OrderedDict() if ordered else {}
            current = defaultdict(_FACTORIES[factory]) if factory in _FACTORIES else plain
        self._refill(self._claim(number, current), pairs)
        return current

    def _optimizer_node(self, number: int, current: Any, pairs: Any) -> Any:
        if not isinstance(current, Optimizer):
            return self._unsaved_node(number, _ABSENT, "Optimizer")
        self._refill(vars(self._claim(number, current)), pairs, _bookkeeping(current))
        return current

    def _object_node(self, number: int, current: Any, name: Any, pairs: Any) -> Any:
        kind = self._classes[name]
        current = current if type(current) is kind else kind.__new__(kind)
        self._refill(vars(self._claim(number, current)), pairs)
        return current

    def _subclass_node(self, number: int, current: Any, name: Any, inner: Any, *layout: Any) -> Any:
        return self._classes[name].__tensor_unflatten__(*self.restore(inner), *layout)

    def _enum_node(self, number: int, current: Any, name: Any, member: str) -> Any:
        return self._classes[name][member]

    def _record_node(self, number: int, current: Any, name: Any, nodes: Any) -> Any:
        return tuple.__new__(self._classes[name], map(self.restore, nodes))

    def _paged_node(self, number: int, current: Any, place: Any, dtype: Any, *layout: Any) -> Any:
        ref = self._page_of(place)
        flat = torch.empty(ref.page.nbytes // dtype.itemsize, dtype=dtype, device="meta")
        return on_page(ref, flat.as_strided(*layout))

    def _tensor_node(self, number: int, current: Any, saved: Tensor) -> Any:
        """Copy ``saved`` into a ``current`` that matches and is no parameter, or else return it."""
        alike = type(current) in (Tensor, nn.Parameter) and current.shape == saved.shape
        if not (alike and current.dtype == saved.dtype and current.is_contiguous()):
            return saved
        if id(current) in self._param_ids:
            return saved
        self._claim(number, current).detach().copy_(saved)  # Its views and its holders follow.
        return current

    def _generator_node(self, number: int, current: Any, device: str, state: Tensor) -> Any:
        current = current if isinstance(current, torch.Generator) else torch.Generator(device)
        return current.set_state(state)

    def _random_node(self, number: int, current: Any, kind: str, state: Any) -> Any:
        return random_state.restore(kind, state, current)

    def _unsaved_node(self, number: int, current: Any, name: str) -> Any:
        """Keep the current value for one that was not saved. If there is none, record the loss."""
        if current is _ABSENT or current is None:
            self.lost.append(name)
        return current
