"""Keep whole weights on the device while they are used: fetch, prefetch and evict.

A buffer is never taken from under a tensor. Eviction only repoints the parameters, and skips
any chunk that something else still points into.
"""

from __future__ import annotations

import math
import os
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from torch import Tensor

from overbrim.chunks.chunk import Chunk, Presence, Slot
from overbrim.chunks.transfers import Transfers
from overbrim.distributed.agreement import ChunkOp, OpKind
from overbrim.distributed.communicator import CommRequest, Communicator
from overbrim.engine.edits import adoption
from overbrim.engine.edits.edit_tracker import EditTracker
from overbrim.engine.edits.master_param import MasterParam
from overbrim.engine.edits.state_values import StateValues
from overbrim.engine.timeline import Timeline
from overbrim.engine.weights import registry
from overbrim.engine.weights.call_stack import CallStack
from overbrim.engine.weights.fetch_on_use import FetchOnUse, WorkingWeight
from overbrim.engine.weights.managed import POINTERS_IN_ONE_KERNEL, set_class
from overbrim.engine.weights.saved_weights import keep_saved_views
from overbrim.engine.weights.usage_order import UsageOrder
from overbrim.engine.weights.working_weights import WatchedWeight, link
from overbrim.errors import Unsupported
from overbrim.memory.arrays import Array, in_memory, read, write
from overbrim.memory.buffer_pool import BufferPool
from overbrim.platform.devices import Event
from overbrim.platform.torch_private import autograd, internals


