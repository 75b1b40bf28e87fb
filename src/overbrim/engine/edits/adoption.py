"""Support ``p.data = x`` and ``p.set_(x)`` on a working weight.

The chunk *adopts* ``x``: the parameter shares the memory of ``x`` for as long as the user has
another reference to it, and the chunk's buffer is kept equal to it.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.engine.weights.overlap import describe_overlap, overlapping_pairs
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import internals

# Chunks that have adopted tensors. Several may hold slices of one vector, and those references must
# not count as the user's.
_adopting = weakref.WeakSet[Chunk]()


def record_assigned(chunk: Chunk, slots: Sequence[Slot]) -> None:
    """Record in ``chunk.adopted`` the tensors that these parameters now point at."""
    for slot in slots:
        chunk.adopted.pop(slot, None)
        values = slot.working.data
        # Clone an expanded tensor: it cannot be written to, in plain PyTorch either.
        if 0 in values.stride():
            values = values.clone()
            slot.working.data = values
        chunk.adopted[slot] = values
    _adopting.add(chunk)


def is_in_own_buffer(chunk: Chunk) -> bool:
    """Return whether an adopted tensor lies in the chunk's buffer, as after ``t_()`` or a swap."""
    own = {internals.storage_id(storage) for storage in chunk.storages.values()}
    return any(internals.storage_id_of(values) in own for values in chunk.adopted.values())


def copy_to_buffer(chunk: Chunk) -> None:
    """Copy a chunk's adopted tensors into its buffer, and drop those that the user has dropped.

    Their parameters then point at the buffer again.
    """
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
    # Keep tensors that overlap another parameter's, so the two stay tied.
    if not all(shared.values()):
        pairs = overlapping_pairs(adopted, internals.storage_id_of)
        shared |= {slot: True for pair in pairs for slot in pair if slot in shared}
    for slot, values in chunk.adopted.items():
        slot.within(chunk.buffer).copy_(values)
    if not all(shared.values()):
        chunk.adopted = {slot: x for slot, x in chunk.adopted.items() if shared[slot]}
        chunk.bind()


def refuse_overlap(chunks: Collection[Chunk], lent: Iterable[Slot]) -> None:
    """Before a step, raise if ``p.data = x`` has put two of the parameters on the same memory.

    Plain PyTorch would apply both updates, and here one would overwrite the other. ``lent`` lists
    the slots with a loan.
    """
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
        if not (first.is_split and second.is_split):  # See ``Loans.in_turns``.
            raise Unsupported(describe_overlap(first.name, second.name))
