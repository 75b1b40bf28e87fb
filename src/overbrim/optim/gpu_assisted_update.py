"""Let the GPU compute the new working weights of chunks that the host has not reached yet.

It uploads a chunk's old state in slices, steps them, and keeps only the weights. PCIe is far
slower with both directions busy, so the new state is written back only for a host that has too few
cores to repeat the update. See Note [the deferred pass].
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk
from overbrim.chunks.transfers import Transfers
from overbrim.errors import OverbrimError
from overbrim.kernels import kernels_for
from overbrim.memory.tiers import Tiers
from overbrim.optim.host_update import AdamArrays, AdamRun, HostUpdate, Quota, Route
from overbrim.platform.devices import Event, Stream

SLICE_NUMEL = 1 << 23
_MOST_ITEMSIZE, _ALIGNMENT, _ARRAYS = 14, 256, 5
# The next chunk is taken once so few slices are left. More would only delay the weights' uploads.
_SLICES_AHEAD = 2
_HALF_DONE = "An update on the GPU was left half done, so resume from the last checkpoint."
Quotas = Mapping[Route, Quota]  # the routes to try, in order


def _buffer_bytes() -> int:
    """Return the size of a device buffer for one slice of all arrays but the weights."""
    return SLICE_NUMEL * _MOST_ITEMSIZE + _ARRAYS * _ALIGNMENT


class GpuAssistedUpdate:
    """Steps copies of host state, in buffers from the budget of gradients in transit.

    That budget is free until backward. The thread that runs the model calls this class. Each of
    the device's ``assist`` streams has a buffer of its own, so that one copies while the other's
    kernel waits for the GPU.
    """

    def __init__(self, tiers: Tiers, transfers: Transfers) -> None:
        self._tiers, self._device, self._transfers = tiers, tiers.device, transfers
        self.allowance_bytes = 0
        self._offers: dict[Chunk, tuple[HostUpdate, Quotas]] = {}
        self._buffers: list[Tensor] = []
        self._allocated = Event()
        self._slices: deque[Event] = deque()  # that have been queued, and may be unfinished

    def offer(self, chunk: Chunk, update: HostUpdate, quotas: Quotas) -> None:
        """Let ``take`` have a chunk's update until ``close``. Its arrays must be pinned."""
        self._offers[chunk] = update, quotas

    @property
    def has_offers(self) -> bool:
        return bool(self._offers)

    def is_free(self) -> bool:
        """Return whether there are offers, and PCIe is about to run out of work."""
        while self._slices and self._slices[0].query():
            self._slices.popleft()
        return bool(self._offers) and len(self._slices) <= _SLICES_AHEAD

    def may_take(self, chunk: Chunk) -> bool:
        """Return whether a chunk is on offer. Withdraw it if the host has begun, or must do it."""
        if chunk in self._offers:
            update, quotas = self._offers[chunk]
            if update.route or not any(quota.allows(update.numel) for quota in quotas.values()):
                del self._offers[chunk]
        return chunk in self._offers

    def take(self, chunk: Chunk, after: Event) -> Event | None:
        """Queue the work that fills a stale chunk's buffer, behind ``after``, and return its end.

        The chunk must be on offer. Return None if it is left to the host after all.
        """
        update, quotas = self._offers.pop(chunk)
        route = next(route for route, quota in quotas.items() if quota.allows(update.numel))
        if not self._borrow():
            return None
        queue = partial(self._queue, chunk, update, after, route is Route.WRITTEN_BACK)
        if (event := update.hand_to_gpu(route, queue)) is not None:
            quotas[route].take(update.numel)
            chunk.shard.updates.append(update.deferred)  # The stored weights are old until then.
        return event

    def _borrow(self) -> bool:
        """Allocate the buffers, as far as the allowance and memory permit. Are there any?"""
        nbytes = _buffer_bytes()
        if not self._buffers:
            with contextlib.suppress(torch.OutOfMemoryError):
                for _ in range(min(len(self._device.assist), self.allowance_bytes // nbytes)):
                    if self._tiers.on_device.fits(nbytes):
                        self._buffers.append(self._tiers.borrow(nbytes, torch.uint8))
            self._allocated = self._device.record_event()
        return bool(self._buffers)

    def _queue(self, chunk: Chunk, update: HostUpdate, after: Event, write_back: bool) -> Event:
        """Upload the old weights to the chunk's buffer, and step them there, slice by slice."""
        assert chunk.buffer is not None
        arrays, streams = [chunk.buffer, *update.arrays], self._device.assist
        lanes = itertools.cycle(zip(streams, self._buffers, strict=False))
        try:
            before = [self._transfers.upload(chunk.shard.weights, chunk.buffer, [after])]
            before.append(self._allocated)
            for run in update.runs:
                for part, (stream, buffer) in zip(run.slices(SLICE_NUMEL), lanes, strict=False):
                    work = partial(_step_in_buffer, arrays, run, part, buffer, write_back)
                    self._slices.append(stream.run(work, before))
            return _joined(streams)
        except BaseException as error:
            self._device.synchronize()  # The host keeps the chunk, and its upload must come last.
            if write_back:
                chunk.shard.fail_with(OverbrimError(f"{_HALF_DONE} {error!r}"))
            raise

    def close(self) -> bool:
        """Leave the remaining chunks to the host. Return whether that freed any device buffer."""
        self._offers, buffers, self._buffers = {}, self._buffers, []
        if buffers:
            _joined(self._device.assist).wait()
        for buffer in buffers:
            self._tiers.give_back(buffer)
        return bool(buffers)


def _joined(streams: Sequence[Stream]) -> Event:
    """Return an event that follows all the work that these streams were given."""
    return streams[0].run(lambda: None, [stream.record_event() for stream in streams[1:]])


def _step_in_buffer(
    arrays: AdamArrays, run: AdamRun, part: slice, buffer: Tensor, write_back: bool
) -> None:
    """Step a slice of the working weights in place, with copies of the host's state in ``buffer``.

    ``arrays`` are those weights, and then the host's. All is queued on the current stream.
    """
    blocks = run.blocks
    if blocks is not None:
        part, blocks = blocks.within(part)
    weights, stored, *on_host = (None if x is None else x[part] for x in run.of(arrays))
    on_host.append(None if blocks is None else blocks.bases)
    copies: list[Tensor | None] = []
    start = 0
    for original in on_host:
        if original is None:
            copies.append(None)
            continue
        place = buffer[start : start + original.nbytes].view(original.dtype).view(original.shape)
        copies.append(place.copy_(original, non_blocking=True))
        start += -(-original.nbytes // _ALIGNMENT) * _ALIGNMENT
    *state, bases = copies
    if blocks is not None and bases is not None:
        blocks = blocks._replace(bases=bases)
    kernels_for(buffer).adam(weights, *state, run.coefficients, blocks)
    on_host[1], copies[1] = stored, weights  # in the place of the gradient, which was only read
    for original, copy in zip(on_host, copies, strict=True) if write_back else ():
        if original is not None and copy is not None:
            original.copy_(copy, non_blocking=True)
