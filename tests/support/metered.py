"""A CPU device that behaves like a small GPU: it counts activations, and runs out of memory."""

import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from overbrim.platform.meter import Reading
from overbrim.platform.ownership import internal
from tests.support.late import LateDevice, own_runtimes

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="pretends that the CPU is a GPU")


@internal
class Allocator(TorchDispatchMode):
    """Counts the storages that operators make, and those that the engine asks the device for."""

    gap_bytes = 0

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.live, self.current = capacity, {}, 0
        self.peak = self.highest = self.failures = self.total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if not any(each.alias_info for each in op._schema.returns):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                    self.count(tensor)
        return result

    def count(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self.live:
            if self.current + storage.nbytes() > self.capacity:
                self.failures += 1
                raise torch.OutOfMemoryError(f"{self.current} + {storage.nbytes()} bytes")
            self.live[storage._cdata] = storage.nbytes()
            self.current += storage.nbytes()
            self.total += storage.nbytes()
            self.peak = max(self.peak, self.current)
            self.highest = max(self.highest, self.current)
            weakref.finalize(storage, self.forget, storage._cdata)
        return tensor

    def forget(self, key):
        self.current -= self.live.pop(key)

    def read(self):
        return Reading(self.current, self.peak, self.failures, self.total)

    def reset_peak(self):
        self.peak = self.current

    def free_bytes(self):
        return self.capacity - self.current

    def release_cache(self):
        """There is no cache."""

    def avoid_fragmentation(self):
        """Nor any fragment."""


@contextmanager
def small_gpu(capacity):
    """Yield the allocator; enter it around the work that should count."""
    allocator = Allocator(capacity)

    class Metered(LateDevice):
        def __init__(self, where):
            super().__init__(where)
            self.meter = allocator

        def empty(self, numel, dtype):
            return allocator.count(super().empty(numel, dtype))

    with (
        own_runtimes(Metered),
        mock.patch("overbrim.planner.step._MARGIN_BYTES", capacity // 100),
    ):
        yield allocator
