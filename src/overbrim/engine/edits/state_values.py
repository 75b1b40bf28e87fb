"""The values of ``state_dict()``: tensors on the host that mirror the model's, in both directions.

Between two uses a mirror is absent, so one that the program merely keeps costs a step nothing.
"""

from __future__ import annotations

import copy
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
    plain_alias,
)
from overbrim.platform.torch_private import absence, internals

# Attributes of a ``StateValue``.
_MIRROR, _ENGINE = "_overbrim_mirror", "_overbrim_engine"


class _Mirror:
    """The host's copy of a parameter in a chunk, or of a tensor on the device."""

    def __init__(self, source: Slot | Tensor, engine: Any) -> None:
        self.source: Slot | Tensor | None = source  # None once the copy is on its own
        self._engine = weakref.ref(engine)
        self.views = weakref.WeakValueDictionary[int, Tensor]()
        # While the views are absent, where each of them points in ``memory``.
        self._hidden: dict[int, Tensor] = {}
        self.has_been_exposed = self._pushing = False
        self.stands_for_gpu = engine.where.type != "cpu"
        self._source_mark = self._mark_of_source()
        self.memory = self._read()
        self._mark()

    def new_view(self) -> Tensor:
        self.refresh()
        return self.add_view(self.memory.detach())

    def add_view(self, view: Tensor) -> Tensor:
        view.__class__, vars(view)[_MIRROR], self.views[id(view)] = StateValue, self, view
        return view

    def _mark(self) -> None:
        self._fingerprint, self._version = fingerprint(self.memory), internals.version(self.memory)

    def _mark_of_source(self) -> tuple[int, int]:
        """Return something that changes whenever the source's values do."""
        if isinstance(slot := self.source, Slot):
            engine: Any = self._engine()
            engine.loans.store(slot)
            engine.edits.collect_slot(slot)
        if isinstance(slot := self.source, Slot):  # It may have turned out to be rebound.
            untracked = slot.chunk.held_once and not slot.is_split
            return slot.revision, fingerprint(slot.param) if untracked else 0
        return -1, 0 if slot is None else fingerprint(slot)

    def _read(self) -> Tensor:
        if isinstance(self.source, Slot):
            engine: Any = self._engine()
            return engine.master_access.read(self.source).data
        assert self.source is not None
        return self.source.to(HOST, copy=True)

    def refresh(self) -> None:
        """Make the views present, with the source's values."""
        for key, data in self._hidden.items():
            if (view := self.views.get(key)) is not None:
                absence.set_data(view, data)
        was_hidden, self._hidden = bool(self._hidden), {}
        engine = self._engine()  # The views may be its last holders.
        for view in self.views.values():
            vars(view).pop(_ENGINE, None)
        if self.source is None or (engine is None and isinstance(self.source, Slot)):
            return
        mark = self._mark_of_source()
        if mark != self._source_mark and (was_hidden or not self.push()):
            self.memory.data.copy_(self._read())
            self._source_mark = mark
            self._mark()

    def push(self) -> bool:
        """Carry the program's edits to the source. Return whether there were any."""
        source = self.source
        engine: Any = self._engine()
        if self._hidden or source is None or (engine is None and isinstance(source, Slot)):
            return False
        if self._pushing or fingerprint(self.memory) == self._fingerprint:
            return False
        # An edit through ``.data`` has left the version as it was, and autograd allows it.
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
        self._mark()
        self._source_mark = self._mark_of_source()
        return True

    def is_exposed(self) -> bool:
        """Can the program reach the memory without a ``StateValue``, as through numpy?"""
        ours = 1 + (len(self._hidden) or len(self.views))
        return internals.storage_users(self.memory.untyped_storage()) > ours

    def hide(self) -> None:
        self.has_been_exposed = False
        for key, view in self.views.items() if not self._hidden else ():
            self._hidden[key] = view.data
            absence.set_data(view, absence.placeholder(view.shape, view.dtype, HOST))

    def catch_up_later(self) -> None:
        """The source may have changed. The engine must live until the views have seen that."""
        if self.is_exposed():
            self.refresh()
        elif not isinstance(self.source, Slot) or self.source.revision != self._source_mark[0]:
            self.hide()
            for view in self.views.values() if isinstance(self.source, Slot) else ():
                vars(view)[_ENGINE] = self._engine()


