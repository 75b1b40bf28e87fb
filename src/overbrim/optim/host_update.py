"""Update host state on a thread pool, in the order in which it will be needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from overbrim.memory.thread_pool import TaskGroup, ThreadPool

# Small enough that all threads share one chunk, so chunks finish one after another.
TASK_NUMEL = 1 << 22
Kernel = Callable[[slice], None]
# Steps the same slice on the GPU, through the given device buffer and on the current stream.
GpuKernel = Callable[[Tensor, slice], None]


class HostUpdate(TaskGroup):
    """One kernel over ``numel`` elements, cut into slices that any thread may take.

    All slices share one future, since thousands in each step would keep the garbage collector busy.
    """

    def __init__(self, kernel: Kernel, numel: int, gpu_kernel: GpuKernel | None = None) -> None:
        self.starts = range(0, numel, TASK_NUMEL)
        super().__init__(len(self.starts))
        self._kernel, self.gpu_kernel = kernel, gpu_kernel

    def run(self, start: int, instead: Kernel | None = None) -> None:
        """Step the slice at ``start``, with ``instead`` if given. An error goes to the future."""
        try:
            (instead or self._kernel)(slice(start, start + TASK_NUMEL))
        except BaseException as error:
            self.error = error
        self.finish_one()


SliceQueue = Iterator[tuple[HostUpdate, int]]


def start_updates(pool: ThreadPool, updates: Sequence[HostUpdate]) -> SliceQueue:
    """Start the pool's threads on the updates' slices. Return the queue, for others to share."""
    slices = [(update, start) for update in updates for start in update.starts]
    queue = iter(slices)
    pool.submit(lambda *_: _drain(queue), min(pool.threads, len(slices)), finish_at_exit=True)
    return queue


def _drain(queue: SliceQueue) -> None:
    """Run slices from the shared queue until it is empty."""
    for update, start in queue:
        update.run(start)
