"""Keep working weights on the device while they are used: fetch, prefetch and evict chunks.

A resident chunk always has a device buffer. Streamed chunks share a *window* of ``window_bytes``.
Memory is never freed under a live tensor: eviction points the parameters at placeholders, and skips
any chunk that another tensor still views.
"""

from __future__ import annotations

import math
import os
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack

from torch import Tensor

from overbrim.chunks.chunk import Chunk, Presence, Slot
from overbrim.chunks.pieces import Piece
from overbrim.chunks.transfers import Transfers
from overbrim.distributed.agreement import ChunkOp, OpKind
from overbrim.distributed.communicator import CommRequest, Communicator
from overbrim.engine.edits.master_param import MasterParam
from overbrim.engine.edits.weight_edits import WeightEdits
from overbrim.engine.timeline import Timeline
from overbrim.engine.weights import registry
from overbrim.engine.weights.call_stack import CallStack
from overbrim.engine.weights.fetch_on_use import FetchOnUse, WorkingWeight
from overbrim.engine.weights.managed import POINTERS_IN_ONE_KERNEL, set_class
from overbrim.engine.weights.usage_order import UsageOrder
from overbrim.engine.weights.working_weights import WatchedWeight
from overbrim.errors import Unsupported
from overbrim.memory.arrays import copy, in_memory
from overbrim.memory.buffer_pool import BufferPool
from overbrim.optim.gpu_assisted_update import GpuAssistedUpdate
from overbrim.platform import signals
from overbrim.platform.devices import Event
from overbrim.platform.torch_private import internals

_POLL_SECONDS = 0.001


