"""The table of quantized weights that have adapters merged. See Note [merging without a write]."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.errors import Unsupported


class Merges(Protocol):
    """What tensor subclasses and checkpoints use of one module's merges."""

    def is_merged(self, slot: Slot) -> bool: ...
    def reader(self, slot: Slot) -> Callable[[torch.dtype], Tensor]: ...
    def suspended(self) -> AbstractContextManager[None]: ...


by_slot = weakref.WeakValueDictionary[Slot, Merges]()


@contextmanager
def suspended(slots: Iterable[Slot]) -> Iterator[None]:
    """Inside, the layers of these weights look unmerged, and apply what was merged into them."""
    with ExitStack() as stack:
        for slot in filter(by_slot.__contains__, slots):
            stack.enter_context(by_slot[slot].suspended())
        yield


def refuse_while_merged(slots: Iterable[Slot], call: str) -> None:
    """Raise if any of these weights is merged, since ``call`` would go by the stored blocks."""
    for slot in filter(by_slot.__contains__, slots):
        raise Unsupported(
            f"An adapter is merged into {slot.name}, which is quantized, and {call} would leave "
            "that merge out. Call unmerge_adapter() first."
        )
