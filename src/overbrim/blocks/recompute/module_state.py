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
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any

import numpy as np
from torch import Tensor, nn

from overbrim.blocks import offloaded_tensors
from overbrim.blocks.recompute.call_arguments import ATOMS, GENERATORS, is_plain_object, slots_of
from overbrim.blocks.recompute.captured_variables import Variable, variables_of
from overbrim.blocks.recompute.holders import Contents, is_same, read_state, write_state
from overbrim.platform.torch_private import internals, module_fields

# A longer collection is data: it is copied, but its items are not looked into on every call.
_MOST_ITEMS = 4096
_MOST_ARRAY_BYTES = 256 << 10
_UNSET = object()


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
        # The containers in which the second pass is to find the very same items.
        self._dicts: list[Any] = []
        self._collections: list[Any] = []
        self._context_values: dict[ContextVar[Any], Any] = {}
        self._seen: dict[int, Any] = {}
        for root in roots:
            self._note(root)
        for variable in variables_of(self.modules) if with_variables else ():
            self._holders.append((variable, self._note(variable.get())))
        self._contents = Contents(self._dicts, self._collections)
        holders = *self._dicts, *self._collections, *(holder for holder, _ in self._holders)
        self.objects.update(zip(map(id, holders), holders, strict=True))
        self._seen.clear()

    def _note(self, item: Any) -> Any:
        """Snapshot ``item`` and all that it holds. Return what replaces it in the second pass."""
        kind: Any = type(item)
        if kind in ATOMS:
            return item
        if id(item) in self._seen:
            return self._seen[id(item)]
        self._seen[id(item)] = item
        if kind is dict and len(item) <= _MOST_ITEMS:  # First, as most items are.
            self._note_dict(item)
        elif issubclass(kind, Tensor):
            self._seen[id(item)] = self._preserve(item)
        elif isinstance(item, nn.Module):
            self.modules.append(item)
            self._note_dict(vars(item), module_fields.HOOK_FIELDS)
        elif _is_copied_whole(item):
            self._holders.append((item, read_state(item)))
        elif isinstance(item, dict):
            self._note_dict(item)
        elif isinstance(item, list | set | deque):
            noted = [self._note(each) for each in item]
            if all(map(operator.is_, noted, item)):
                self._collections.append(item)
            else:
                self._holders.append((item, noted))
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
            self._holders.append((item, read_state(item)))
        elif is_plain_object(kind):
            self.objects[id(item)] = item
            self._note(getattr(item, "__dict__", None))
            for slot in (Variable(item, name) for name in slots_of(kind)):
                self._holders.append((slot, self._note(slot.get())))
        return self._seen[id(item)]

    def _note_dict(self, holder: Any, skipped: Container[str] = ()) -> None:
        """Snapshot a dict, and look into all its values but those of the ``skipped`` keys."""
        replaced = {}
        for key, value in holder.items():
            if type(key) is not str:
                self._note(key)
            if (kind := type(value)) in ATOMS or key in skipped:
                continue
            if (kind is dict or kind is set) and not value:  # Each module has several.
                (self._dicts if kind is dict else self._collections).append(value)
            elif (noted := self._note(value)) is not value:
                replaced[key] = noted
        if replaced:
            self._holders.append((holder, dict(holder.items()) | replaced))
        else:
            self._dicts.append(holder)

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
        context, values = copy_context(), self._context_values
        # A variable cannot be unset, so then the context is built anew.
        if any(value is _UNSET and variable in context for variable, value in values.items()):
            context, values = Context(), dict(context) | values
        for variable, value in values.items():
            if value is not _UNSET:
                context.run(variable.set, value)
        return context

    def watch(self) -> Callable[[], bool]:
        """Return a test of whether the state has changed from now on. A generator always has."""
        before = [(holder, read_state(holder)) for holder, _ in self._holders]
        contents = self._contents.now()
        return lambda: (
            not (
                contents.is_same(contents.now())
                and all(is_same(then, read_state(holder)) for holder, then in before)
            )
        )

    def is_changed_by(self, action: Callable[[], object]) -> bool:
        """Call ``action`` on the snapshot, undo its side effects, and tell whether it had any."""
        context = self.context()
        with self.restored():
            values, has_changed = dict(context), self.watch()
            context.run(action)
            return bool(self.generators) or has_changed() or not is_same(values, dict(context))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Make the modules hold the snapshot inside the ``with``, and their present state after."""
        present = [(holder, read_state(holder)) for holder, _ in self._holders]
        # A retained graph is recomputed again, so the copies must be left as they are.
        spares = [offloaded_tensors.duplicate(copied) for copied in self._copies]
        contents = self._contents.now()
        try:
            self._contents.write(contents)
            for holder, state in self._holders:
                write_state(holder, state)
            yield
        finally:
            contents.write(contents.now())
            for holder, state in present:
                write_state(holder, state)
            for copied, spare in zip(self._copies, spares, strict=True):
                copied.data = spare  # Not in place: backward needs what the second pass left.


def _draws_through_cudnn(module: nn.Module) -> bool:
    """cuDNN keeps the random state of a recurrent layer's dropout to itself."""
    drops = isinstance(module, nn.RNNBase) and module.training and module.dropout > 0
    return drops and next(module.parameters()).is_cuda