class StateValue(Managed, metaclass=LikeAnyTensor):
    """A view of a mirror. An operation on it sees the model's values, and an edit reaches them."""

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = operands_of(StateValue, args, kwargs)
        mirrors: set[_Mirror] = {vars(value)[_MIRROR] for value in values}
        with internals.plain_torch():
            for mirror in mirrors:
                mirror.refresh()
            versions = list(map(internals.version, values))
        with as_plain(values):
            result = func(*args, **kwargs)
        if _names_the_cpu(func, args, kwargs) and any(each.stands_for_gpu for each in mirrors):
            return result.clone() if result is args[0] else result  # As a GPU's tensor would.
        with internals.plain_torch():
            by_storage = {internals.storage_id_of(mirror.memory): mirror for mirror in mirrors}
            for each in result if isinstance(result, tuple | list) else [result]:
                if type(each) is Tensor and (
                    found := by_storage.get(internals.storage_id_of(each))
                ):
                    found.add_view(each)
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

    def _values(self) -> Tensor:
        with internals.plain_torch():
            vars(self)[_MIRROR].refresh()
        return plain_alias(self).requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), copy.deepcopy(self._values(), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)


def _names_the_cpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    places = (x for x in (*args[1:], *kwargs.values()) if isinstance(x, str | torch.device))
    return func is Tensor.cpu or (
        func is Tensor.to and any(torch.device(x) == HOST for x in places)
    )


class StateValues:
    """One model's mirrors. The thread that runs the model uses it."""

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.ref(engine)
        # By slot, or by the id of the tensor that a module holds.
        self._mirrors: dict[object, _Mirror] = {}

    def of_slot(self, slot: Slot) -> Tensor:
        with internals.plain_torch():
            if slot.chunk.held_once and not slot.is_split and slot.param.is_cpu:
                return slot.param.detach()  # It is on the host already, and never fetched.
            if slot in self._mirrors:
                self._mirrors[slot].refresh()  # This finds out if the parameter was rebound.
            return self._view(slot, slot)

    def of_tensor(self, tensor: Tensor) -> Tensor:
        """Mirror a buffer or an ignored parameter, unless it is on the host anyway."""
        if type(tensor.data) is not Tensor or tensor.layout != torch.strided or not tensor.is_cuda:
            return tensor.detach().cpu()
        with internals.plain_torch():
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            return self._view(place, tensor.detach())

    def _view(self, key: object, source: Slot | Tensor) -> Tensor:
        if key not in self._mirrors:
            self._mirrors[key] = _Mirror(source, self._engine())
        return self._mirrors[key].new_view()

    def push_exposed(self, slot: Slot) -> None:
        """Before a use of the parameter: store an edit that no operation of torch's has made."""
        if (mirror := self._mirrors.get(slot)) is not None and mirror.has_been_exposed:
            with internals.plain_torch():
                mirror.push()

    def rebound(self, slot: Slot, memory: Tensor) -> None:
        """The parameter has other memory now. As in torch, its state dict values keep the old."""
        if (mirror := self._mirrors.pop(slot, None)) is not None:
            mirror.source = memory.data
            self._mirrors[id(mirror)] = mirror

    def let_go(self, slot: Slot) -> None:
        """The parameter is about to be cast. Its state dict values keep its present memory."""
        if slot in self._mirrors:
            self._mirrors[slot].refresh()
        if not absence.is_absent(slot.param):
            self.rebound(slot, slot.param)
        elif (mirror := self._mirrors.pop(slot, None)) is not None:
            mirror.source = None

    def _of(self, slots: Iterable[Slot] | None) -> list[tuple[object, _Mirror]]:
        keys = self._mirrors if slots is None else [s for s in slots if s in self._mirrors]
        return [(key, self._mirrors[key]) for key in keys]

    def settle(self, slots: Iterable[Slot] | None = None) -> None:
        """Before a forward or a barrier: store unseen edits, and forget dropped mirrors."""
        if not self._mirrors:
            return
        with internals.plain_torch():
            for key, mirror in self._of(slots):
                mirror.push()
                if mirror.is_exposed():
                    continue
                mirror.hide()
                if not mirror.views:
                    self._mirrors.pop(key, None)

    def follow(self, slots: Iterable[Slot] | None) -> None:
        """After a barrier."""
        for _, mirror in self._of(slots):
            mirror.catch_up_later()
