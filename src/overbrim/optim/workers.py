"""Threads that update host state in the background, in the order it will be needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from overbrim.memory.crew import Tasks

# Small enough that all threads share one chunk, so chunks finish one after another.
_TASK_NUMEL = 1 << 22


class Work(Tasks):
    """One kernel over ``numel`` elements, in slices that any thread may take.

    It has one future for them all, since thousands each step would keep the collector busy.
    """

    def __init__(self, kernel: Callable[[slice], None], numel: int) -> None:
        self.starts = range(0, numel, _TASK_NUMEL)
        super().__init__(len(self.starts))
        self._kernel = kernel

    def run(self, start: int) -> None:
        try:
            self._kernel(slice(start, start + _TASK_NUMEL))
        except BaseException as error:
            self.error = error
        self.finish_one()


class Workers:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "overbrim-update")

    def start(self, works: Sequence[Work]) -> None:
        tasks = [(work, start) for work in works for start in work.starts]
        shared = iter(tasks)
        for _ in range(min(self._threads, len(tasks))):
            self._pool.submit(_drain, shared)


def _drain(tasks: Iterator[tuple[Work, int]]) -> None:
    for work, start in tasks:
        work.run(start)
