"""Carry the user's edits of weights, by whichever route they come, to the stored masters.

There are three routes. An edit of a working weight is found by ``EditTracker``, an edit of a lent
master by ``Loans``, and an edit of a ``state_dict()`` value by ``StateValues``.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from overbrim.chunks.chunk import Chunk, Presence, Slot
from overbrim.engine.edits import adoption
from overbrim.engine.edits.edit_tracker import EditTracker
from overbrim.engine.edits.loans import Loans
from overbrim.engine.edits.state_values import StateValues
from overbrim.engine.weights import registry
from overbrim.engine.weights.saved_weights import keep_saved_views
from overbrim.engine.weights.working_weights import link
from overbrim.memory.arrays import Array, read, write
from overbrim.platform.torch_private import autograd, internals


class WeightEdits:
    """One model's edits. The ``ParamFetcher`` calls it when a chunk arrives or is evicted.

    The user's thread calls it in forward and autograd's in backward, never both at once. Its copies
    run on the compute stream. ``undoable`` means that no step follows at once, so the user may yet
    restore the old values, and the exact masters are kept for that.
    """

    def __init__(self, tracker: EditTracker, loans: Loans, state_values: StateValues) -> None:
        self.tracker, self.loans, self._state_values = tracker, loans, state_values
        self.in_state_dict = False  # True while torch's state_dict walks a module's parameters

    def store_master(self, slot: Slot) -> None:
        """Store what the user wrote to a slot's lent master, or to its ``state_dict()`` value."""
        self._state_values.push_exposed(slot)
        self.loans.store(slot)

    # --- Tracking the working weights ---

    def expose(self, chunk: Chunk) -> None:
        """Fingerprint a chunk, because the user may now write to it without bumping a version."""
        with internals.plain_torch():
            self.tracker.expose(chunk)

    def after_operation(self, slot: Slot, *, by_pointer: bool, rebinds: bool) -> None:
        """Follow up a torch function that used a ``FetchOnUse`` weight.

        Raise if it edited a quantized weight. Fingerprint a streamed chunk if it returned a raw
        pointer or a view, through which later writes would go unseen.
        """
        chunk = slot.chunk
        if chunk.quantized and (rebinds or self.tracker.has_new_version(chunk)):
            with internals.plain_torch():
                self.collect([chunk])  # This undoes the edit and raises.
        if not chunk.resident and (by_pointer or chunk.is_aliased(slot)):
            self.expose(chunk)

    def retrack(self, chunk: Chunk) -> None:
        """Take a present chunk's current values as unedited, and fingerprint them."""
        if chunk.presence is Presence.PRESENT:
            self.tracker.track(chunk)
            self.tracker.expose(chunk)

    def restart_in_place(self, chunk: Chunk) -> None:
        """Follow a write to stored weights that are also the chunk's working weights."""
        if chunk.adopted:
            chunk.bind()  # This copies the new values into the tensors of ``p.data = x``.
        self.tracker.track(chunk)

    def apply_unmerged(self, chunk: Chunk) -> None:
        """Copy this rank's unmerged master edits over working weights that have just arrived."""
        # With ``chunk.edited``, the weights came from that copy, which has those edits already.
        for slot in chunk.slots if chunk.edited is None else ():
            if slot.edited is not None:
                _copy_edit(slot, chunk.buffer)

    # --- Collecting edits of the working weights ---

    def collect(
        self, chunks: Iterable[Chunk], *, evicting: bool = False, undoable: bool = True
    ) -> None:
        """Find and save the user's edits of these chunks' working weights, if they are present.

        That covers in-place writes and ``p.data = x``. ``evicting`` says that the buffer is about
        to be freed. An edit of a quantized chunk is undone, and raises.
        """
        present = [chunk for chunk in chunks if chunk.presence is Presence.PRESENT]
        for chunk in present:
            if rebound := [slot for slot in chunk.slots if not chunk.is_bound(slot)]:
                self._take_assigned_data(chunk, rebound)
            if chunk.adopted:
                adoption.copy_to_buffer(chunk)
                self.tracker.mark_edited(chunk)
        self.tracker.collect(present, evicting=evicting, undoable=undoable)

    def collect_slot(self, slot: Slot) -> None:
        """Collect the edits of a slot's chunk, unless the slot is known to be unedited.

        Per-slot fingerprints make a loop over all of a chunk's parameters cost one pass in total.
        """
        chunk = slot.chunk
        if chunk.presence is not Presence.PRESENT:
            return
        if slot in chunk.adopted or not (chunk.is_bound(slot) and self.tracker.is_unedited(slot)):
            self.collect([chunk])
            self.tracker.track_slots(chunk)

    def collect_before_writing(self, slots: Sequence[Slot], *, undoable: bool = True) -> None:
        """Collect the edits that a write to these slots' masters would otherwise lose.

        The write makes the whole chunk stale, so the whole chunk is collected. If the buffer is the
        master itself, only an assignment to ``.data`` needs collecting.
        """
        for chunk in dict.fromkeys(slot.chunk for slot in slots):
            if chunk.adopted or not self.tracker.edits_in_place(chunk):
                self.collect([chunk], undoable=undoable)
        for slot in slots:
            if self.tracker.edits_in_place(slot.chunk):
                self.collect_slot(slot)

    def _take_assigned_data(self, chunk: Chunk, rebound: list[Slot]) -> None:
        """Record the tensors that the user assigned with ``p.data = x`` to the ``rebound`` slots.

        Raise if the chunk is quantized, or if a tensor has another shape, dtype or device.
        """
        if chunk.quantized:
            self.tracker.refuse(chunk, rebound[0].name)
        for slot in rebound:
            slot.check_unchanged()
        for slot in rebound:
            old_memory = chunk.adopted[slot] if slot in chunk.adopted else chunk.values(slot)
            self._state_values.rebound(slot, old_memory)
        adoption.record_assigned(chunk, rebound)
        # Leave the old buffer alone if the user holds a view of it as a backup, or if an assigned
        # tensor lies in it and would be overwritten.
        if any(map(chunk.is_aliased, rebound)) or adoption.is_in_own_buffer(chunk):
            self._move_to_new_buffer(chunk)

    def _move_to_new_buffer(self, chunk: Chunk) -> None:
        """Point a chunk's weights at a copy of its buffer, and leave the old one to its views.

        An unsplit parameter that was not reassigned stays on the old memory while it has views.
        """
        assert chunk.buffer is not None
        held_once, buffer = chunk.held_once, chunk.buffer.clone()
        for slot in chunk.slots:
            if not (slot in chunk.adopted or slot.is_split) and chunk.is_aliased(slot):
                chunk.adopted[slot] = slot.working.data  # Its views must keep following it.
        for slot, values in chunk.adopted.items():
            slot.within(buffer).copy_(values)
        if held_once:
            chunk.shard.weights = buffer
        registry.attach_buffer(chunk, buffer)
        chunk.bind()

    def preserve_saved_values(self, slot: Slot) -> None:
        """Before a master is edited, let live graphs keep the old values, as under autocast.

        If anything still views the working weight, the chunk moves to a new buffer.
        """
        keep_saved_views(slot)
        chunk = slot.chunk
        if chunk.presence is not Presence.PRESENT:
            return
        # Relinking leaves a graph with the old tensor, which is then an alias. Relink all slots at
        # once, so that editing the whole chunk copies its buffer only once.
        for each in chunk.slots:
            if autograd.is_saved(each.working) and each.is_rounded_matrix:
                link(each)
        if chunk.is_aliased(slot):
            self.collect([chunk])
            self._move_to_new_buffer(chunk)

    def show_edit(self, slot: Slot) -> None:
        """Copy the unmerged ``slot.edited`` into this rank's working weights.

        The chunk's own edits must have been collected, and no upload may be reading
        ``chunk.edited``.
        """
        chunk = slot.chunk
        if chunk.edited is not None:
            _copy_edit(slot, chunk.edited)
        if chunk.presence is Presence.PRESENT:
            _copy_edit(slot, chunk.buffer)
        self.retrack(chunk)


def _copy_edit(slot: Slot, whole_chunk: Array | None) -> None:
    """Round ``slot.edited`` to the working dtype, and write it to its place in ``whole_chunk``."""
    assert slot.edited is not None and whole_chunk is not None
    write(whole_chunk, slot.in_chunk, slot.chunk.shard.format.from_master(read(slot.edited))[0])
