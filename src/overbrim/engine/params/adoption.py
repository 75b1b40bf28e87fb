"""``p.data = x`` and ``p.set_(x)``: the parameter shares ``x``'s memory while anyone has ``x``."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.platform.torch_private import internals

# Slices of one vector may be adopted by many chunks, and none of those counts as the program.
_adopting = weakref.WeakSet[Chunk]()


def adopt(chunk: Chunk, slots: Sequence[Slot]) -> None:
    """These parameters point at other memory than they were bound to."""
    own = {internals.storage_id(storage) for storage in chunk.storages.values()}
    for slot in slots:
        chunk.adopted.pop(slot, None)
        values = slot.param.data
        # An expanded tensor cannot be written to, and plain PyTorch could not step it either.
        if internals.storage_id_of(values) in own or 0 in values.stride():
            values = values.clone()
            slot.param.data = values
        chunk.adopted[slot] = values
    _adopting.add(chunk)


def store(chunk: Chunk) -> None:
    """Copy the adopted tensors into the buffer, and let go of those that nothing else uses."""
    assert chunk.buffer is not None
    ours = Counter[int | None]()
    for each in _adopting:
        for slot, values in each.adopted.items():
            ours.update(map(internals.storage_id_of, (values, slot.param)))
    shared = {
        slot: internals.storage_users(values.untyped_storage())
        > ours[internals.storage_id_of(values)]
        for slot, values in chunk.adopted.items()
    }
    for slot, values in chunk.adopted.items():
        slot.within(chunk.buffer).copy_(values)
    if not all(shared.values()):
        chunk.adopted = {slot: x for slot, x in chunk.adopted.items() if shared[slot]}
        chunk.bind()
