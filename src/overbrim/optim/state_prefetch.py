"""Upload optimizer state into the memory that a step's last backward frees.

At ``step()`` the GPU updates those chunks' resident weights in place, and drops the copies, so the
next forward has its memory back at once. The host repeats the update: see Note [the deferred pass].
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Presence
from overbrim.chunks.prefetched import PrefetchedState
from overbrim.kernels import kernels_for
from overbrim.memory.tiers import Tiers
from overbrim.optim.host_update import HostUpdate, Route
from overbrim.optim.moments import MOMENTS
from overbrim.placement import Tier
from overbrim.platform.devices import Event


class StatePrefetch:
    """Holds the prefetched copies, which are on no ledger: they borrow the activations' memory.

    Autograd's thread calls ``advance``, and the user's thread the rest. The copies are allocated on
    the compute stream, and filled on the device's ``prefetch`` stream, which no barrier waits for.
    """

    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._device = tiers, tiers.device
        self._wanted: list[Chunk] = []
        self._is_first_step, self._thread = False, 0
        self._copies: dict[Chunk, PrefetchedState] = {}
        self._buffers: list[Tensor] = []
        self.nbytes = self._limit_bytes = 0
        self.recalls = 0  # how often a forward has asked for the memory back
        tiers.runtime.prefetchers.add(self)

    @property
    def is_wanted(self) -> bool:
        return bool(self._wanted and self._limit_bytes)

    def begin_step(self, *, is_first: bool) -> None:
        """Only the first optimizer to step after a backward finds copies, since it frees all."""
        self._is_first_step, self._thread = is_first, threading.get_ident()
        if is_first:
            self._wanted = []

    def expect(self, chunks: Iterable[Chunk], limit_bytes: int) -> None:
        """In a step: before the next one, prefetch up to ``limit_bytes`` of these pinned chunks."""
        if self._is_first_step:
            self._wanted += chunks
            self._limit_bytes = limit_bytes

    def advance(self, room_bytes: Callable[[], int]) -> None:
        """Start the next uploads, while all copies together fit in ``room_bytes()``."""
        for chunk in self._wanted:
            if chunk in self._copies or not (originals := _host_state(chunk)):
                continue
            nbytes = self.nbytes + sum(each.nbytes for each in originals) + chunk.grad_nbytes
            if nbytes > min(room_bytes(), self._limit_bytes) or not chunk.shard.is_idle():
                return
            try:
                self._upload(chunk, originals)
            except torch.OutOfMemoryError:
                self._wanted = []
                self.drop()
                return

    def _upload(self, chunk: Chunk, originals: list[Tensor]) -> None:
        grad = self._device.empty(chunk.numel, chunk.grad_dtype)
        copies = [self._device.empty(len(each), each.dtype) for each in originals]
        self._buffers += grad, *copies
        self.nbytes = sum(buffer.nbytes for buffer in self._buffers)
        arrived = self._queue(copies, originals)
        remainder = None if chunk.shard.remainder is None else copies[0]
        state = PrefetchedState(remainder, grad, copies[-len(MOMENTS) :], arrived)
        self._copies[chunk] = chunk.shard.prefetched = state

    def _queue(self, copies: list[Tensor], originals: list[Tensor]) -> Event:
        def work() -> None:
            for copy, original in zip(copies, originals, strict=True):
                copy.copy_(original, non_blocking=True)

        return self._device.prefetch.run(work, [self._device.record_event()])

    def apply(self, chunk: Chunk, update: HostUpdate) -> bool:
        """In the step's barrier, update a chunk's buffer from its copy. Was there a valid one?"""
        state = chunk.shard.prefetched
        if state is None or state.applied or chunk.presence is not Presence.PRESENT:
            chunk.shard.prefetched = None
            return False
        update.hand_to_gpu(Route.GPU, partial(self._step, chunk, state, update))
        state.applied = True
        return True

    def _step(self, chunk: Chunk, state: PrefetchedState, update: HostUpdate) -> Event:
        """Launch the kernels on the compute stream."""
        assert chunk.buffer is not None and update.arrays[2] is not None
        state.arrived.wait()
        if not state.has_grad:
            state.grad.copy_(update.arrays[2], non_blocking=True)
        arrays = chunk.buffer, state.remainder, state.grad, *state.moments
        for run in update.runs:
            if (blocks := run.blocks) is not None:
                bases = blocks.bases.to(chunk.buffer.device, non_blocking=True, copy=True)
                blocks = blocks._replace(bases=bases)
            kernels_for(chunk.buffer).adam(*run.of(arrays), run.coefficients, blocks)
        return self._device.record_event()

    def make_way(self) -> None:
        """Before a forward: free the copies of this model, and of those that this thread steps."""
        for each in self._tiers.runtime.prefetchers:
            if each is self or each._thread == threading.get_ident():
                each.recalls += 1
                if each._buffers:  # The current stream may not be the one that allocated them.
                    each._device.prefetch.synchronize()
                    each._device.download.synchronize()
                each.drop()

    def drop(self) -> None:
        """Free all copies, on the stream that allocated them."""
        for chunk in self._copies:
            chunk.shard.prefetched = None
        if self._buffers:
            self._device.prefetch.record_event().wait()
            self._device.download.record_event().wait()  # It copies gradients into them.
        buffers, self._buffers, self._copies, self.nbytes = self._buffers, [], {}, 0
        for buffer in buffers:
            self._device.retire(buffer)


def _host_state(chunk: Chunk) -> list[Tensor]:
    """Return any remainder and the moments of a resident chunk on the host, or else nothing."""
    shard = chunk.shard
    if not (chunk.resident and shard.tier is Tier.HOST and MOMENTS[0] in shard.optimizer_state):
        return []
    arrays = shard.remainder, *(shard.optimizer_state[key] for key in MOMENTS)
    return [array for array in arrays if isinstance(array, Tensor)]
