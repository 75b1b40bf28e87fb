"""The thread pool for host updates and disk transfers, and a stream that runs on one thread.

It returns ``concurrent.futures`` futures, but is no executor. An executor has no priorities, and
refuses work once the main thread has ended, when a rank may still have to serve the others.
"""

from __future__ import annotations

import atexit
import copy
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from queue import SimpleQueue

from overbrim.errors import Unsupported
from overbrim.platform.devices import Device, Event, Stream
from overbrim.platform.torch_private import internals

_EXIT_SECONDS = 5.0
# Called with the number of the task, and that of the thread which runs it.
Task = Callable[[int, int], object]


class _Batch:
    """Tasks that share one future. It completes with the last task, even after an error."""

    def __init__(self, task: Task, count: int) -> None:
        self.future: Future[None] = Future()
        self.error: BaseException | None = None
        self._task, self._count = task, count
        self._begun, self._finished = itertools.count(), itertools.count(1)

    def run_next(self, thread: int) -> None:
        """Run the batch's next task on this thread, or skip it if an earlier one failed."""
        try:
            if self.error is None:
                self._task(next(self._begun), thread)
        except BaseException as error:
            self.error = error
        if next(self._finished) < self._count:
            return
        if self.error is None:
            self.future.set_result(None)
        else:
            self.future.set_exception(self.error)


class _TaskQueue:
    """What a pool's threads share. It takes no lock, since a finalizer may close it at any moment.

    ``tokens`` holds a True for each entry of ``urgent`` and ``normal``, and a False ends a thread.
    """

    def __init__(self, name: str, count: int, device: Device) -> None:
        self.urgent, self.normal = deque[_Batch](), deque[_Batch]()
        self.tokens = SimpleQueue[bool]()
        self.closed, self.pid = False, os.getpid()
        # The latest urgent and normal batches that an exit waits for.
        self.must_finish: dict[bool, Future[None]] = {}
        self.threads = [
            threading.Thread(target=self._serve, args=(number, device), name=name, daemon=True)
            for number in range(count)
        ]
        for thread in self.threads:
            thread.start()

    def _serve(self, number: int, device: Device) -> None:
        """Run one task for each True token, until a False one ends this thread."""
        device.bind_thread()
        with internals.plain_torch():
            while self.tokens.get():
                self._run_one(number)

    def _run_one(self, number: int) -> None:
        """Run one queued task, urgent ones first. After ``close`` it fails without running."""
        try:
            batch = self.urgent.popleft()
        except IndexError:
            batch = self.normal.popleft()
        if self.closed:
            batch.error = batch.error or _too_late()
        batch.run_next(number)

    def close(self) -> None:
        """Fail the tasks that have not begun."""
        self.closed = True
        self.end_threads()

    def end_threads(self) -> None:
        """End the threads once the queue is empty: a model may outlive its optimizer's pool."""
        for _ in self.threads:
            self.tokens.put(False)


def _too_late() -> Unsupported:
    """Return the error for work submitted in a forked process, or at shutdown."""
    return Unsupported(
        "State on the host or on disk cannot be used from a forked process, or once Python is "
        "shutting down. Use the model in the process that prepared it."
    )


_queues = weakref.WeakSet[_TaskQueue]()


class ThreadPool:
    """Daemon threads that run numbered tasks. Any thread may submit. They end after this object."""

    def __init__(self, name: str, threads: int, device: Device) -> None:
        self.threads, self._queue = threads, _TaskQueue(name, threads, device)
        _queues.add(self._queue)
        weakref.finalize(self, self._queue.end_threads).atexit = False

    def submit(
        self, task: Task, count: int, *, urgent: bool = False, finish_at_exit: bool = False
    ) -> Future[None]:
        """Queue ``count`` tasks, to be begun in order. Urgent ones pass all the others."""
        queue, batch = self._queue, _Batch(task, count)
        if queue.closed or queue.pid != os.getpid():
            raise _too_late()
        if not count:
            batch.future.set_result(None)
        queuing = map((queue.urgent if urgent else queue.normal).append, [batch] * count)
        # In one call that runs no bytecode, so that Ctrl-C cannot leave a task without its token.
        deque(itertools.chain(queuing, map(queue.tokens.put, [True] * count)), maxlen=0)
        if finish_at_exit and count:
            queue.must_finish[urgent] = batch.future
        return batch.future


def await_result(future: Future[None]) -> None:
    """Wait for a future, and raise a copy of its error, if any.

    The original would gain the caller's frames in its traceback, and so keep the model alive.
    """
    if (error := future.exception()) is not None:
        raise copy.copy(error) from error


class _FutureEvent(Event):
    """An ``Event`` for work on a thread. Waiting for it blocks the host."""

    def __init__(self, future: Future[None]) -> None:
        self.future = future

    def query(self) -> bool:
        return self.future.done()

    def wait(self) -> None:
        self.synchronize()  # No stream can wait for a thread, so the host does.

    def synchronize(self) -> None:
        await_result(self.future)


class ThreadStream(Stream):
    """A side stream with a thread of its own, whose work may therefore block."""

    def __init__(self, thread: ThreadPool, device: Device) -> None:
        assert thread.threads == 1, "or the work would not run in order"
        self._thread, self._stream = thread, device.new_stream()
        self._last: _FutureEvent | None = None

    def run(
        self, work: Callable[[], object], after: Iterable[Event], *, now: bool = False
    ) -> Event:
        events = list(after)

        def task(*_: int) -> None:
            self._stream.run(work, events).synchronize()

        self._last = _FutureEvent(self._thread.submit(task, 1))
        return self._last

    def record_event(self) -> Event:
        return self._last or Event()

    def drain(self) -> None:
        """Block until all queued work is done. Errors are left for whoever awaits the events."""
        if self._last is not None:
            wait([self._last.future])


@atexit.register
def _close_all() -> None:
    """At exit, let each thread finish its task: stopping a daemon inside torch would abort."""
    queues = [queue for queue in _queues if queue.pid == os.getpid()]
    wait([future for queue in queues for future in queue.must_finish.values()])
    deadline = time.monotonic() + _EXIT_SECONDS
    for queue in queues:
        queue.close()
    for thread in (thread for queue in queues for thread in queue.threads):
        thread.join(max(0.0, deadline - time.monotonic()))
