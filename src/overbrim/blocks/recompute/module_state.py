"""A snapshot of what modules hold, taken before their forward.

The second pass runs on the snapshot, and the present state is put back after it. So statistics,
counters and side losses change once, and a later ``eval()`` or change of adapter has no effect on
it.
"""

from __future__ import annotations

import operator
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any

import numpy as np
from torch import Tensor, nn

from overbrim.blocks import offloaded_tensors
from overbrim.blocks.recompute.call_arguments import ATOMS, GENERATORS, is_plain_object, slots_of
from overbrim.blocks.recompute.captured_variables import Variable, variables_of
from overbrim.platform.torch_private import internals, module_fields

# A longer collection is data: it is copied, but its items are not looked into on every call.
_MOST_ITEMS = 4096
_MOST_ARRAY_BYTES = 256 << 10
_UNSET = object()


def _read_state(holder: Any) -> Any:
    """Return a shallow copy of a container's items, or a variable's or generator's state."""
    holder = vars(holder) if isinstance(holder, threading.local) else holder
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | set | deque):
        return list(holder)
    if isinstance(holder, np.ndarray):
        return holder.copy()
    if isinstance(holder, Variable):
        return holder.get()
    if isinstance(holder, random.Random):
        return holder.getstate()
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    return holder.get_state()


def _write_state(holder: Any, state: Any) -> None:
    """Put back what ``_read_state`` returned, in place."""
    holder = vars(holder) if isinstance(holder, threading.local) else holder
    if isinstance(holder, dict):
        same_values = all(map(operator.is_, holder.values(), state.values()))
        if same_values and list(holder) == list(state):
            return
        # Never emptied, as another thread may be reading a module's attributes.
        for key in holder.keys() - state.keys():
            del holder[key]
        for key, value in state.items():
            if key not in holder or holder[key] is not value:
                holder[key] = value
        for key in state if list(holder) != list(state) else ():
            holder[key] = holder.pop(key)
    elif isinstance(holder, np.ndarray):
        holder[...] = state
    elif isinstance(holder, list | set | deque):
        if len(holder) != len(state) or not all(map(operator.is_, holder, state)):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(state)
    elif isinstance(holder, Variable):
        holder.set(state)
    elif isinstance(holder, random.Random):
        holder.setstate(state)
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = state
    else:
        holder.set_state(state)


def _is_same(one: Any, other: Any) -> bool:
    """Do two results of ``_read_state`` hold the very same objects?"""
    if one is not other and type(one) is type(other) is dict:
        return list(one) == list(other) and _is_same(list(one.values()), list(other.values()))
    if one is not other and type(one) is type(other) is list:
        return len(one) == len(other) and all(map(operator.is_, one, other))
    if one is not other and isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.tobytes() == other.tobytes()
    return one is other


def _is_copied_whole(item: Any) -> bool:
    """Is this a small NumPy array, or a container that is too long to look into?"""
    if isinstance(item, np.ndarray):
        return item.flags.writeable and item.nbytes <= _MOST_ARRAY_BYTES
    return isinstance(item, dict | list | set | deque) and len(item) > _MOST_ITEMS


