"""Find the slot and the fetcher behind a parameter or a storage.

torch calls ``__torch_function__`` and saved-tensor hooks with tensors alone, so the engine is found
through these tables. They hold fetchers weakly, and put no attribute on the parameters.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.engine.edits.write_backs import WriteBacks
from overbrim.engine.weights.call_stack import CallStack
from overbrim.errors import OverbrimError
from overbrim.platform.torch_private import internals


class Lender(Protocol):
    """The part of ``Loans`` that tensor subclasses use. Importing it would be a cycle."""

    write_backs: WriteBacks
    before_use: Callable[[], None] | None

    def __contains__(self, slot: Slot) -> bool: ...
    def using(self, slot: Slot) -> AbstractContextManager[None]: ...
    def store(self, slot: Slot) -> None: ...
    def keep_address(self, tensor: Tensor) -> None: ...


class Edits(Protocol):
    """The part of ``WeightEdits`` that tensor subclasses use. Importing it would be a cycle."""

    in_state_dict: bool

    @property
    def loans(self) -> Lender: ...
    def expose(self, chunk: Chunk) -> None: ...
    def after_operation(self, slot: Slot, *, by_pointer: bool, rebinds: bool) -> None: ...
    def store_master(self, slot: Slot) -> None: ...


class Fetcher(Protocol):
    """The part of ``ParamFetcher`` that tensor subclasses use. Importing it would be a cycle."""

    call_stack: CallStack

    @property
    def edits(self) -> Edits: ...
    def acquire(self, chunk: Chunk) -> None: ...
    def acquire_for_lookup(self, chunk: Chunk) -> None: ...
    def pin(self, chunk: Chunk) -> None: ...
    def unpin(self, chunk: Chunk) -> None: ...
    def hold_for_pointer(self, chunk: Chunk) -> None: ...
    def forget_pointers(self) -> None: ...
    def restore_class(self, slot: Slot) -> None: ...


by_param: dict[int, Slot] = {}  # by the id of a parameter, and of its working weight
by_storage: dict[int, Slot] = {}
fetchers: dict[Slot, weakref.ref[Fetcher]] = {}
# Models on several ranks, with the ids of the parameters that were left rank-local on purpose.
sharded = weakref.WeakKeyDictionary[nn.Module, set[int]]()

_DROPPED = (
    "This parameter's values went away with its prepared model. Keep the model alive, or take "
    "model.state_dict() before dropping it."
)


def slot_of(param: object) -> Slot:
    """Return the slot of a parameter or working weight. Raise if its model was dropped."""
    if (slot := by_param.get(id(param))) is None:
        raise OverbrimError(_DROPPED)
    return slot


def fetcher_of(slot: Slot) -> Fetcher:
    """Return the ``ParamFetcher`` of a slot's model. Raise if the model was dropped."""
    if slot not in fetchers or (fetcher := fetchers[slot]()) is None:
        raise OverbrimError(_DROPPED)
    return fetcher


def live_fetchers() -> list[Fetcher]:
    """Return the fetcher of every prepared model that is still alive."""
    return [fetcher for each in set(fetchers.values()) if (fetcher := each()) is not None]


def attach_buffer(chunk: Chunk, buffer: Tensor) -> None:
    """Give a chunk a new device buffer, and keep ``by_storage`` in step with it."""
    forget_storages(chunk)
    chunk.attach(buffer)
    if not chunk.resident:
        add_storages(chunk)


def add_storages(chunk: Chunk) -> None:
    """Enter a streamed chunk's storages in ``by_storage``, so that views of them are recognized."""
    for slot, storage in chunk.storages.items():
        by_storage[internals.storage_id(storage)] = slot


def forget_storages(chunk: Chunk) -> None:
    """Remove a chunk's storages from ``by_storage``, before their ids can be reused."""
    for storage in chunk.storages.values():
        by_storage.pop(internals.storage_id(storage), None)