class ParamFetcher:
    """Owns each chunk's unsharded buffer on the device.

    The user's thread calls it in forward and autograd's in backward, never both at once. Uploads
    and all-gathers run on side streams, and the compute stream waits for a chunk's event before the
    chunk becomes ``PRESENT``. Between calls, each working weight has the class that
    ``restore_class`` gives it, and a pinned chunk is never evicted.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        pieces: Mapping[Chunk, Sequence[Piece]],
        buffer_pool: BufferPool,
        transfers: Transfers,
        communicator: Communicator,
        edits: WeightEdits,
        timeline: Timeline,
        assist: GpuAssistedUpdate,
        window_bytes: int,
    ) -> None:
        """Register every slot, and start tracking edits of the chunks that are already present."""
        self.chunks, self._buffer_pool, self._timeline = chunks, buffer_pool, timeline
        self._transfers, self._communicator, self._assist = transfers, communicator, assist
        self.edits, self.window_bytes = edits, window_bytes
        self.tiers = buffer_pool.tiers
        self._pieces = pieces
        # The part of the window that is kept free for dequantizing a piece.
        sizes = (each[0].expanded_numel * whole.dtype.itemsize for whole, each in pieces.items())
        self._expanded_bytes = max(sizes, default=0)
        self._pid = os.getpid()
        self.reset_usage_order()
        self._window: dict[Chunk, None] = {}  # streamed chunks with a buffer, oldest use first
        # Streamed chunks and pieces that stay once they are fetched, outside ``window_bytes``.
        self.kept: set[Chunk] = set()
        self._arriving: dict[Chunk, CommRequest] = {}
        self._outdated: dict[Chunk, None] = {}  # stale resident chunks, to be fetched again
        # Streamed chunks that have a buffer but whose fetch waits for their optimizer update. The
        # compute stream has not used the buffer since the event.
        self._awaiting_update: dict[Chunk, Event] = {}
        self._viewed: dict[Chunk, None] = {}  # stale chunks that the user holds a view of
        self._pins: Counter[Chunk] = Counter()
        # For each slot, a stack with the class that each open ``pin_plain`` asked for.
        self._plain_classes = defaultdict[Slot, list[type[WatchedWeight] | None]](list)
        # The last chunks whose ``data_ptr()`` was taken. They are not evicted, because a raw
        # pointer keeps nothing alive and its kernel may not have been launched yet.
        self._pointed_at: deque[Chunk] = deque(maxlen=POINTERS_IN_ONE_KERNEL)
        # The last chunks read as ``module.weight``, perhaps for C++ code. They are evicted last.
        self._looked_up: deque[Chunk] = deque(maxlen=POINTERS_IN_ONE_KERNEL)
        self.call_stack = CallStack()

        for chunk in chunks:
            for slot in chunk.slots:
                self.register(slot)
            self.edits.retrack(chunk)

    def register(self, slot: Slot) -> None:
        """Enter a slot in the registry, and give its parameter and working weight their classes."""
        registry.by_param[id(slot.param)] = registry.by_param[id(slot.working)] = slot
        registry.fetchers[slot] = weakref.ref(self)
        slot.refuse_swaps()
        if slot.is_split:
            set_class(slot.param, MasterParam)
        self.restore_class(slot)

    def reset_usage_order(self) -> None:
        """Restart the prefetch prediction, because the set of streamed chunks has changed."""
        expected: list[Chunk] = []
        for chunk in (chunk for chunk in self.chunks if not chunk.resident):
            if not self.is_read_in_pieces(chunk):
                expected.append(chunk)
            elif not chunk.placement.resident:
                expected += self._pieces[chunk]
        self._order = UsageOrder([chunk.index for chunk in expected])
        self.has_streamed_chunks = any(not chunk.resident for chunk in self.chunks)

    def is_read_in_pieces(self, chunk: Chunk) -> bool:
        return chunk in self._pieces and not chunk.format.trainable

    def units_of(self, chunk: Chunk) -> Sequence[Chunk]:
        """Return what is fetched when a streamed chunk is used: its pieces, or itself."""
        return self._pieces[chunk] if self.is_read_in_pieces(chunk) else [chunk]

    def streamed_bytes(self) -> int:
        """Return the device memory that streamed weights take now, kept ones included."""
        return sum(chunk.nbytes for chunk in self._window)

    def unfetched_bytes(self) -> int:
        """Return the device memory that kept weights have yet to take."""
        return sum(chunk.nbytes for chunk in self.kept if chunk.buffer is None)

    # --- Use ---

    def acquire(self, chunk: Chunk) -> None:
        """Fetch a chunk if need be, make the current stream wait for it, and prefetch the next."""
        if chunk.presence is Presence.PRESENT and (chunk.resident or chunk in self.kept):
            return
        with internals.plain_torch():
            self._pins[chunk] += 1
            try:
                self._make_present(chunk)
            finally:
                self._pins[chunk] -= 1

    def pin(self, chunk: Chunk) -> None:
        """Acquire a chunk, and keep it from eviction until a matching ``unpin``."""
        self.acquire(chunk)
        self._pins[chunk] += 1

    def unpin(self, chunk: Chunk) -> None:
        self._pins[chunk] -= 1

    def pin_plain(
        self, slots: Sequence[Slot], until: ExitStack, watcher: type[WatchedWeight] | None = None
    ) -> None:
        """Pin the slots' chunks, and remove the fetching subclass from their working weights.

        Compiled code needs plain tensors. All is undone when ``until`` closes. A ``watcher``
        says that the code is the user's and may write to the weights, so the chunks are
        fingerprinted and a split slot's weight gets that class.
        """
        for slot in slots:  # Store edits first, since storing one makes its chunk stale.
            self.edits.loans.store(slot)
        for chunk in dict.fromkeys(slot.chunk for slot in slots):
            self.pin(chunk)
            until.callback(self.unpin, chunk)
            # Skip quantized chunks: checking a fingerprint at eviction would sync with the GPU.
            if watcher and not chunk.quantized:
                self.edits.expose(chunk)
        for slot in slots:
            self._plain_classes[slot].append(watcher if slot.is_split else None)
            self.restore_class(slot)
        until.callback(self._unpin_plain, slots)

    def _unpin_plain(self, slots: Sequence[Slot]) -> None:
        """Give the working weights back the classes that they had before ``pin_plain``."""
        for slot in slots:
            self._plain_classes[slot].pop()
            self.restore_class(slot)

    def acquire_for_lookup(self, chunk: Chunk) -> None:
        """Fetch a chunk for ``module.weight``, which may go to C++ code that cannot fetch."""
        if self._pins[chunk] <= 0 and not (chunk.resident and chunk.presence is Presence.PRESENT):
            self.acquire(chunk)
            self._looked_up.append(chunk)
        elif chunk.presence is not Presence.PRESENT:
            self.acquire(chunk)

    def hold_for_pointer(self, chunk: Chunk) -> None:
        """Keep a streamed chunk on the device because a raw pointer into it was handed out."""
        if not chunk.resident and chunk not in self._pointed_at:
            self._pointed_at.append(chunk)

    def forget_pointers(self) -> None:
        """Stop sparing the chunks of recent pointers and lookups: their kernels have launched."""
        self._pointed_at.clear()
        self._looked_up.clear()

    def restore_class(self, slot: Slot) -> None:
        """Give a slot's working weight the class that suits its chunk's state.

        A present weight is plain if it is resident and not split, or is under ``pin_plain``. Any
        other weight fetches on use. That includes present streamed ones, so that autograd saves a
        reference in their place.
        """
        chunk, pinned = slot.chunk, self._plain_classes.get(slot)
        needs_no_fetch = pinned or (chunk.resident and not slot.is_split)
        if needs_no_fetch and chunk.presence is Presence.PRESENT:
            set_class(slot.working, pinned[-1] if pinned else None)
        else:
            set_class(slot.working, WorkingWeight if slot.is_split else FetchOnUse)

    def _restore_classes(self, chunk: Chunk) -> None:
        """Call ``restore_class`` for all of a chunk's slots, after its state has changed."""
        for slot in chunk.slots:
            self.restore_class(slot)

    # --- Fetching ---

    def _make_present(self, chunk: Chunk) -> None:
        """Take a chunk from any state to ``PRESENT``, evicting others for room if need be.

        Prefetches are queued after this chunk's fetch and before the wait for it, so they overlap.
        """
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
            self._assist_until_updated(chunk)
        if chunk.presence is Presence.STALE:
            self._fetch(chunk)
        if not chunk.resident:
            self._window[chunk] = self._window.pop(chunk)
        if moved_on:
            self._prefetch()
        self._fetch_updated_residents()
        self._assist_next(())
        self.finish_arrival(chunk)

    def finish_arrival(self, chunk: Chunk) -> None:
        """If a chunk is ``ARRIVING``, make the compute stream wait for it, and bind its weights."""
        if chunk.presence is Presence.ARRIVING:
            self._await(chunk)
            chunk.dequantize()
            self.edits.apply_unmerged(chunk)
            chunk.bind()
            chunk.move_to(Presence.PRESENT)
            self.edits.tracker.track(chunk)
            self._restore_classes(chunk)

    def _attach(self, chunk: Chunk, buffer: Tensor) -> None:
        """Give an absent chunk a buffer, which is ``STALE`` until it is fetched."""
        registry.attach_buffer(chunk, buffer)
        if chunk.presence is Presence.ABSENT:
            chunk.move_to(Presence.STALE)
        if not chunk.resident:
            self._window[chunk] = None

    def _fetch(self, chunk: Chunk) -> None:
        """Start the upload or all-gather that fills a stale chunk's buffer.

        An unsharded chunk first blocks for its optimizer update. If this rank has unmerged edits of
        the chunk, the edited copy is uploaded in place of the stored weights.
        """
        assert chunk.buffer is not None
        request = self._request(chunk)
        after, into = request.after, request.buffers[0]
        if chunk.edited is not None:
            request.event = self._transfers.upload(chunk.edited, chunk.buffer, [after])
        elif chunk.group.size == 1:
            with self._timeline.wait("update", chunk):
                chunk.shard.wait_for_weights()
            request.event = self._transfers.upload(chunk.shard.weights, into, [after])
        else:
            self._communicator.post(request)
        self._mark_arriving(chunk, request)

    def _request(self, chunk: Chunk) -> CommRequest:
        """Describe a stale chunk's fetch, which must follow the buffer's last use by compute."""
        # For a resident chunk that was the barrier that made it stale.
        after = self._awaiting_update.get(chunk) or (
            self._transfers.fence if chunk.resident else self.tiers.device.record_event()
        )
        op = ChunkOp(OpKind.GATHER, chunk.index)
        return CommRequest(op, f"the weights of {chunk}", [chunk.stored_part()], after)

    def _mark_arriving(self, chunk: Chunk, request: CommRequest) -> None:
        self._arriving[chunk] = request
        self._awaiting_update.pop(chunk, None)
        self._outdated.pop(chunk, None)
        chunk.move_to(Presence.ARRIVING)

    def _assist_until_updated(self, chunk: Chunk) -> None:
        """While the host updates a chunk, keep PCIe busy with those that are needed next."""
        while self._assist.has_offers and not chunk.shard.updated():
            self._assist_next([chunk])
            if chunk.presence is not Presence.STALE:
                return
            with self._timeline.wait("update", chunk):
                wait(chunk.shard.updates, _POLL_SECONDS)

    def _assist_next(self, first: Sequence[Chunk]) -> None:
        """If the GPU is free to assist, give it the first stale chunk that is on offer."""
        if not self._assist.is_free():
            return
        stale = sorted([*self._awaiting_update, *self._outdated], key=lambda chunk: chunk.index)
        for chunk in (*first, *stale):
            if self._assist.may_take(chunk) and chunk.edited is None:
                request = self._request(chunk)
                with signals.deferred:
                    request.event = self._assist.take(chunk, request.after)
                    if request.event is not None:
                        return self._mark_arriving(chunk, request)

    def _await(self, chunk: Chunk) -> None:
        """Block until a chunk's transfer is launched, and make the compute stream wait for it."""
        with self._timeline.wait("fetch", chunk):
            self._communicator.wait(self._arriving[chunk]).wait()
            self._arriving[chunk].buffers = []

    def _can_fetch_at_once(self, chunk: Chunk) -> bool:
        """Return whether ``_fetch`` would not block. For all-gathers, the coordinator waits."""
        return chunk.group.size > 1 or chunk.shard.updated()

    def _fetch_updated_residents(self) -> None:
        """Start fetching stale resident chunks in order, up to the first that would block."""
        while self._outdated and self._can_fetch_at_once(chunk := next(iter(self._outdated))):
            self._fetch(chunk)

    def _window_has_room(self, chunk: Chunk) -> bool:
        """Return whether ``chunk`` fits in ``window_bytes`` beside the streamed buffers."""
        used_bytes = sum(c.nbytes for c in self._window if c not in self.kept)
        return chunk in self.kept or (
            used_bytes + self._expanded_bytes + chunk.nbytes <= self.window_bytes
        )

    def _prefetch(self) -> None:
        """Start fetching the chunks that are predicted next, until one finds no room."""
        upcoming = list(map(self._transfers.by_index.__getitem__, self._order.upcoming()))
        for position, chunk in enumerate(upcoming):
            if chunk.presence is Presence.ABSENT:
                if not self._make_room(chunk, upcoming[:position]):
                    return
                # Allocate even if the chunk's update is still running, so that its upload waits
                # only for the compute that is queued so far.
                self._attach(chunk, self.tiers.borrow(chunk.buffer_numel, chunk.dtype))
                self._awaiting_update[chunk] = self.tiers.device.record_event()
            if chunk in self._awaiting_update and self._can_fetch_at_once(chunk):
                self._fetch(chunk)

    def _make_room(self, chunk: Chunk, sooner: Sequence[Chunk]) -> bool:
        """Evict for a prefetch until ``chunk`` fits, and return whether it does.

        Chunks that are needed ``sooner``, were just looked up, or await their all-gather are kept.
        """
        while not (self._window_has_room(chunk) and self.tiers.on_device.fits(chunk.nbytes)):
            if not self.evict_one(spare={*sooner, *self._unsent(), *self._looked_up}):
                return False
        return True

    def _unsent(self) -> list[Chunk]:
        """Return the streamed chunks whose all-gather the coordinator has not launched yet."""
        requests = ((chunk, self._arriving.get(chunk)) for chunk in self._window)
        return [chunk for chunk, request in requests if request and request.event is None]

    # --- Releasing ---

    def evict_one(self, spare: Iterable[Chunk] = ()) -> bool:
        """Evict the idle streamed chunk that is needed furthest ahead. Return False if none is.

        Its edits are collected first. Chunks in ``spare``, behind a raw pointer or saved in an
        autograd graph are kept.
        """
        kept = {*spare, *self._pointed_at, *self.kept}
        # A prefetch that finds the window full ends here, after each use.
        if not any(c.adopted or (c not in kept and self._pins[c] <= 0) for c in self._window):
            return False
        soon = {index: place for place, index in enumerate(self._order.upcoming())}
        soon |= {chunk.index: -1 for chunk in self._looked_up}
        for chunk in sorted(self._window, key=lambda c: -soon.get(c.index, math.inf)):
            if chunk.adopted and self._pins[chunk] <= 0:
                self.edits.collect([chunk], evicting=True)
            if chunk not in kept and self._is_idle(chunk) and not chunk.in_a_graph():
                self.edits.collect([chunk], evicting=True)
                if not self._is_idle(chunk):  # Collecting found a ``p.data = x``.
                    continue
                self._mark_stale(chunk)
                self._release(chunk)
                return True
        return False

    def evict_idle(self) -> None:
        """Evict every streamed chunk that is not pinned, kept, viewed or saved in a graph."""
        with internals.plain_torch():
            while self.evict_one():
                pass

    def _is_idle(self, chunk: Chunk) -> bool:
        """Return whether a chunk is unpinned, and the user holds no view of its weights."""
        return self._pins[chunk] <= 0 and not chunk.has_aliases()

    def _mark_stale(self, chunk: Chunk) -> None:
        """Make a chunk ``STALE``: wait out its transfer, and point its weights at placeholders."""
        self._awaiting_update.pop(chunk, None)
        if chunk.presence is Presence.ARRIVING:
            self._await(chunk)
        bound = chunk.presence is Presence.PRESENT
        if chunk.presence is not Presence.STALE:
            chunk.move_to(Presence.STALE)
        self.edits.tracker.forget(chunk)
        self._restore_classes(chunk)
        if bound:  # Unbind last, so that after an interrupt no placeholder looks like an edit.
            chunk.unbind()

    def _release(self, chunk: Chunk) -> None:
        """Free a streamed chunk's buffer, which takes the chunk from ``STALE`` to ``ABSENT``."""
        buffer = chunk.buffer
        assert buffer is not None
        registry.forget_storages(chunk)
        chunk.detach()
        chunk.move_to(Presence.ABSENT)
        del self._window[chunk]
        self.tiers.give_back(buffer)

    # --- Changes of the weights ---

    def invalidate(self, chunks: Iterable[Chunk]) -> None:
        """In a barrier: mark the device copies of chunks stale, as their stored weights change.

        Resident chunks are queued for a new fetch, and idle streamed ones are released. A chunk
        whose buffer has the new weights already needs neither.
        """
        chunks = [each for chunk in chunks for each in (chunk, *self._pieces.get(chunk, ()))]
        for chunk in sorted(chunks, key=lambda chunk: chunk.index):
            if chunk.is_updated_in_place:
                self.edits.restart_in_place(chunk)
            elif chunk.presence is not Presence.ABSENT and chunk not in self._outdated:
                self._mark_stale(chunk)
                if chunk.has_aliases():
                    self._viewed[chunk] = None
                if chunk.resident:
                    self._outdated[chunk] = None
                elif self._is_idle(chunk):
                    self._release(chunk)

    def refresh(self, *, prefetch: bool) -> None:
        """After a barrier: fetch the stale chunks that the user has views of, as views cannot.

        With ``prefetch``, also start fetching the resident chunks whose update has finished.
        """
        if prefetch:
            self._fetch_updated_residents()
        while self._viewed:
            chunk = next(iter(self._viewed))
            self.acquire(chunk)
            self.edits.tracker.expose(chunk)
            del self._viewed[chunk]

    def end_step(self) -> None:
        """Record an optimizer step in the usage history. Prefetching never looks past one."""
        self._order.step()
        self.forget_pointers()

    # --- For the Migrator. All but the first need edits collected and no transfer running. ---

    def finish_arrivals(self) -> None:
        """Complete every fetch that is in flight."""
        for chunk in self._transfers.by_index:
            self.finish_arrival(chunk)

    def start_streaming(self, chunk: Chunk) -> None:
        """Turn a resident chunk into a streamed one, and evict one chunk to free its memory."""
        chunk.resident = False
        self._outdated.pop(chunk, None)
        self._window[chunk] = None
        registry.add_storages(chunk)
        self.reset_usage_order()
        self.edits.retrack(chunk)
        self._restore_classes(chunk)
        self.evict_one()

    def stop_streaming(self, chunk: Chunk, *, held_once: bool) -> None:
        """Turn a streamed chunk into a resident one. If it is stale, it is fetched later."""
        chunk.resident = True
        registry.forget_storages(chunk)
        self._window.pop(chunk, None)
        self._awaiting_update.pop(chunk, None)
        self.reset_usage_order()
        if chunk.presence is Presence.ABSENT and held_once:  # A second copy might not fit.
            self._attach(chunk, in_memory(chunk.shard.weights))
        elif chunk.presence is Presence.ABSENT:
            self._attach(chunk, self.tiers.borrow(chunk.numel, chunk.dtype, overdraw=True))
        if chunk.presence is Presence.STALE:
            self._outdated[chunk] = None
        self._restore_classes(chunk)

    def hold_once(self, chunk: Chunk) -> None:
        """Make a resident chunk's buffer its stored weights too, and free the other device copy."""
        assert chunk.buffer is not None
        stored = in_memory(chunk.shard.weights)
        if chunk.presence is Presence.STALE:
            copy(chunk.buffer, stored if chunk.edited is None else chunk.edited)
            self.edits.apply_unmerged(chunk)
            chunk.move_to(Presence.PRESENT)
            chunk.bind()
            self._outdated.pop(chunk, None)
        if stored is not chunk.buffer:
            self.tiers.give_back(stored)
        chunk.shard.weights = chunk.buffer
        self.edits.retrack(chunk)
        self._restore_classes(chunk)
