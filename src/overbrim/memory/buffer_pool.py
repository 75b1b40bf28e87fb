"""Temporary device buffers for whole weights and for gradients, kept within the budget."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from overbrim.config import format_size
from overbrim.memory.tiers import Tiers


class BufferPool:
    """When the ledger is full, it waits for gradient transfers first, and then evicts weights.

    The thread that runs the model uses it, on the compute stream. The memory itself comes from,
    and goes back to, the device's caching allocator, which all models share.
    """

    def __init__(self, tiers: Tiers) -> None:
        self.tiers = tiers
        self._reclaimers: list[weakref.WeakMethod[Callable[[], bool]]] = []
        self._warned = False

    def reclaim_by(self, *reclaimers: Callable[[], bool]) -> None:
        """Set the methods that make room, cheapest first. Each returns whether it made progress."""
        self._reclaimers = [weakref.WeakMethod(reclaimer) for reclaimer in reclaimers]

    def borrow(self, numel: int, dtype: torch.dtype, purpose: object) -> Tensor:
        """Call the reclaimers until a device buffer fits the budget, and allocate it.

        If none can help, warn and go over budget. ``purpose`` names the buffer in that warning.
        """
        nbytes = numel * dtype.itemsize
        while not self.tiers.on_device.fits(nbytes):
            reclaimers = (reference() for reference in self._reclaimers)
            if not any(reclaim() for reclaim in reclaimers if reclaim):
                # Taking memory from under a live tensor would corrupt the run.
                self._warn(nbytes, purpose)
                break
        return self.tiers.borrow(numel, dtype, overdraw=True)

    def _warn(self, nbytes: int, purpose: object) -> None:
        if not self._warned:
            self._warned = True
            ledger = self.tiers.on_device
            budget = format_size(ledger.used_bytes + ledger.free_bytes)
            warnings.warn(
                f"Model state needs {format_size(ledger.used_bytes + nbytes)} of the device for "
                f"{purpose}, over its budget of {budget}. The program "
                "holds views of many streamed weights at once (p.data, p.detach(), or a large "
                "compiled or tiled block). Clone or drop them, or raise device_memory.",
                stacklevel=2,
            )
