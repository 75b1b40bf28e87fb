"""Keep whole weights on the device while they are used: fetch, prefetch and evict.

A buffer is never taken from under a tensor. Eviction only repoints the parameters, and skips
any chunk that something else still points into.
"""

from __future__ import annotations

import math
import os
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from torch import Tensor

from overbrim.chunks.chunk import Chunk, Presence, Slot, placeholder
from overbrim.chunks.transfers import Transfers
from overbrim.distributed.agreement import ChunkOp, OpKind
from overbrim.distributed.communicator import CommRequest, Communicator
from overbrim.engine.params import adoption, registry
from overbrim.engine.params.call_stack import CallStack
from overbrim.engine.params.edit_tracker import EditTracker
from overbrim.engine.params.fetch_on_use import disable_fetch_on_use, enable_fetch_on_use
from overbrim.errors import Unsupported
from overbrim.memory.arrays import in_memory
from overbrim.memory.buffer_pool import BufferPool
from overbrim.platform.devices import Event
from overbrim.platform.torch_private import internals
from overbrim.profiling.order import UsageOrder
from overbrim.profiling.timeline import Timeline

_POINTERS_IN_ONE_KERNEL = 6


class ParamFetcher:
    """Owns each chunk's whole copy on the device.

    The user's thread calls it in forward and autograd's in backward, never both at once. Uploads
    and all-gathers run on side streams, and the compute stream waits for a chunk's event before the
    chunk becomes ``PRESENT``. Between calls, a parameter is a ``FetchOnUse`` exactly if
    ``fetches_on_use`` says so, and a pinned chunk is never evicted.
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
    ) -> None:
        self._chunks, self._buffer_pool, self._timeline = chunks, buffer_pool, timeline
        self._transfers, self._communicator = transfers, communicator
        self._edits, self.window_bytes = edits, window_bytes
        self._device = buffer_pool.tiers.device
        self._pid = os.getpid()
        self._reorder()
        self._placeholders = {c.dtype: placeholder(c.dtype, self._device.where) for c in chunks}
        self._window: dict[Chunk, None] = {}  # streamed chunks with a buffer, oldest use first
        self._arriving: dict[Chunk, CommRequest] = {}
        self._outdated: dict[Chunk, None] = {}  # resident chunks that await their update
        # Streamed ones that await it in a buffer, which compute has not used since the event.
        self._awaiting_update: dict[Chunk, Event] = {}
        self._viewed: dict[Chunk, None] = {}  # outdated ones that the program has a view of
        self._pins: Counter[Chunk] = Counter()
        self._plain_pins: Counter[Chunk] = Counter()
        # A raw pointer keeps nothing alive, and its kernel may not have been launched yet.
        self._pointed_at: deque[Chunk] = deque(maxlen=_POINTERS_IN_ONE_KERNEL)
        # Lately looked up by name, perhaps for C++ code that cannot fetch. These are evicted last.
        self._looked_up: deque[Chunk] = deque(maxlen=_POINTERS_IN_ONE_KERNEL)
        self.call_stack = CallStack()
        self.in_state_dict = False  # state_dict is walking the parameters

        for chunk in chunks:
            for slot in chunk.slots:
                registry.by_param[id(slot.param)] = slot
                registry.fetchers[slot] = weakref.ref(self)
                slot.refuse_swaps()
            self._set_class(chunk)
            self.track_edits(chunk)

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

    def pin(self, chunk: Chunk, *, plain: bool = False, may_edit_unseen: bool = True) -> None:
        """``plain`` also makes the parameters ordinary ones, for compiled code."""
        self.acquire(chunk)
        self._pins[chunk] += 1
        if plain:
            self._plain_pins[chunk] += 1
            self._set_class(chunk)
            # A quantized chunk's fingerprint would make its eviction wait for the GPU.
            if may_edit_unseen and not chunk.quantized:
                self.expose(chunk)

    def unpin(self, chunk: Chunk, *, plain: bool = False) -> None:
        self._pins[chunk] -= 1
        if plain:
            self._plain_pins[chunk] -= 1
            self._set_class(chunk)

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

    def looked_up(self, chunk: Chunk) -> None:
        if self._pins[chunk] <= 0 and (self.call_stack or internals.backward_id() >= 0):
            self.acquire(chunk)
            self._looked_up.append(chunk)

    def forget_pointers(self) -> None:
        self._pointed_at.clear()
        self._looked_up.clear()

    def fetches_on_use(self, chunk: Chunk) -> bool:
        """Streamed weights stay ``FetchOnUse`` while present, so that autograd never keeps them."""
        present = chunk.presence is Presence.PRESENT
        return not (present and (chunk.resident or self._plain_pins[chunk] > 0))

    def _set_class(self, chunk: Chunk) -> None:
        set_class = enable_fetch_on_use if self.fetches_on_use(chunk) else disable_fetch_on_use
        for slot in chunk.slots:
            set_class(slot.param)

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
            chunk.unbind(self._placeholders[chunk.dtype])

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

    def collect_edits_of(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            chunk = slot.chunk
            if chunk.presence is not Presence.PRESENT:
                continue
            if slot in chunk.adopted or not (
                chunk.is_bound(slot) and self._edits.is_unedited(slot)
            ):
                self.collect_edits([chunk])
                self._edits.track_slots(chunk)

    def _rebind(self, chunk: Chunk, rebound: list[Slot]) -> None:
        if chunk.quantized:
            self._edits.refuse(chunk, rebound[0].name)
        for slot in rebound:
            slot.check_unchanged()
        adoption.adopt(chunk, rebound)
        # The old memory is someone's backup, or holds what is about to be copied into it.
        if any(map(chunk.is_aliased, rebound)) or adoption.is_in_own_buffer(chunk):
            assert chunk.buffer is not None
            held_once, buffer = chunk.held_once, chunk.buffer.clone()
            for slot in (slot for slot in chunk.slots if slot not in rebound):
                if slot not in chunk.adopted and chunk.is_aliased(slot):
                    chunk.adopted[slot] = slot.param.data  # Its views must go on following it.
            for slot, values in chunk.adopted.items():
                slot.within(buffer).copy_(values)
            if held_once:
                chunk.shard.weights = buffer
            self._attach(chunk, buffer)
            chunk.bind()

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

    def start_streaming(self, chunk: Chunk) -> None:
        chunk.resident = False
        self._outdated.pop(chunk, None)
        self._add_to_window(chunk)
        self._reorder()
        self.track_edits(chunk)
        self._edits.expose(chunk)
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
