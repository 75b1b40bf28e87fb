"""Find the engine behind a parameter or a storage.

torch calls ``__torch_function__`` and saved-tensor hooks with nothing but tensors, so the way back
needs a table. It holds engines weakly, and nothing is stuck on the parameters.
"""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.engine.edits.write_backs import WriteBacks
from overbrim.engine.weights.call_stack import CallStack
from overbrim.errors import OverbrimError


class Lender(Protocol):
    """What parameters need of the ``Loans``."""

    write_backs: WriteBacks

    def __contains__(self, slot: Slot) -> bool: ...
    def using(self, slot: Slot) -> AbstractContextManager[None]: ...
    def store(self, slot: Slot) -> None: ...
    def keep_address(self, tensor: Tensor) -> None: ...


class Fetcher(Protocol):
    """What hooks and parameters need of a ``ParamFetcher``."""

    in_state_dict: bool
    call_stack: CallStack
    loans: Lender

    def acquire(self, chunk: Chunk) -> None: ...
    def pin(self, chunk: Chunk) -> None: ...
    def unpin(self, chunk: Chunk) -> None: ...
    def expose(self, chunk: Chunk) -> None: ...
    def touched(self, slot: Slot, *, by_pointer: bool, rebinds: bool) -> None: ...
    def store_edits(self, slot: Slot) -> None: ...
    def looked_up(self, slot: Slot) -> None: ...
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
    if (slot := by_param.get(id(param))) is None:
        raise OverbrimError(_DROPPED)
    return slot


def fetcher_of(slot: Slot) -> Fetcher:
    if slot not in fetchers or (fetcher := fetchers[slot]()) is None:
        raise OverbrimError(_DROPPED)
    return fetcher


def live_fetchers() -> list[Fetcher]:
    return [fetcher for each in set(fetchers.values()) if (fetcher := each()) is not None]
