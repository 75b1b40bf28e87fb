"""A device whose side streams run as late as they may, and whose idle memory is poison.

A missing wait, which a real GPU would only sometimes show, gives NaN here every time.
"""

import threading
from collections import deque
from contextlib import contextmanager
from unittest import mock

import torch

from overbrim.platform import devices, internals


class LateMark(devices.Mark):
    def __init__(self, lane):
        self.lane, self.count = lane, lane.queued

    def reached(self):
        return self.lane.finished >= self.count

    def hold(self):
        with self.lane.lock, internals.plain_torch():
            while not self.reached():
                work, after = self.lane.queue.popleft()
                for mark in after:
                    mark.hold()
                work()
                self.lane.finished += 1

    block = hold


class LateLane(devices.Lane):
    def __init__(self, lock):
        self.lock, self.queue, self.queued, self.finished = lock, deque(), 0, 0

    def run(self, work, after, *, now=False):
        with self.lock:
            self.queue.append((work, list(after)))
            self.queued += 1
        if now:
            self.mark().hold()
        return self.mark()

    def mark(self):
        return LateMark(self)


class LateDevice(devices.Device):
    def new_lane(self):
        return LateLane(threading.RLock())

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
    with mock.patch.object(devices, "open_device", opener):
        yield
