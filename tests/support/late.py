"""A device whose side streams run as late as they may, and whose idle memory is poison.

A missing wait, which a real GPU would only sometimes show, gives NaN here every time.
"""

import threading
from collections import deque
from contextlib import contextmanager
from unittest import mock

import torch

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


class LateDevice(devices.Device):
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
