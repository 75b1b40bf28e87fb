"""A device whose side streams run as late as they may, and whose idle memory is poison.

A missing wait, which a real GPU would only sometimes show, gives NaN here every time.
"""

import threading
import time
from collections import deque
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from overbrim.memory import runtime
from overbrim.platform import devices
from overbrim.platform.torch_private import internals

_USUAL_RUNTIMES = runtime.runtimes


class LateEvent(devices.Event):
    def __init__(self, stream):
        self.stream, self.count = stream, stream.queued

    def query(self):
        return self.stream.finished >= self.count

    def wait(self):
        with self.stream.lock, internals.plain_torch():
            while not self.query():
                work, after = self.stream.queue.popleft()
                for event in after:
                    event.wait()
                work()
                self.stream.finished += 1

    synchronize = wait


class LateStream(devices.Stream):
    def __init__(self, lock):
        self.lock, self.queue, self.queued, self.finished = lock, deque(), 0, 0

    def run(self, work, after, *, now=False):
        with self.lock:
            self.queue.append((work, list(after)))
            self.queued += 1
        if now:
            self.record_event().wait()
        return self.record_event()

    def record_event(self):
        return LateEvent(self)


# The program's collectives that are queued on the compute stream.
_queued_collectives = []


def all_reduce(tensor):
    """As with NCCL: it returns at once, and all later work on the compute stream is behind it."""
    if tensor.is_cuda:
        return dist.all_reduce(tensor)
    _queued_collectives.append(dist.all_reduce(tensor, async_op=True))


def synchronize():
    """Stands for ``tensor.item()`` on a GPU."""
    if torch.cuda.is_available():
        torch.cuda.current_stream().synchronize()
    ComputeEvent().synchronize()


class ComputeEvent(devices.Event):
    def __init__(self):
        _queued_collectives[:] = [work for work in _queued_collectives if not work.is_completed()]
        self.before, self.seconds = list(_queued_collectives), time.perf_counter()

    def query(self):
        return all(work.is_completed() for work in self.before)

    def wait(self):
        for work in self.before:
            work.wait()

    synchronize = wait


class LateDevice(devices.Device):
    def record_event(self, *, timed=False):
        return ComputeEvent()

    def new_stream(self):
        return LateStream(threading.RLock())

    def empty(self, numel, dtype):
        buffer = super().empty(numel, dtype)
        self.retire(buffer)
        return buffer

    def retire(self, buffer):
        buffer.view(torch.uint8).fill_(0xFF)


@contextmanager
def late_transfers():
    """Models prepared inside get the late device, unless there is a real GPU."""
    opener = devices.open_device if torch.cuda.is_available() else LateDevice
    with own_runtimes(opener):
        yield


@contextmanager
def own_runtimes(opener):
    """Models prepared inside share nothing with others. An inner block of one kind is a no-op."""
    if devices.open_device is opener and runtime.runtimes is not _USUAL_RUNTIMES:
        yield
        return
    with (
        mock.patch.object(devices, "open_device", opener),
        mock.patch.object(runtime, "runtimes", {}),
    ):
        yield
