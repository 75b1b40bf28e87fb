"""The compute device, its side streams, and the events that order work between them.

The base classes are the CPU: work runs at once, so their events are already reached.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from overbrim.platform import graphs
from overbrim.platform.graphs import Graph
from overbrim.platform.heap import ReusedBuffers, trim_heap
from overbrim.platform.meter import Meter


class Event:
    """A point in a stream's work."""

    seconds = 0.0

    def query(self) -> bool:
        return True

    def wait(self) -> None:
        """Make later work on the current stream wait for this point."""

    def synchronize(self) -> None:
        """Make the calling thread wait for this point."""

    def seconds_since(self, earlier: Event) -> float:
        """Return the time between two timed events, once both are reached."""
        return self.seconds - earlier.seconds


class Stream:
    """A side stream."""

    def run(
        self, work: Callable[[], object], after: Iterable[Event], *, now: bool = False
    ) -> Event:
        """Queue ``work`` behind ``after``. Collectives pass ``now``: their order is agreed."""
        for event in after:  # That of a thread may be pending, even on a CPU.
            event.wait()
        work()
        return Event()

    def record_event(self) -> Event:
        return Event()

    def synchronize(self) -> None:
        """Wait for all the work, without keeping a core busy."""
        self.record_event().synchronize()


class Device:
    """The one owner of all streams. The compute stream is whichever is current in the caller.

    ``upload`` carries weights to the device, ``download`` gradients to the host, and
    ``collective`` all transfers and collectives when there are several ranks. The two of ``assist``
    update weights from copies of the host's state. ``prefetch`` carries such copies in backward,
    and is the only one that ``join`` leaves out, since the host's update need not wait for it.
    """

    captures_graphs = False

    def __init__(self, where: torch.device) -> None:
        self.where, self._reused = where, ReusedBuffers()
        # Without one, the device's budget counts model state alone.
        self.meter = Meter(where) if where.type == "cuda" else None
        self.upload, self.download, self.collective = (self.new_stream() for _ in range(3))
        self.assist, self.prefetch = (self.new_stream(), self.new_stream()), self.new_stream()

    def with_own_collective_stream(self) -> Device:
        """Ranks order each model's collectives apart, so one stream for two could deadlock."""
        device = copy.copy(self)
        device.collective = self.new_stream()
        return device

    def new_stream(self) -> Stream:
        return Stream()

    def record_event(self, *, timed: bool = False) -> Event:
        """Return the present point of the compute stream."""
        event = Event()
        event.seconds = time.perf_counter()
        return event

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Allocate on the compute stream: a side stream may use it only after a later event."""
        if self.where.type == "cpu":
            return self._reused.empty(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=self.where)

    def retire(self, buffer: Tensor) -> None:
        """Declare that no stream may touch ``buffer`` again. Test devices poison it here."""

    def join(self) -> None:
        """Make the compute stream wait for all that the side streams were given."""
        for stream in (self.upload, self.download, self.collective, *self.assist):
            stream.record_event().wait()

    def synchronize(self) -> None:
        """Wait until host memory is safe to touch."""
        self.join()
        self.record_event().synchronize()

    def trim(self) -> None:
        """On a CPU, give back the heap's pages that gradients and activations have left."""
        if self.where.type == "cpu":
            trim_heap()

    def current_stream_id(self) -> int:
        return 0

    def bind_thread(self) -> None:
        """Make this the calling thread's current device."""

    def capture(self, work: Callable[[], Any], beside: Graph | None) -> tuple[Graph, Any]:
        """See ``graphs.capture``. Only a device that ``captures_graphs`` has it."""
        raise NotImplementedError

    def rng_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)


class _CudaEvent(Event):
    def __init__(self, stream: torch.cuda.Stream, timed: bool = False) -> None:
        self._device = stream.device
        self._event = torch.cuda.Event(enable_timing=timed)
        self._event.record(stream)

    def query(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        self._event.wait(torch.cuda.current_stream(self._device))

    def synchronize(self) -> None:
        self._event.synchronize()

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, _CudaEvent)
        self.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


class _CudaStream(Stream):
    def __init__(self, where: torch.device) -> None:
        # High priority, so that its few small kernels do not queue behind matmuls.
        self._stream = torch.cuda.Stream(where, priority=-1)

    def run(
        self, work: Callable[[], object], after: Iterable[Event], *, now: bool = False
    ) -> Event:
        with torch.cuda.stream(self._stream):
            for event in after:
                event.wait()
            work()
        return self.record_event()

    def record_event(self) -> Event:
        return _CudaEvent(self._stream)

    def synchronize(self) -> None:
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


class _CudaDevice(Device):
    captures_graphs = torch.version.hip is None

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._capturing = torch.cuda.Stream(where)

    def capture(self, work: Callable[[], Any], beside: Graph | None) -> tuple[Graph, Any]:
        return graphs.capture(work, self._capturing, beside)

    def rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.where)

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.where)

    def new_stream(self) -> Stream:
        return _CudaStream(self.where)

    def record_event(self, *, timed: bool = False) -> Event:
        return _CudaEvent(torch.cuda.current_stream(self.where), timed)

    def current_stream_id(self) -> int:
        return torch.cuda.current_stream(self.where).stream_id

    def bind_thread(self) -> None:
        torch.cuda.set_device(self.where)


def open_device(where: torch.device) -> Device:
    return _CudaDevice(where) if where.type == "cuda" else Device(where)
