"""Passing device buffers, and the order in which others give way for them."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from overbrim.config import format_size
from overbrim.memory.tiers import Tiers
from overbrim.profiling.timeline import Timeline


class BufferPool:
    def __init__(self, tiers: Tiers, timeline: Timeline) -> None:
        self.tiers, self.timeline = tiers, timeline
        self._reclaimers: list[weakref.WeakMethod[Callable[[], bool]]] = []
        self._warned = False

    def reclaim_by(self, *reclaimers: Callable[[], bool]) -> None:
        """Each frees one buffer if it can, and says so. The cheapest comes first."""
        self._reclaimers = [weakref.WeakMethod(reclaimer) for reclaimer in reclaimers]

    def make(self, nbytes: int, purpose: object) -> None:
        ledger = self.tiers.on_device
        while not ledger.fits(nbytes):
            reclaimers = (reference() for reference in self._reclaimers)
            if not any(reclaim() for reclaim in reclaimers if reclaim):
                # Taking memory from under a live tensor would corrupt the run, so go over.
                self._warn(nbytes, purpose)
                return

    def borrow(self, numel: int, dtype: torch.dtype, purpose: object) -> Tensor:
        self.make(numel * dtype.itemsize, purpose)
        return self.tiers.borrow(numel, dtype, overdraw=True)

    def _warn(self, nbytes: int, purpose: object) -> None:
        if not self._warned:
            self._warned = True
            ledger = self.tiers.on_device
            warnings.warn(
                f"Model state needs {format_size(ledger.used_bytes + nbytes)} of the device for "
                f"{purpose}, over its budget of {format_size(ledger.budget_bytes)}. The program "
                "holds views of many streamed weights at once (p.data, p.detach(), or a large "
                "compiled block). Clone or drop them, or raise device_memory.",
                stacklevel=2,
            )