class ParamFetcher:
    """Owns each chunk's whole copy on the device.

    The user's thread calls it in forward and autograd's in backward, never both at once. Uploads
    and all-gathers run on side streams, and the compute stream waits for a chunk's event before the
    chunk becomes ``PRESENT``. Between calls, each working weight has the class that
    ``restore_class`` gives it, and a pinned chunk is never evicted.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        buffer_pool: BufferPool,
        transfers: Transfers,
        communicator: Communicator,
        edits: EditTracker,
        timeline: Timeline,
        window_bytes: int,
        loans: registry.Lender,
        mirrors: StateValues,
    ) -> None:
        self.loans, self._mirrors = loans, mirrors
        self._chunks, self._buffer_pool, self._timeline = chunks, buffer_pool, timeline
        self._transfers, self._communicator = transfers, communicator
        self._edits, self.window_bytes = edits, window_bytes
        self._device = buffer_pool.tiers.device
        self._pid = os.getpid()
        self._reorder()
        self._window: dict[Chunk, None] = {}  # streamed chunks with a buffer, oldest use first
        self._arriving: dict[Chunk, CommRequest] = {}
        self._outdated: dict[Chunk, None] = {}  # resident chunks that await their update
        # Streamed ones that await it in a buffer, which compute has not used since the event.
        self._awaiting_update: dict[Chunk, Event] = {}
        self._viewed: dict[Chunk, None] = {}  # outdated ones that the program has a view of
        self._pins: Counter[Chunk] = Counter()
        self._plain_classes = defaultdict[Slot, list[type[WatchedWeight] | None]](list)  # by pin
        # A raw pointer keeps nothing alive, and its kernel may not have been launched yet.
        self._pointed_at: deque[Chunk] = deque(maxlen=POINTERS_IN_ONE_KERNEL)
        # Lately looked up by name, perhaps for C++ code that cannot fetch. These are evicted last.
        self._looked_up: deque[Chunk] = deque(maxlen=POINTERS_IN_ONE_KERNEL)
        self.call_stack = CallStack()
        self.in_state_dict = False  # state_dict is walking the parameters

        for chunk in chunks:
            for slot in chunk.slots:
                self.register(slot)
            self.track_edits(chunk)

    def register(self, slot: Slot) -> None:
        registry.by_param[id(slot.param)] = registry.by_param[id(slot.working)] = slot
        registry.fetchers[slot] = weakref.ref(self)
        slot.refuse_swaps()
        if slot.is_split:
            set_class(slot.param, MasterParam)
        self.restore_class(slot)

    def _reorder(self) -> None:
        self._order = UsageOrder([chunk.index for chunk in self._chunks if not chunk.resident])
        self.has_streamed_chunks = any(not chunk.resident for chunk in self._chunks)

    # --- Use ---

    def acquire(self, chunk: Chunk) -> None:
        """Make a chunk present for the current stream, and look ahead."""
        if chunk.resident and chunk.presence is Presence.PRESENT:
            return
        with internals.plain_torch():
            self._pins[chunk] += 1
            try:
                self._make_present(chunk)
            finally:
                self._pins[chunk] -= 1

    def pin(self, chunk: Chunk) -> None:
        self.acquire(chunk)
        self._pins[chunk] += 1

    def unpin(self, chunk: Chunk) -> None:
        self._pins[chunk] -= 1

    def pin_plain(self, slots: Sequence[Slot], until: ExitStack, *, may_edit_unseen: bool) -> None:
        """Pin these slots' chunks, and make their working weights plain, for compiled code."""
        for slot in slots:  # Before any is pinned: storing an edit outdates its chunk.
            self.loans.store(slot)
        for chunk in dict.fromkeys(slot.chunk for slot in slots):
            self.pin(chunk)
            until.callback(self.unpin, chunk)
            # A quantized chunk's fingerprint would make its eviction wait for the GPU.
            if may_edit_unseen and not chunk.quantized:
                self.expose(chunk)
        for slot in slots:
            watched = may_edit_unseen and slot.is_split
            self._plain_classes[slot].append(WatchedWeight if watched else None)
            self.restore_class(slot)
        until.callback(self._unpin_plain, slots)

    def _unpin_plain(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            self._plain_classes[slot].pop()
            self.restore_class(slot)

    def expose(self, chunk: Chunk) -> None:
        with internals.plain_torch():
            self._edits.expose(chunk)

    def touched(self, slot: Slot, *, by_pointer: bool, rebinds: bool) -> None:
        """After an operation on a ``FetchOnUse``: did it hand out a way to the weight's memory?"""
        chunk = slot.chunk
        if chunk.quantized and (rebinds or self._edits.has_new_version(chunk)):
            with internals.plain_torch():
                self.collect_edits([chunk])  # It refuses them.
        if not chunk.resident and (by_pointer or chunk.is_aliased(slot)):
            self.expose(chunk)
            if by_pointer and chunk not in self._pointed_at:
                self._pointed_at.append(chunk)

    def store_edits(self, slot: Slot) -> None:
        """Store what the program wrote to this master, or to its value in a state dict."""
        self._mirrors.push_exposed(slot)
        self.loans.store(slot)

    def looked_up(self, slot: Slot) -> None:
        """In forward or backward, ``module.weight`` may go to C++ code, which cannot fetch."""
        self.store_edits(slot)
        chunk = slot.chunk
        if self._pins[chunk] <= 0 and not (chunk.resident and chunk.presence is Presence.PRESENT):
            self.acquire(chunk)
            self._looked_up.append(chunk)
        elif chunk.presence is not Presence.PRESENT:
            self.acquire(chunk)

    def forget_pointers(self) -> None:
        self._pointed_at.clear()
        self._looked_up.clear()

    def restore_class(self, slot: Slot) -> None:
        """Streamed weights stay ``FetchOnUse`` while present, so that autograd never keeps them."""
        chunk, pinned = slot.chunk, self._plain_classes.get(slot)
        needs_no_fetch = pinned or (chunk.resident and not slot.is_split)
        if needs_no_fetch and chunk.presence is Presence.PRESENT:
            set_class(slot.working, pinned[-1] if pinned else None)
        else:
            set_class(slot.working, WorkingWeight if slot.is_split else FetchOnUse)

    def _set_class(self, chunk: Chunk) -> None:
        for slot in chunk.slots:
            self.restore_class(slot)

    # --- Fetching ---

    def _make_present(self, chunk: Chunk) -> None:
        if os.getpid() != self._pid:
            raise Unsupported(
                "A forked process, such as a DataLoader worker, cannot use a prepared model's "
                "streamed weights. Run the model in the process that prepared it."
            )
        moved_on = False
        if not chunk.resident:
            moved_on = self._order.use(chunk.index, internals.backward_id() >= 0)
        if chunk.presence is Presence.ABSENT:
            while not self._window_has_room(chunk) and self.evict_one():
                pass
            self._attach(chunk, self._buffer_pool.borrow(chunk.buffer_numel, chunk.dtype, chunk))
        if chunk.presence is Presence.STALE:
            self._fetch(chunk)
        if not chunk.resident:
            self._window[chunk] = self._window.pop(chunk)
        if moved_on:
            self._prefetch()
        self._refresh_updated()
        if chunk.presence is Presence.ARRIVING:
            self._arrive(chunk)

    def _arrive(self, chunk: Chunk) -> None:
        self._await(chunk)
        chunk.dequantize()
        for slot in chunk.slots if chunk.edited is None else ():
            if slot.edited is not None:
                _copy_edit(slot, chunk.buffer)
        chunk.bind()
        chunk.move_to(Presence.PRESENT)
        self._edits.track(chunk)
        self._set_class(chunk)

    def _attach(self, chunk: Chunk, buffer: Tensor) -> None:
        self._forget_storages(chunk)
        chunk.attach(buffer)
        if chunk.presence is Presence.ABSENT:
            chunk.move_to(Presence.STALE)
        if not chunk.resident:
            self._add_to_window(chunk)

    def _add_to_window(self, chunk: Chunk) -> None:
        self._window[chunk] = None
        for slot, storage in chunk.storages.items():
            registry.by_storage[internals.storage_id(storage)] = slot

    def _forget_storages(self, chunk: Chunk) -> None:
        for storage in chunk.storages.values():
            registry.by_storage.pop(internals.storage_id(storage), None)

    def _fetch(self, chunk: Chunk) -> None:
        assert chunk.buffer is not None
        # A resident buffer has lain unused since the barrier that outdated it.
        after = self._awaiting_update.pop(chunk, None) or (
            self._transfers.fence if chunk.resident else self._device.record_event()
        )
        into = chunk.stored_part()
        request = CommRequest(
            ChunkOp(OpKind.GATHER, chunk.index), f"the weights of {chunk}", [into], after
        )
        if chunk.edited is not None:
            request.event = self._transfers.upload(chunk.edited, chunk.buffer, [after])
        elif chunk.group.size == 1:
            with self._timeline.wait("update", chunk):
                chunk.shard.wait_for_update()
            request.event = self._transfers.upload(chunk.shard.weights, into, [after])
        else:
            self._communicator.post(request)
        self._arriving[chunk] = request
        self._outdated.pop(chunk, None)
        chunk.move_to(Presence.ARRIVING)

    def _await(self, chunk: Chunk) -> None:
        with self._timeline.wait("fetch", chunk):
            self._communicator.wait(self._arriving[chunk]).wait()
            self._arriving[chunk].buffers = []

    def _can_fetch_at_once(self, chunk: Chunk) -> bool:
        return chunk.group.size > 1 or chunk.shard.updated()

    def _refresh_updated(self) -> None:
        while self._outdated and self._can_fetch_at_once(chunk := next(iter(self._outdated))):
            self._fetch(chunk)

    def _window_has_room(self, chunk: Chunk) -> bool:
        return sum(c.nbytes for c in self._window) + chunk.nbytes <= self.window_bytes

    def _prefetch(self) -> None:
        upcoming = [self._chunks[index] for index in self._order.upcoming()]
        for position, chunk in enumerate(upcoming):
            if chunk.presence is Presence.ABSENT:
                if not self._make_room(chunk, upcoming[:position]):
                    return
                # Even before its update, so that the upload need not wait for later compute.
                self._attach(chunk, self._buffer_pool.tiers.borrow(chunk.buffer_numel, chunk.dtype))
                self._awaiting_update[chunk] = self._device.record_event()
            if chunk in self._awaiting_update and self._can_fetch_at_once(chunk):
                self._fetch(chunk)

    def _make_room(self, chunk: Chunk, sooner: Sequence[Chunk]) -> bool:
        while not (
            self._window_has_room(chunk) and self._buffer_pool.tiers.on_device.fits(chunk.nbytes)
        ):
            if not self.evict_one(spare={*sooner, *self._unsent(), *self._looked_up}):
                return False
        return True

    def _unsent(self) -> list[Chunk]:
        return [chunk for chunk, request in self._arriving.items() if request.event is None]

    # --- Releasing ---

    def evict_one(self, spare: Iterable[Chunk] = ()) -> bool:
        """Evict the streamed chunk that is needed furthest ahead."""
        kept = {*spare, *self._pointed_at}
        soon = {index: place for place, index in enumerate(self._order.upcoming())}
        soon |= {chunk.index: -1 for chunk in self._looked_up}
        for chunk in sorted(self._window, key=lambda c: -soon.get(c.index, math.inf)):
            if chunk.adopted and self._pins[chunk] <= 0:
                self.collect_edits([chunk], evicting=True)
            if chunk not in kept and self._is_idle(chunk) and not chunk.in_a_graph():
                self.collect_edits([chunk], evicting=True)
                if not self._is_idle(chunk):  # It has just adopted a tensor.
                    continue
                self._outdate(chunk)
                self._release(chunk)
                return True
        return False

    def _is_idle(self, chunk: Chunk) -> bool:
        return self._pins[chunk] <= 0 and not chunk.has_aliases()

    def _outdate(self, chunk: Chunk) -> None:
        self._awaiting_update.pop(chunk, None)
        if chunk.presence is Presence.ARRIVING:
            self._await(chunk)
        bound = chunk.presence is Presence.PRESENT
        if chunk.presence is not Presence.STALE:
            chunk.move_to(Presence.STALE)
        self._edits.forget(chunk)
        self._set_class(chunk)
        if bound:  # Last, so that wherever this stops, no placeholder is taken for an edit.
            chunk.unbind()

    def _release(self, chunk: Chunk) -> None:
        buffer = chunk.buffer
        assert buffer is not None
        self._forget_storages(chunk)
        chunk.detach()
        chunk.move_to(Presence.ABSENT)
        del self._window[chunk]
        self._buffer_pool.tiers.give_back(buffer)

    # --- Changes of the weights ---

    def collect_edits(
        self, chunks: Iterable[Chunk], *, evicting: bool = False, undoable: bool = True
    ) -> None:
        """``undoable``: no step follows at once, so the program may yet put old values back."""
        present = [chunk for chunk in chunks if chunk.presence is Presence.PRESENT]
        for chunk in present:
            if rebound := [slot for slot in chunk.slots if not chunk.is_bound(slot)]:
                self._rebind(chunk, rebound)
            if chunk.adopted:
                adoption.store(chunk)
                self._edits.suspect(chunk)
        self._edits.collect(present, evicting=evicting, undoable=undoable)

    def collect_edits_of(self, slot: Slot) -> None:
        """Asking after each of a chunk's parameters in turn costs one pass over it in all."""
        chunk = slot.chunk
        if chunk.presence is not Presence.PRESENT:
            return
        if slot in chunk.adopted or not (chunk.is_bound(slot) and self._edits.is_unedited(slot)):
            self.collect_edits([chunk])
            self._edits.track_slots(chunk)

    def collect_before_writing(self, slots: Sequence[Slot], *, undoable: bool = True) -> None:
        """These slots' masters may change, which outdates the edits in the rest of their chunks."""
        for chunk in dict.fromkeys(slot.chunk for slot in slots):
            if chunk.adopted or not self._edits.edits_in_place(chunk):
                self.collect_edits([chunk], undoable=undoable)
        for slot in slots:
            if self._edits.edits_in_place(slot.chunk):
                self.collect_edits_of(slot)

    def _rebind(self, chunk: Chunk, rebound: list[Slot]) -> None:
        if chunk.quantized:
            self._edits.refuse(chunk, rebound[0].name)
        for slot in rebound:
            slot.check_unchanged()
        for slot in rebound:
            self._mirrors.rebound(
                slot, chunk.adopted[slot] if slot in chunk.adopted else chunk.values(slot)
            )
        adoption.adopt(chunk, rebound)
        # The old memory is someone's backup, or holds what is about to be copied into it.
        if any(map(chunk.is_aliased, rebound)) or adoption.is_in_own_buffer(chunk):
            self._move_to_new_buffer(chunk)

    def _move_to_new_buffer(self, chunk: Chunk) -> None:
        assert chunk.buffer is not None
        held_once, buffer = chunk.held_once, chunk.buffer.clone()
        for slot in chunk.slots:
            if not (slot in chunk.adopted or slot.is_split) and chunk.is_aliased(slot):
                chunk.adopted[slot] = slot.working.data  # Its views must go on following it.
        for slot, values in chunk.adopted.items():
            slot.within(buffer).copy_(values)
        if held_once:
            chunk.shard.weights = buffer
        self._attach(chunk, buffer)
        chunk.bind()

    def leave_graphs(self, slot: Slot) -> None:
        """A master is about to be edited. As under autocast, live graphs keep the old values."""
        keep_saved_views(slot)
        chunk = slot.chunk
        if chunk.presence is not Presence.PRESENT:
            return
        # A graph that saved a working weight itself keeps the old tensor, which becomes an alias.
        # All at once, so that editing the whole chunk copies its buffer only once.
        for each in chunk.slots:
            if autograd.is_saved(each.working) and each.is_rounded_matrix:
                link(each)
        if chunk.is_aliased(slot):
            self.collect_edits([chunk])
            self._move_to_new_buffer(chunk)

    def show_edit(self, slot: Slot) -> None:
        """Copy ``slot.edited`` to this rank's working weights, whose edits were just collected."""
        chunk = slot.chunk
        if chunk.edited is not None:
            if chunk.presence is Presence.ARRIVING:
                self._arrive(chunk)
            _copy_edit(slot, chunk.edited)
        if chunk.presence is Presence.PRESENT:
            _copy_edit(slot, chunk.buffer)
        self.track_edits(chunk)

    def invalidate(self, chunks: Iterable[Chunk]) -> None:
        """In a barrier: the stored weights of these chunks are changing."""
        for chunk in sorted(chunks, key=lambda chunk: chunk.index):
            if chunk.held_once:
                if chunk.adopted:
                    chunk.bind()
                self._edits.track(chunk)
            elif chunk.presence is not Presence.ABSENT and chunk not in self._outdated:
                self._outdate(chunk)
                if chunk.has_aliases():
                    self._viewed[chunk] = None
                if chunk.resident:
                    self._outdated[chunk] = None
                elif self._is_idle(chunk):
                    self._release(chunk)

    def refresh(self, *, prefetch: bool) -> None:
        """After a barrier. A view that the user holds cannot fetch on use, so fetch for it now."""
        if prefetch:
            self._refresh_updated()
        while self._viewed:
            chunk = next(iter(self._viewed))
            self.acquire(chunk)
            self._edits.expose(chunk)
            del self._viewed[chunk]

    def end_step(self) -> None:
        self._order.step()
        self.forget_pointers()

    # --- Changes of plan. Edits have been collected, and no transfer is running. ---

    def finish_arrivals(self) -> None:
        for chunk in self._chunks:
            if chunk.presence is Presence.ARRIVING:
                self._arrive(chunk)

    def track_edits(self, chunk: Chunk) -> None:
        if chunk.presence is Presence.PRESENT:
            self._edits.track(chunk)
            self._edits.expose(chunk)

    def start_streaming(self, chunk: Chunk) -> None:
        chunk.resident = False
        self._outdated.pop(chunk, None)
        self._add_to_window(chunk)
        self._reorder()
        self.track_edits(chunk)
        self._set_class(chunk)
        self.evict_one()

    def stop_streaming(self, chunk: Chunk) -> None:
        chunk.resident = True
        self._forget_storages(chunk)
        self._window.pop(chunk, None)
        self._awaiting_update.pop(chunk, None)
        self._reorder()
        if chunk.presence is Presence.ABSENT:
            self._attach(
                chunk, self._buffer_pool.tiers.borrow(chunk.numel, chunk.dtype, overdraw=True)
            )
        if chunk.presence is Presence.STALE:
            self._outdated[chunk] = None
        self._set_class(chunk)

    def hold_once(self, chunk: Chunk) -> None:
        """Let the resident copy replace the stored weights, which are on the device too."""
        assert chunk.buffer is not None
        stored = in_memory(chunk.shard.weights)
        if chunk.presence is Presence.STALE:
            chunk.buffer.copy_(stored)
            chunk.move_to(Presence.PRESENT)
            chunk.bind()
            self._outdated.pop(chunk, None)
        self._buffer_pool.tiers.give_back(stored)
        chunk.shard.weights = chunk.buffer
        self.track_edits(chunk)
        self._set_class(chunk)


def _copy_edit(slot: Slot, whole_chunk: Array | None) -> None:
    assert slot.edited is not None and whole_chunk is not None
    write(whole_chunk, slot.in_chunk, slot.chunk.shard.format.from_master(read(slot.edited))[0])
