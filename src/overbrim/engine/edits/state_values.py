"""The values of ``state_dict()``: host tensors that mirror the model's, in both directions.

Between uses, a mirror's views point at placeholders and are refreshed only on the next use. So a
state dict that the user merely keeps costs a step nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.engine.edits.edit_tracker import fingerprint
from overbrim.engine.edits.master_access import HOST
from overbrim.engine.weights.managed import (
    REBINDS,
    LikeAnyTensor,
    Managed,
    as_plain,
    operands_of,
)
from overbrim.platform.torch_private import absence, internals

# Attributes of a ``StateValue``.
_MIRROR, _ENGINE = "_overbrim_mirror", "_overbrim_engine"


class _Mirror:
    """The host's copy of a sharded parameter or a device tensor, and the user's views of it."""

    def __init__(self, source: Slot | Tensor, engine: Any) -> None:
        self.source: Slot | Tensor | None = source  # None once the copy follows nothing
        self._engine = weakref.ref(engine)
        self.views = weakref.WeakValueDictionary[int, Tensor]()
        # While the views point at placeholders, each one's real place in ``memory``.
        self._hidden: dict[int, Tensor] = {}
        self.has_been_exposed = self._pushing = False
        self.stands_for_gpu = engine.where.type != "cpu"
        self._source_mark = self._mark_of_source()
        self.memory = self._read()
        self._mark_unedited()

    def new_view(self) -> Tensor:
        """Refresh the copy, and return a new ``StateValue`` on all of it."""
        self.refresh()
        return self.add_view(self.memory.detach())

    def add_view(self, view: Tensor) -> Tensor:
        """Turn a plain view of ``memory`` into a ``StateValue`` of this mirror, and return it."""
        view.__class__, vars(view)[_MIRROR], self.views[id(view)] = StateValue, self, view
        return view

    def _mark_unedited(self) -> None:
        """Record the fingerprint and version of ``memory``, by which ``push`` detects edits."""
        self._fingerprint, self._version = fingerprint(self.memory), internals.version(self.memory)

    def _mark_of_source(self) -> tuple[int, int]:
        """Store the source's pending edits, and return a pair that changes when its values do."""
        if isinstance(slot := self.source, Slot):
            engine: Any = self._engine()
            engine.loans.store(slot)
            engine.edits.collect_slot(slot)
        if isinstance(slot := self.source, Slot):  # Collecting may have replaced the source.
            untracked = slot.chunk.held_once and not slot.is_split
            return slot.revision, fingerprint(slot.param) if untracked else 0
        return -1, 0 if slot is None else fingerprint(slot)

    def _read(self) -> Tensor:
        """Return a new host copy of the source's values."""
        if isinstance(self.source, Slot):
            engine: Any = self._engine()
            return engine.master_access.read(self.source).data
        assert self.source is not None
        return self.source.to(HOST, copy=True)

    def refresh(self) -> None:
        """Point the views at ``memory`` again, and reread the source if it has changed.

        If the user has edited the copy too, that edit wins and is pushed.
        """
        for key, data in self._hidden.items():
            if (view := self.views.get(key)) is not None:
                absence.set_data(view, data)
        was_hidden, self._hidden = bool(self._hidden), {}
        engine = self._engine()  # Hold it: the views may be its last owners.
        for view in self.views.values():
            vars(view).pop(_ENGINE, None)
        if self.source is None or (engine is None and isinstance(self.source, Slot)):
            return
        mark = self._mark_of_source()
        if mark != self._source_mark and (was_hidden or not self.push()):
            self.memory.data.copy_(self._read())
            self._source_mark = mark
            self._mark_unedited()

    def push(self) -> bool:
        """Copy the user's edits of the mirror to the source. Return whether there were any."""
        source = self.source
        engine: Any = self._engine()
        if self._hidden or source is None or (engine is None and isinstance(source, Slot)):
            return False
        if self._pushing or fingerprint(self.memory) == self._fingerprint:
            return False
        # Bump the source's version only if the mirror's was: autograd allows ``.data`` edits.
        versioned = internals.version(self.memory) != self._version
        if isinstance(source, Slot):
            try:
                self._pushing = True
                with internals.programs_torch():  # As if the user had called ``param.copy_``.
                    (source.param.detach() if versioned else source.param.data).copy_(self.memory)
            finally:
                self._pushing = False
        else:
            (source if versioned else source.data).copy_(self.memory)
        self._mark_unedited()
        self._source_mark = self._mark_of_source()
        return True

    def is_exposed(self) -> bool:
        """Return whether the user can reach ``memory`` without a ``StateValue``, as by numpy."""
        ours = 1 + (len(self._hidden) or len(self.views))
        return internals.storage_users(self.memory.untyped_storage()) > ours

    def hide(self) -> None:
        """Point the views at placeholders, so that even C++ code must refresh them before a use."""
        self.has_been_exposed = False
        for key, view in self.views.items() if not self._hidden else ():
            self._hidden[key] = view.data
            absence.set_data(view, absence.placeholder(view.shape, view.dtype, HOST))

    def catch_up_later(self) -> None:
        """After a barrier: hide the views if the source may have changed, so a use refreshes them.

        They keep the engine alive until then. An exposed mirror cannot be hidden, and is refreshed
        now.
        """
        if self.is_exposed():
            self.refresh()
        elif not isinstance(self.source, Slot) or self.source.revision != self._source_mark[0]:
            self.hide()
            for view in self.views.values() if isinstance(self.source, Slot) else ():
                vars(view)[_ENGINE] = self._engine()


