"""Threads for work that waits on a disk.

They are daemons, unlike an executor's: a rank whose program has ended may still have to serve the
others, and an exit must not wait for the rest of an update.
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


class Tasks:
    """Their one future ends only with the last, so that none still uses the caller's memory."""

    def __init__(self, count: int) -> None:
        self.future: Future[None] = Future()
        self.error: BaseException | None = None
        self._count, self._finished = count, itertools.count(1)

    def finish_one(self) -> None:
        if next(self._finished) < self._count:
            return
        if self.error is None:
            self.future.set_result(None)
        else:
            self.future.set_exception(self.error)


class _Batch(Tasks):
    def __init__(self, task: Task, count: int) -> None:
        super().__init__(count)
        self._task, self._begun = task, itertools.count()

    def run_next(self, thread: int) -> None:
        try:
            if self.error is None:
                self._task(next(self._begun), thread)
        except BaseException as error:
            self.error = error
        self.finish_one()


class _Shift:
    """What the threads share. It takes no lock, since a finalizer may end it at any moment."""

    def __init__(self, name: str, count: int, device: Device) -> None:
        self.urgent, self.patient = deque[_Batch](), deque[_Batch]()
        self.calls = SimpleQueue[bool]()  # one for each task, and a False to end a thread
        self.over, self.pid = False, os.getpid()
        self.threads = [
            threading.Thread(target=self._serve, args=(number, device), name=name, daemon=True)
            for number in range(count)
        ]
        for thread in self.threads:
            thread.start()

    def _serve(self, number: int, device: Device) -> None:
        device.bind_thread()
        with internals.plain_torch():
            while self.calls.get():
                self._run_one(number)

    def _run_one(self, number: int) -> None:
        try:
            batch = self.urgent.popleft()
        except IndexError:
            batch = self.patient.popleft()
        if self.over:
            batch.error = batch.error or _too_late()
        batch.run_next(number)

    def end(self) -> None:
        self.over = True
        for _ in self.threads:
            self.calls.put(False)


def _too_late() -> Unsupported:
    return Unsupported(
        "State on disk cannot be used from a forked process, or once Python is shutting down. "
        "Use the model in the process that prepared it."
    )


_shifts = weakref.WeakSet[_Shift]()


class Crew:
    def __init__(self, name: str, threads: int, device: Device) -> None:
        self._shift = _Shift(name, threads, device)
        _shifts.add(self._shift)
        weakref.finalize(self, self._shift.end).atexit = False

    def start(self, task: Task, count: int, *, urgent: bool) -> Future[None]:
        """Queue ``count`` tasks, to be begun in order. Urgent ones pass all the others."""
        shift, batch = self._shift, _Batch(task, count)
        if shift.over or shift.pid != os.getpid():
            raise _too_late()
        if not count:
            batch.future.set_result(None)
        queuing = map((shift.urgent if urgent else shift.patient).append, [batch] * count)
        # In one call that runs no bytecode, so that Ctrl-C cannot leave a task unannounced.
        deque(itertools.chain(queuing, map(shift.calls.put, [True] * count)), maxlen=0)
        return batch.future


def await_result(future: Future[None]) -> None:
    """Raise a copy of any error: the kept one would gain the caller's frames, and so its model."""
    if (error := future.exception()) is not None:
        raise copy.copy(error) from error


class _FutureEvent(Event):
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

    def __init__(self, name: str, device: Device) -> None:
        self._crew, self._stream = Crew(name, 1, device), device.new_stream()
        self._last: _FutureEvent | None = None

    def run(
        self, work: Callable[[], object], after: Iterable[Event], *, now: bool = False
    ) -> Event:
        events = list(after)

        def task(*_: int) -> None:
            self._stream.run(work, events).synchronize()

        self._last = _FutureEvent(self._crew.start(task, 1, urgent=False))
        return self._last

    def record_event(self) -> Event:
        return self._last or Event()

    def drain(self) -> None:
        """Wait for all the work. An error is left for whoever needs its result."""
        if self._last is not None:
            wait([self._last.future])


@atexit.register
def _end_all() -> None:
    """A daemon that is stopped inside torch aborts the process, so each finishes its task."""
    shifts = [shift for shift in _shifts if shift.pid == os.getpid()]
    deadline = time.monotonic() + _EXIT_SECONDS
    for shift in shifts:
        shift.end()
    for thread in (thread for shift in shifts for thread in shift.threads):
        thread.join(max(0.0, deadline - time.monotonic()))
