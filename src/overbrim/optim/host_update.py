"""One shard's Adam update on the host's threads, in an early pass and a deferred one.

Note [the deferred pass]. The next forward waits only for the new weights, and the host's memory
bandwidth decides how long. So the early pass does as little as it can, and the rest runs beside
backward, when the host would be idle. Each shard takes one ``Route``. The host's and the GPU's
kernels round alike, so whichever it is, the host ends up with the same bits.
"""

from __future__ import annotations

import enum
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from torch import Tensor

from overbrim.kernels import kernels_for
from overbrim.kernels.codes import Blocks
from overbrim.kernels.coefficients import AdamCoefficients, AdamPass
from overbrim.memory.thread_pool import ThreadPool, await_result
from overbrim.planner.update import MASTERS_SHARE
from overbrim.platform.devices import Event

# Threads share a chunk, so that chunks finish in order. But each task takes the GIL from forward.
TASK_NUMEL = 1 << 23
# A smaller update may leave threads idle, or stay in the caches.
_LEAST_TIMED_BYTES = 4 << 30
# A shard's weights, the rest of its master, its gradient and its two moments.
AdamArrays = Sequence[Tensor | None]


class AdamRun(NamedTuple):
    """A range of a shard that one kernel call can step, because its coefficients are equal."""

    part: slice
    coefficients: AdamCoefficients
    blocks: Blocks | None

    def of(self, arrays: AdamArrays) -> list[Tensor | None]:
        return [None if array is None else array[self.part] for array in arrays]

    def slices(self, numel: int) -> list[slice]:
        """Cut the run into slices. With 8-bit moments they count from its first block's start."""
        length = self.part.stop - self.part.start + (self.blocks.lead if self.blocks else 0)
        return [slice(start, min(start + numel, length)) for start in range(0, length, numel)]


class Route(enum.Enum):
    """The host's early and deferred passes over a shard."""

    WHOLE = AdamPass.ALL, None
    SPLIT = AdamPass.MASTERS, AdamPass.MOMENTS
    GPU = None, AdamPass.ALL  # The GPU computes the working weights from a copy of the old state.
    WRITTEN_BACK = None, None  # The GPU also sends the new state to the host.


class Quota:
    """How many more elements of a step may take some route. Any thread may draw on it."""

    def __init__(self, numel: float) -> None:
        self._numel, self._lock = numel, threading.Lock()

    def allows(self, numel: int) -> bool:
        return 2 * self._numel > numel

    def take(self, numel: int) -> bool:
        with self._lock:
            allowed = self.allows(numel)
            self._numel -= numel * allowed
            return allowed


class HostClock:
    """Adds up the time of early passes. Each of the pool's threads writes its own entries."""

    def __init__(self) -> None:
        self._bytes, self._seconds = Counter[int](), defaultdict[int, float](float)

    def add(self, thread: int, nbytes: int, seconds: float) -> None:
        self._bytes[thread] += nbytes
        self._seconds[thread] += seconds

    def take_bytes_per_second(self) -> float | None:
        """Return the threads' joint rate since the last call, or None if they had little to do."""
        nbytes, seconds = self._bytes.copy(), self._seconds.copy()
        self._bytes.clear()
        self._seconds.clear()
        if not seconds or nbytes.total() < _LEAST_TIMED_BYTES:
            return None
        return len(seconds) * nbytes.total() / sum(seconds.values())


class HostUpdate:
    """Steps the runs of one shard in host memory.

    The thread that runs the model starts both passes, and may hand the early one to the GPU. The
    pool's threads run the slices. ``_lock`` guards ``route``, which is set once, by whoever begins.
    """

    def __init__(
        self,
        arrays: AdamArrays,
        runs: Sequence[AdamRun],
        splits: Quota | None = None,
        clock: HostClock | None = None,
    ) -> None:
        """``splits`` is drawn on if the host begins the update, and can defer its moments."""
        self.arrays, self.runs = arrays, runs
        self._splits, self._clock = splits or Quota(0), clock or HostClock()
        self.numel = sum(run.part.stop - run.part.start for run in runs)
        self.route: Route | None = None
        self._lock, self._gpu_has_read = threading.Lock(), Event()
        # Coupled weight decay needs the old master for the moments, and 8-bit moments are bound by
        # arithmetic, which a second pass would repeat.
        self._may_split = not any(run.blocks or run.coefficients.l2 for run in runs)
        assert arrays[0] is not None
        bind = kernels_for(arrays[0]).bound_adam
        kernels = (bind(*run.of(arrays), run.coefficients, run.blocks) for run in runs)
        self._tasks = [
            (kernel, part)
            for kernel, run in zip(kernels, runs, strict=True)
            for part in run.slices(TASK_NUMEL)
        ]
        self._early = self.deferred = Future[None]()
        # A whole pass reads and writes everything, but for the gradient, which it only reads.
        sizes = [0 if array is None else array.itemsize for array in arrays]
        self._traffic_itemsize = 2 * sum(sizes) - sizes[2]

    def start_early(self, pool: ThreadPool) -> Future[None]:
        """Queue the early pass, ahead of all deferred ones."""
        count = len(self._tasks)
        self._early = pool.submit(self._run_early, count, urgent=True, finish_at_exit=True)
        return self._early

    def start_deferred(self, pool: ThreadPool) -> Future[None]:
        """Queue the deferred pass. The early one must have been queued."""
        self.deferred = pool.submit(self._run_deferred, len(self._tasks), finish_at_exit=True)
        return self.deferred

    def hand_to_gpu(self, route: Route, queue_work: Callable[[], Event]) -> Event | None:
        """Unless the host has begun, call ``queue_work``, and return the event that it gives.

        The host writes nothing until that event, so the queued work reads the old state.
        """
        with self._lock:
            if self.route is not None:
                return None
            self._gpu_has_read = queue_work()
            self.route = route
            return self._gpu_has_read

    def _run_early(self, number: int, thread: int) -> None:
        with self._lock:
            if self.route is None:
                splits = self._may_split and self._splits.take(self.numel)
                self.route = Route.SPLIT if splits else Route.WHOLE
        (kernel, part), started = self._tasks[number], time.perf_counter()
        if (which := self.route.value[0]) is not None:
            kernel(part, which)
        if which is not None and self.runs[0].blocks is None:
            share = 1 if which is AdamPass.ALL else MASTERS_SHARE
            nbytes = int(share * (part.stop - part.start) * self._traffic_itemsize)
            self._clock.add(thread, nbytes, time.perf_counter() - started)

    def _run_deferred(self, number: int, _: int) -> None:
        await_result(self._early)  # Its last slices may still be running on other threads.
        assert self.route is not None
        self._gpu_has_read.synchronize()
        if (which := self.route.value[1]) is not None:
            kernel, part = self._tasks[number]
            kernel(part, which)