class StateValue(Managed, metaclass=LikeAnyTensor):
    """A view of a mirror. Operations see the model's current values, and edits reach the model."""

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Refresh the operands' mirrors, call ``func``, and push any in-place edit to the model.

        Results that view a mirror become ``StateValue``s too.
        """
        values = operands_of(StateValue, args, kwargs)
        mirrors: set[_Mirror] = {vars(value)[_MIRROR] for value in values}
        with internals.plain_torch():
            for mirror in mirrors:
                mirror.refresh()
            versions = list(map(internals.version, values))
        with as_plain(values):
            result = func(*args, **kwargs)
        if _moves_to_cpu(func, args, kwargs) and any(each.stands_for_gpu for each in mirrors):
            return result.clone() if result is args[0] else result  # A copy, as from a GPU.
        with internals.plain_torch():
            by_storage = {internals.storage_id_of(mirror.memory): mirror for mirror in mirrors}
            for each in result if isinstance(result, tuple | list) else [result]:
                if type(each) is Tensor and (key := internals.storage_id_of(each)) in by_storage:
                    by_storage[key].add_view(each)
            for mirror in mirrors:
                mirror.has_been_exposed |= mirror.is_exposed()
            if func in REBINDS and any(value is args[0] for value in values):
                args[0].become(Tensor)
            elif versions != list(map(internals.version, values)):
                for mirror in mirrors:
                    mirror.push()
        return result

    def become(self, kind: type[Tensor]) -> None:
        vars(self).pop(_ENGINE, None)
        del vars(self).pop(_MIRROR).views[id(self)]
        super().become(kind)

    def to_plain(self) -> Tensor:
        """Return a plain, refreshed alias of this value, for copying or pickling."""
        with internals.plain_torch():
            vars(self)[_MIRROR].refresh()
        return super().to_plain().requires_grad_(self.requires_grad)


def _moves_to_cpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call is ``.cpu()`` or ``.to("cpu")``."""
    places = (x for x in (*args[1:], *kwargs.values()) if isinstance(x, str | torch.device))
    names_cpu = func is Tensor.to and any(torch.device(x) == HOST for x in places)
    return func is Tensor.cpu or names_cpu


class StateValues:
    """One model's mirrors. The thread that runs the model uses it."""

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.ref(engine)
        # By slot; by address and layout for other tensors; by their own id once they are detached.
        self._mirrors: dict[object, _Mirror] = {}

    def of_slot(self, slot: Slot) -> Tensor:
        """Return the ``state_dict()`` value of a parameter that lives in a chunk."""
        with internals.plain_torch():
            if slot.chunk.held_once and not slot.is_split and slot.param.is_cpu:
                return slot.param.detach()  # It is on the host already, and never fetched.
            if slot in self._mirrors:
                self._mirrors[slot].refresh()  # This notices a ``p.data = x``.
            return self._view(slot, slot)

    def of_tensor(self, tensor: Tensor) -> Tensor:
        """Return a buffer or ignored parameter on the host: mirrored, if a plain GPU tensor."""
        if type(tensor.data) is not Tensor or tensor.layout != torch.strided or not tensor.is_cuda:
            return tensor.detach().cpu()
        with internals.plain_torch():
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            return self._view(place, tensor.detach())

    def _view(self, key: object, source: Slot | Tensor) -> Tensor:
        """Return a new view of the mirror under ``key``, which is made if need be."""
        if key not in self._mirrors:
            self._mirrors[key] = _Mirror(source, self._engine())
        return self._mirrors[key].new_view()

    def is_any_held(self) -> bool:
        """Return whether the user still held a mirrored value at the last ``settle``."""
        return bool(self._mirrors)

    def push_exposed(self, slot: Slot) -> None:
        """Before a parameter is used, push the edits of its mirror that bypassed torch."""
        if (mirror := self._mirrors.get(slot)) is not None and mirror.has_been_exposed:
            with internals.plain_torch():
                mirror.push()

    def rebound(self, slot: Slot, memory: Tensor) -> None:
        """After ``p.data = x``, make the slot's mirror follow the old ``memory``, as in torch."""
        if (mirror := self._mirrors.pop(slot, None)) is not None:
            mirror.source = memory.data
            self._mirrors[id(mirror)] = mirror

    def detach_for_cast(self, slot: Slot) -> None:
        """Before a parameter is cast, detach its mirror, which as in torch keeps the old values."""
        if slot in self._mirrors:
            self._mirrors[slot].refresh()
        if not absence.is_absent(slot.param):
            self.rebound(slot, slot.param)
        elif (mirror := self._mirrors.pop(slot, None)) is not None:
            mirror.source = None

    def _mirrors_of(self, slots: Iterable[Slot] | None) -> list[tuple[object, _Mirror]]:
        """Return the keys and mirrors of these slots, or with None, all mirrors."""
        keys = self._mirrors if slots is None else [s for s in slots if s in self._mirrors]
        return [(key, self._mirrors[key]) for key in keys]

    def settle(self, slots: Iterable[Slot] | None = None) -> None:
        """Before a forward or a barrier: push edits, hide the mirrors, and forget dropped ones."""
        if not self._mirrors:
            return
        with internals.plain_torch():
            for key, mirror in self._mirrors_of(slots):
                mirror.push()
                if mirror.is_exposed():
                    continue
                mirror.hide()
                if not mirror.views:
                    self._mirrors.pop(key, None)

    def follow(self, slots: Iterable[Slot] | None) -> None:
        """After a barrier: make these slots' mirrors, or all, show the new values when used."""
        for _, mirror in self._mirrors_of(slots):
            mirror.catch_up_later()
