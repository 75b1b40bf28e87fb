"""Threads that update host state in the background, in the order it will be needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from overbrim.memory.thread_pool import Tasks

# Small enough that all threads share one chunk, so chunks finish one after another.
TASK_NUMEL = 1 << 22
Kernel = Callable[[slice], None]
# Does the same as a kernel, in a buffer on the device and on the current stream.
Detour = Callable[[Tensor, slice], None]


class Work(Tasks):
    """One kernel over ``numel`` elements, in slices that any thread may take.

    It has one future for them all, since thousands each step would keep the collector busy.
    """

    def __init__(self, kernel: Kernel, numel: int, detour: Detour | None = None) -> None:
        self.starts = range(0, numel, TASK_NUMEL)
        super().__init__(len(self.starts))
        self._kernel, self.detour = kernel, detour

    def run(self, start: int, instead: Kernel | None = None) -> None:
        try:
            (instead or self._kernel)(slice(start, start + TASK_NUMEL))
        except BaseException as error:
            self.error = error
        self.finish_one()


class Workers:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "overbrim-update")

    def start(self, works: Sequence[Work]) -> Iterator[tuple[Work, int]]:
        """Return their queue, from which other threads may take tasks too."""
        tasks = [(work, start) for work in works for start in work.starts]
        shared = iter(tasks)
        for _ in range(min(self._threads, len(tasks))):
            self._pool.submit(_drain, shared)
        return shared


def _drain(tasks: Iterator[tuple[Work, int]]) -> None:
    for work, start in tasks:
        work.run(start)
