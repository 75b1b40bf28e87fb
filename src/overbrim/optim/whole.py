"""Muon and Adafactor: one whole parameter at a time, on the device wherever its state lives."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from overbrim.memory import arrays
from overbrim.memory.arrays import Array
from overbrim.memory.tiers import Tiers
from overbrim.optim.pinning import StatePinner
from overbrim.optim.stock import StockRule, StockUpdater
from overbrim.optim.updater import UpdateJob, elementwise_keys, placed
from overbrim.placement import Tier
from overbrim.platform.devices import Event

# Keys for a shard's own arrays, which cannot clash with the optimizer's keys.
_WEIGHTS, _REMAINDER, _GRAD = object(), object(), object()
_UPLOADS_AHEAD = 2


@dataclass(eq=False)
class _Transfer:
    """One parameter's pieces on the device, which a side stream uses until ``done``."""

    buffers: dict[Hashable, Tensor] = field(default_factory=dict)
    done: Event = field(default_factory=Event)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())


def _copy_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    for into, source in pairs:
        into.copy_(source, non_blocking=True)


class WholeUpdater(StockUpdater):
    """Gathers each parameter and its state on the device, and runs the rule on it whole.

    While the compute stream updates one parameter, the next ones' state is uploaded and the last
    one's is downloaded, as far as ``room_bytes`` allows. All is done when ``step`` returns.
    """

    needs_device_room = True

    def __init__(self, rule: StockRule, tiers: Tiers, room_bytes: Callable[[], int]) -> None:
        super().__init__(rule)
        self._tiers, self._device, self._room_bytes = tiers, tiers.device, room_bytes
        self._pinner = StatePinner(tiers.runtime)

    def step(self, jobs: Sequence[UpdateJob]) -> None:
        """Update the parameters in order, overlapping the transfers of those stored on the host."""
        hosted = deque(job for job in jobs if job.slot.chunk.shard.tier is Tier.HOST)
        for job in hosted:
            job.slot.chunk.shard.wait_for_update()
            for array, _ in self._stored(job).values():
                self._pinner.pin(array)
        spare_bytes = self._room_bytes() - max(map(self._working_bytes, jobs), default=0)
        uploads, downloads = deque[_Transfer](), deque[_Transfer]()

        def fits(nbytes: int) -> bool:
            return sum(each.nbytes for each in (*uploads, *downloads)) + nbytes <= spare_bytes

        try:
            for job in jobs:
                while downloads and (len(downloads) > 1 or not fits(0)):
                    self._retire(downloads.popleft())
                on_host = job.slot.chunk.shard.tier is Tier.HOST
                pieces = uploads.popleft() if on_host and uploads else None
                if on_host and pieces is None:
                    pieces = self._upload(hosted.popleft())
                while hosted and len(uploads) < _UPLOADS_AHEAD and fits(self._nbytes(hosted[0])):
                    uploads.append(self._upload(hosted.popleft()))
                if (download := self._update(job, pieces)) is not None:
                    downloads.append(download)
        finally:
            for transfer in (*uploads, *downloads):
                self._retire(transfer)
            self._device.synchronize()

    def _stored(self, job: UpdateJob) -> dict[Hashable, tuple[Array, slice]]:
        """Return the array and range of a job's weights, remainder, gradient and state, by key."""
        slot, shard = job.slot, job.slot.chunk.shard
        own = {_WEIGHTS: shard.weights, _REMAINDER: shard.remainder, _GRAD: shard.grad}
        found: dict[Hashable, tuple[Array, slice]] = {
            key: (array, slot.piece) for key, array in own.items() if array is not None
        }
        keys = self._piece_keys.get(slot, [])
        return found | {key: (shard.optimizer_state[slot, key], arrays.ALL) for key in keys}

    def _nbytes(self, job: UpdateJob) -> int:
        """Return the bytes that ``_upload`` would take on the device for a job."""
        return job.slot.piece_numel * sum(a.dtype.itemsize for a, _ in self._stored(job).values())

    def _working_bytes(self, job: UpdateJob) -> int:
        """Return the bytes of the whole master, gradient and state, and of one temporary."""
        count = 3 + len(self._piece_keys.get(job.slot, []))
        return job.slot.chunk.format.master_bytes(job.slot.numel * count)

    def _upload(self, job: UpdateJob) -> _Transfer:
        """Start copying a job's pieces from the host, on the upload stream."""
        sources = {k: arrays.read(array, part) for k, (array, part) in self._stored(job).items()}
        where = self._device.where
        transfer = _Transfer({k: torch.empty_like(x, device=where) for k, x in sources.items()})
        self._tiers.on_device.charge(transfer.nbytes, overdraw=True)
        pairs = [(transfer.buffers[key], source) for key, source in sources.items()]
        after = [self._device.record_event()]
        transfer.done = self._device.upload.run(partial(_copy_all, pairs), after)
        return transfer

    def _retire(self, transfer: _Transfer) -> dict[Hashable, Tensor]:
        """Make the compute stream wait for a transfer, uncharge its buffers, and return them."""
        transfer.done.wait()
        self._tiers.on_device.release(transfer.nbytes)
        buffers, transfer.buffers = transfer.buffers, {}
        return buffers

    def _update(self, job: UpdateJob, uploaded: _Transfer | None) -> _Transfer | None:
        """Step one parameter, and store this rank's results. Collective.

        If its pieces were ``uploaded``, return the running download. State on the device or on disk
        is read and written here directly.
        """
        slot, shard, where = job.slot, job.slot.chunk.shard, self._device.where
        if uploaded is None:
            shard.wait_for_update()
            pieces = {k: arrays.read(*at).to(where) for k, at in self._stored(job).items()}
        else:
            pieces = self._retire(uploaded)
        self._tiers.on_device.charge(nbytes := self._working_bytes(job), overdraw=True)
        try:
            results = self._apply_rule(job, pieces)
        finally:
            self._tiers.on_device.release(nbytes)
        for key in self._piece_keys[slot]:
            if (slot, key) not in shard.optimizer_state:
                self._pinner.pin(
                    shard.state_array((slot, key), slot.piece_numel, results[key].dtype)
                )
        stored = self._stored(job)
        if uploaded is None:
            for name, values in results.items():
                arrays.write(*stored[name], values)
            return None
        pairs = [(arrays.read(*stored[key]), values) for key, values in results.items()]
        done = self._device.download.run(partial(_copy_all, pairs), [self._device.record_event()])
        self._tiers.on_device.charge(_Transfer(results).nbytes, overdraw=True)
        return _Transfer(results, done)

    def _apply_rule(self, job: UpdateJob, pieces: dict[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        """Gather a parameter from ``pieces``, run the rule, and return this rank's new pieces.

        Collective.
        """
        slot, format, where = job.slot, job.slot.chunk.format, self._device.where

        def whole(piece: Tensor) -> Tensor:
            alone = slot.chunk.group.size == 1
            return piece.view(slot.shape) if alone else slot.assemble(piece, where)

        master = pieces.pop(_WEIGHTS)
        if _REMAINDER in pieces:
            master = format.to_master(master, pieces.pop(_REMAINDER))
        master = whole(master)
        grad = whole(pieces.pop(_GRAD)).to(master.dtype, copy=True).mul_(job.grad_scale)
        state = {key: placed(value, where) for key, value in self._shared.get(slot, {}).items()}
        state |= {key: whole(pieces.pop(key)) for key in sorted(self._piece_keys.get(slot, []))}
        self._rule(master, grad, job.group, state)

        keys = elementwise_keys(slot.shape, state)
        self._record_state(
            slot, keys, {k: placed(v, where) for k, v in state.items() if k not in keys}
        )
        stored, remainder = format.from_master(slot.cut(master))
        results: dict[Hashable, Tensor] = {_WEIGHTS: stored}
        results |= {} if remainder is None else {_REMAINDER: remainder}
        return results | {key: slot.cut(state[key]) for key in keys}
