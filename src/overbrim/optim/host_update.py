"""Update host state on a thread pool, in the order in which it will be needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from overbrim.memory.thread_pool import TaskGroup, ThreadPool

# Small enough that all threads share one chunk, so chunks finish one after another.
TASK_NUMEL = 1 << 22
Kernel = Callable[[slice], None]
# Does the same as a kernel, in a buffer on the device and on the current stream.
GpuKernel = Callable[[Tensor, slice], None]


class HostUpdate(TaskGroup):
    """One kernel over ``numel`` elements, in slices that any thread may take.

    It has one future for them all, since thousands each step would keep the collector busy.
    """

    def __init__(self, kernel: Kernel, numel: int, gpu_kernel: GpuKernel | None = None) -> None:
        self.starts = range(0, numel, TASK_NUMEL)
        super().__init__(len(self.starts))
        self._kernel, self.gpu_kernel = kernel, gpu_kernel

    def run(self, start: int, instead: Kernel | None = None) -> None:
        try:
            (instead or self._kernel)(slice(start, start + TASK_NUMEL))
        except BaseException as error:
            self.error = error
        self.finish_one()


SliceQueue = Iterator[tuple[HostUpdate, int]]


def start_updates(pool: ThreadPool, updates: Sequence[HostUpdate]) -> SliceQueue:
    """Return the queue of their slices, from which other threads may take too."""
    slices = [(update, start) for update in updates for start in update.starts]
    queue = iter(slices)
    pool.submit(lambda *_: _drain(queue), min(pool.threads, len(slices)), finish_at_exit=True)
    return queue


def _drain(queue: SliceQueue) -> None:
    for update, start in queue:
        update.run(start)
