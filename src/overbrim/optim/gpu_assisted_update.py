"""Let the GPU take slices of the host's update, over a link that is otherwise almost idle.

Its threads draw on the same queue as the host's, so each side does as much as it can. The two
kernels round alike, so it makes no difference which one takes a slice.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from overbrim.kernels import kernels_for
from overbrim.kernels.codes import Blocks
from overbrim.kernels.coefficients import AdamCoefficients
from overbrim.memory.host import OptionalPinning
from overbrim.memory.thread_pool import Crew
from overbrim.memory.tiers import Tiers
from overbrim.optim import host_update
from overbrim.optim.host_update import Detour, Work
from overbrim.platform.devices import Device, Event, Stream

# One slice goes up while another comes down. More would only hold up the weights behind them.
_STATIONS = 2
_MOST_ITEMSIZE, _ALIGNMENT, _ARRAYS = 16, 256, 6
# Less is done sooner on the host than it could be sent.
_LEAST_NUMEL = 1 << 21


def has_a_link(device: Device) -> bool:
    return device.where.type == "cuda"


def _buffer_bytes() -> int:
    return host_update.TASK_NUMEL * _MOST_ITEMSIZE + _ARRAYS * _ALIGNMENT


class GpuAssistedUpdate:
    """Its buffers take the room of gradients in transit, of which there are none until backward."""

    def __init__(self, tiers: Tiers, *, alone: bool) -> None:
        self._tiers, self._device = tiers, tiers.device
        # With several ranks, a slice could queue behind a collective that is waiting for it.
        self._usable = alone and has_a_link(tiers.device)
        self.allowance_bytes = 0
        self._pins = OptionalPinning(tiers.device.where)
        self._crew: Crew | None = None
        self._streams: list[Stream] = []
        self._stations: _Stations | None = None
        self._shifts: list[Future[None]] = []

    def detour(
        self,
        tensors: Sequence[Tensor | None],
        coefficients: AdamCoefficients,
        blocks: Blocks | None,
    ) -> Detour | None:
        """Return a way to step these host tensors on the GPU. Nothing may be using them now."""
        present = [tensor for tensor in tensors if tensor is not None]
        worthwhile = len(present[0]) >= _LEAST_NUMEL and self.allowance_bytes >= _buffer_bytes()
        if not (self._usable and worthwhile):
            return None
        if not all(map(self._pins.add, present)):
            self._usable = False
            return None
        return partial(_step_in_buffer, tensors, coefficients, blocks)

    def join(self, tasks: Iterator[tuple[Work, int]]) -> None:
        """Take a share of tasks that the workers have been given."""
        if self._crew is None:
            self._streams = [self._device.new_stream() for _ in range(_STATIONS)]
            self._crew = Crew("overbrim-relay", _STATIONS, self._device)
        if self._stations is None:
            self._stations = _Stations(self._streams, self._borrow(), self._device.record_event())
        serve = partial(self._stations.serve, tasks)
        self._shifts.append(self._crew.start(serve, len(self._stations.buffers), urgent=False))

    def _borrow(self) -> list[Tensor]:
        nbytes, buffers = _buffer_bytes(), []
        with contextlib.suppress(torch.OutOfMemoryError):
            for _ in range(min(_STATIONS, self.allowance_bytes // nbytes)):
                if self._tiers.on_device.fits(nbytes):
                    buffers.append(self._tiers.borrow(nbytes, torch.uint8))
        return buffers

    def close(self) -> bool:
        """Leave the remaining tasks to the host. Return whether that freed any memory."""
        buffers: Sequence[Tensor] = ()
        if self._stations is not None:
            self._stations.closing = True
            wait(self._shifts)
            buffers, self._stations, self._shifts = self._stations.buffers, None, []
        for buffer in buffers:
            self._tiers.give_back(buffer)
        if not self._usable:  # The system limits pinning, and weights cannot do without it.
            self._pins.release()
        return bool(buffers)


class _Stations:
    """Each is a stream and a buffer, which one thread has at a time."""

    def __init__(
        self, streams: Sequence[Stream], buffers: Sequence[Tensor], allocated: Event
    ) -> None:
        self.buffers, self._allocated, self.closing = buffers, allocated, False
        self._free = SimpleQueue[tuple[Stream, Tensor]]()
        for station in zip(streams, buffers, strict=False):
            self._free.put(station)

    def serve(self, tasks: Iterator[tuple[Work, int]], *_: int) -> None:
        station = self._free.get()
        try:
            while not self.closing and (task := next(tasks, None)):
                work, start = task
                work.run(start, work.detour and partial(self._run, *station, work.detour))
        finally:
            self._free.put(station)

    def _run(self, stream: Stream, buffer: Tensor, detour: Detour, part: slice) -> None:
        try:
            stream.run(partial(detour, buffer, part), [self._allocated])
        finally:
            stream.synchronize()


def _step_in_buffer(
    tensors: Sequence[Tensor | None],
    coefficients: AdamCoefficients,
    blocks: Blocks | None,
    buffer: Tensor,
    part: slice,
) -> None:
    if blocks is not None:
        part, blocks = blocks.within(part)
    homes = [None if tensor is None else tensor[part] for tensor in tensors]
    homes.append(None if blocks is None else blocks.bases)
    copies: list[Tensor | None] = []
    start = 0
    for home in homes:
        if home is None:
            copies.append(None)
            continue
        place = buffer[start : start + home.nbytes].view(home.dtype).view(home.shape)
        copies.append(place.copy_(home, non_blocking=True))
        start += -(-home.nbytes // _ALIGNMENT) * _ALIGNMENT
    *arrays, bases = copies
    if blocks is not None and bases is not None:
        blocks = blocks._replace(bases=bases)
    kernels_for(buffer).adam(*arrays, coefficients, blocks)
    del homes[2], copies[2]  # The gradient was only read.
    for home, copy in zip(homes, copies, strict=True):
        if home is not None and copy is not None:
            home.copy_(copy, non_blocking=True)
