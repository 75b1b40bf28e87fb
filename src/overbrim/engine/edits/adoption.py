"""``p.data = x`` and ``p.set_(x)``: the parameter shares ``x``'s memory while anyone has ``x``."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.engine.weights.overlap import describe_overlap, overlapping_pairs
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import internals

# Slices of one vector may be adopted by many chunks, and none of those counts as the program.
_adopting = weakref.WeakSet[Chunk]()


def record_assigned(chunk: Chunk, slots: Sequence[Slot]) -> None:
    """These parameters point at other memory than they were bound to."""
    for slot in slots:
        chunk.adopted.pop(slot, None)
        values = slot.working.data
        # An expanded tensor cannot be written to, and plain PyTorch could not step it either.
        if 0 in values.stride():
            values = values.clone()
            slot.working.data = values
        chunk.adopted[slot] = values
    _adopting.add(chunk)


def is_in_own_buffer(chunk: Chunk) -> bool:
    """Is an adopted tensor in the chunk's own buffer, as after ``p.t_()`` or a swap?"""
    own = {internals.storage_id(storage) for storage in chunk.storages.values()}
    return any(internals.storage_id_of(values) in own for values in chunk.adopted.values())


def copy_to_buffer(chunk: Chunk) -> None:
    """Copy the adopted tensors into the buffer, and let go of those that nothing else uses."""
    assert chunk.buffer is not None
    ours, adopted = Counter[int | None](), {}
    for each in _adopting:
        for slot, values in each.adopted.items():
            ours.update(map(internals.storage_id_of, (values, slot.working)))
            adopted[slot] = values
    shared = {
        slot: internals.storage_users(values.untyped_storage())
        > ours[internals.storage_id_of(values)]
        for slot, values in chunk.adopted.items()
    }
    if not all(shared.values()):  # Two parameters on the same memory must not come apart.
        pairs = overlapping_pairs(adopted, internals.storage_id_of)
        shared |= {slot: True for pair in pairs for slot in pair if slot in shared}
    for slot, values in chunk.adopted.items():
        slot.within(chunk.buffer).copy_(values)
    if not all(shared.values()):
        chunk.adopted = {slot: x for slot, x in chunk.adopted.items() if shared[slot]}
        chunk.bind()


def refuse_overlap(chunks: Collection[Chunk], lent: Iterable[Slot]) -> None:
    """Before these are updated. Plain PyTorch would make both updates, and here one would win."""
    adopted = {slot: x for chunk in chunks for slot, x in chunk.adopted.items()}
    adopted |= {slot: slot.param for slot in lent if slot.chunk in chunks}
    if not adopted:
        return
    bound = {
        internals.storage_id(storage): slot
        for chunk in chunks
        for slot, storage in chunk.storages.items()
    }
    pairs = list(overlapping_pairs(adopted, internals.storage_id_of))
    for slot, values in adopted.items():
        if values.numel() and (key := internals.storage_id_of(values)) in bound:
            pairs.append((bound[key], slot))
    for first, second in pairs:
        if not (first.is_split and second.is_split):  # Those take turns.
            raise Unsupported(describe_overlap(first.name, second.name))
