"""The compute device, its side streams, and the marks that order work between them.

The base classes are the CPU: work runs at once, so their marks are already reached.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from overbrim.platform.meter import Meter


class Mark:
    """A point in a stream's work."""

    seconds = 0.0

    def reached(self) -> bool:
        return True

    def hold(self) -> None:
        """Make later work on the current stream wait for this point."""

    def block(self) -> None:
        """Make the calling thread wait for this point."""

    def seconds_since(self, earlier: Mark) -> float:
        """Return the time between two timed marks, once both are reached."""
        return self.seconds - earlier.seconds


class Lane:
    """A side stream."""

    def run(self, work: Callable[[], object], after: Iterable[Mark], *, now: bool = False) -> Mark:
        """Queue ``work`` behind ``after``. Collectives pass ``now``: their order is agreed."""
        for mark in after:  # That of a thread may be pending, even on a CPU.
            mark.hold()
        work()
        return Mark()

    def mark(self) -> Mark:
        return Mark()

    def finish(self) -> None:
        """Wait for all the work, without keeping a core busy."""
        self.mark().block()


class Device:
    """The one owner of all streams."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        # Without one, the device's budget counts model state alone.
        self.meter = Meter(where) if where.type == "cuda" else None
        self.upload, self.download, self.collective = (self.new_lane() for _ in range(3))

    def new_lane(self) -> Lane:
        return Lane()

    def mark(self, *, timed: bool = False) -> Mark:
        """Return the present point of the compute stream."""
        mark = Mark()
        mark.seconds = time.perf_counter()
        return mark

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Allocate on the compute stream: a lane may use the memory only after a later mark."""
        return torch.empty(numel, dtype=dtype, device=self.where)

    def retire(self, buffer: Tensor) -> None:
        """Declare that no lane may touch ``buffer`` again. Test devices poison it here."""

    def join(self) -> None:
        """Make the compute stream wait for all that the lanes were given."""
        for lane in (self.upload, self.download, self.collective):
            lane.mark().hold()

    def synchronize(self) -> None:
        """Wait until host memory is safe to touch."""
        self.join()
        self.mark().block()

    def bind_thread(self) -> None:
        """Make this the calling thread's current device."""


class _CudaMark(Mark):
    def __init__(self, stream: torch.cuda.Stream, timed: bool = False) -> None:
        self._device = stream.device
        self._event = torch.cuda.Event(enable_timing=timed)
        self._event.record(stream)

    def reached(self) -> bool:
        return self._event.query()

    def hold(self) -> None:
        self._event.wait(torch.cuda.current_stream(self._device))

    def block(self) -> None:
        self._event.synchronize()

    def seconds_since(self, earlier: Mark) -> float:
        assert isinstance(earlier, _CudaMark)
        self.block()
        return earlier._event.elapsed_time(self._event) / 1000


class _CudaLane(Lane):
    def __init__(self, where: torch.device) -> None:
        # High priority, so that its few small kernels do not queue behind matrix products.
        self._stream = torch.cuda.Stream(where, priority=-1)

    def run(self, work: Callable[[], object], after: Iterable[Mark], *, now: bool = False) -> Mark:
        with torch.cuda.stream(self._stream):
            for mark in after:
                mark.hold()
            work()
        return self.mark()

    def mark(self) -> Mark:
        return _CudaMark(self._stream)

    def finish(self) -> None:
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


class _CudaDevice(Device):
    def new_lane(self) -> Lane:
        return _CudaLane(self.where)

    def mark(self, *, timed: bool = False) -> Mark:
        return _CudaMark(torch.cuda.current_stream(self.where), timed)

    def bind_thread(self) -> None:
        torch.cuda.set_device(self.where)


def open_device(where: torch.device) -> Device:
    return _CudaDevice(where) if where.type == "cuda" else Device(where)