class ModuleState:
    """Attributes, containers, small buffers and generators that can be reached from ``roots``.

    Forward's thread takes the snapshot. Autograd's thread enters ``restored``, which edits the
    user's own objects: another thread that reads them meanwhile sees the old state.
    """

    def __init__(self, roots: Iterable[Any], *, with_variables: bool) -> None:
        """``with_variables`` adds the globals and the like that the modules' code names."""
        self.modules: list[nn.Module] = []
        self.generators: set[int] = set()
        self.shared: list[Tensor] = []  # must not change until the second pass
        self.storages: set[int | None] = set()  # of all but parameters
        self.objects: dict[int, Any] = {}  # by id: those that ``restored`` edits in place
        self._copies: list[Tensor] = []
        self._holders: list[tuple[Any, Any]] = []
        self._context_values: dict[ContextVar[Any], Any] = {}
        self._seen: dict[int, Any] = {}
        for root in roots:
            self._note(root)
        for variable in variables_of(self.modules) if with_variables else ():
            self._holders.append((variable, self._note(variable.get())))
        self.objects |= {id(holder): holder for holder, _ in self._holders}
        self._seen.clear()

    def _note(self, item: Any) -> Any:
        """Snapshot ``item`` and all that it holds. Return what replaces it in the second pass."""
        kind: Any = type(item)
        if kind in ATOMS:
            return item
        if id(item) in self._seen:
            return self._seen[id(item)]
        self._seen[id(item)] = item
        if issubclass(kind, Tensor):
            self._seen[id(item)] = self._preserve(item)
        elif isinstance(item, nn.Module):
            self.modules.append(item)
            skipped, fields = module_fields.HOOK_FIELDS, vars(item)
            noted = {k: self._note(v) for k, v in fields.items() if k not in skipped}
            self._holders.append((fields, fields | noted))
        elif _is_copied_whole(item):
            self._holders.append((item, _read_state(item)))
        elif isinstance(item, dict):
            self._holders.append((item, {k: self._note(v) for k, v in item.items()}))
            for key in (key for key in item if type(key) is not str):
                self._note(key)
        elif isinstance(item, list | set | deque):
            self._holders.append((item, [self._note(each) for each in item]))
        elif isinstance(item, tuple) and len(item) <= _MOST_ITEMS:
            parts = tuple(self._note(each) for each in item)
            if not all(map(operator.is_, parts, item)):
                self._seen[id(item)] = kind(*parts) if hasattr(kind, "_fields") else kind(parts)
        elif isinstance(item, threading.local):
            self._holders.append((item, {k: self._note(v) for k, v in vars(item).items()}))
        elif isinstance(item, ContextVar):
            self._context_values[item] = self._note(item.get(_UNSET))
        elif isinstance(item, GENERATORS) and not isinstance(item, random.SystemRandom):
            self.generators.add(id(item))
            self._holders.append((item, _read_state(item)))
        elif is_plain_object(kind):
            self.objects[id(item)] = item
            self._note(getattr(item, "__dict__", None))
            for slot in (Variable(item, name) for name in slots_of(kind)):
                self._holders.append((slot, self._note(slot.get())))
        return self._seen[id(item)]

    def _preserve(self, tensor: Tensor) -> Tensor:
        """Return a copy of a small buffer. Any other tensor is shared, and must stay unedited."""
        if isinstance(tensor, nn.Parameter):
            self.shared.append(tensor)
            return tensor
        storage = internals.storage_id_of(tensor)
        is_alias = storage in self.storages
        self.storages.add(storage)
        if tensor.requires_grad and not tensor.is_leaf:
            # Holding an earlier pass's graph would chain every step to the one before.
            tensor = tensor.detach().requires_grad_()
        elif not tensor.requires_grad and offloaded_tensors.is_small(tensor):
            # Copy it even if no edit shows: BatchNorm's kernels write without bumping a version.
            copied = offloaded_tensors.duplicate(tensor)
            self._copies.append(copied)
            if is_alias:  # An edit of one copy would not reach the other.
                self.shared.append(tensor)
            return copied
        self.shared.append(tensor)
        return tensor

    def can_restore(self) -> bool:
        """Is all that the first pass changed within the snapshot's reach?"""
        return not any(map(_draws_through_cudnn, self.modules))

    def context(self) -> Context:
        """Return a scratch copy of the present context, with the snapshot's ``ContextVar``s."""
        context = Context()
        for variable, value in (dict(copy_context()) | self._context_values).items():
            if value is not _UNSET:
                context.run(variable.set, value)
        return context

    def watch(self) -> Callable[[], bool]:
        """Return a test of whether the state has changed from now on. A generator always has."""
        before = [(holder, _read_state(holder)) for holder, _ in self._holders]
        return lambda: not all(_is_same(then, _read_state(holder)) for holder, then in before)

    def is_changed_by(self, action: Callable[[], object]) -> bool:
        """Call ``action`` on the snapshot, undo its side effects, and tell whether it had any."""
        context = self.context()
        with self.restored():
            values, has_changed = dict(context), self.watch()
            context.run(action)
            return bool(self.generators) or has_changed() or not _is_same(values, dict(context))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Make the modules hold the snapshot inside the ``with``, and their present state after."""
        present = [(holder, _read_state(holder)) for holder, _ in self._holders]
        # A retained graph is recomputed again, so the copies must be left as they are.
        spares = [offloaded_tensors.duplicate(copied) for copied in self._copies]
        try:
            for holder, state in self._holders:
                _write_state(holder, state)
            yield
        finally:
            for holder, state in present:
                _write_state(holder, state)
            for copied, spare in zip(self._copies, spares, strict=True):
                copied.data = spare  # Not in place: backward needs what the second pass left.


def _draws_through_cudnn(module: nn.Module) -> bool:
    """cuDNN keeps the random state of a recurrent layer's dropout to itself."""
    drops = isinstance(module, nn.RNNBase) and module.training and module.dropout > 0
    return drops and next(module.parameters()).is_cuda
