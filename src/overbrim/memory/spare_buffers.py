"""Host buffers for state that leaves the device only for a while, and soon will again."""

from __future__ import annotations

import threading

import torch
from torch import Tensor

from overbrim.memory.host import host_zeros
from overbrim.memory.ledger import Ledger, TotalLedger
from overbrim.memory.pinned_pool import PinnedPool
from overbrim.platform.torch_private import internals


class SpareBuffers:
    """Keeps such buffers between uses, since pinning one takes ten times as long as filling it.

    The thread that runs a model takes and keeps them, while no transfer runs. Any thread may call
    ``clear``. The idle ones are on the ledger's common bytes.
    """

    def __init__(self, pinned: PinnedPool, ledger: TotalLedger) -> None:
        self._pinned, self._ledger = pinned, ledger
        self._idle: list[Tensor] = []
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in list(self._idle))

    def take(self, numel: int, dtype: torch.dtype, owner: Ledger) -> Tensor:
        """Return a buffer with any values, pinned if the system allows. The caller charges it."""
        with self._lock:
            for at, buffer in enumerate(self._idle):
                if (len(buffer), buffer.dtype) == (numel, dtype):
                    self._ledger.release(buffer.nbytes)
                    return self._idle.pop(at)
        if not owner.fits(numel * dtype.itemsize):
            self.clear()
        buffer = host_zeros(numel, dtype)
        self._pinned.pin_in_place(buffer, self)
        return buffer

    def keep(self, buffer: Tensor, owner: Ledger) -> None:
        """Keep a buffer that ``owner`` has released, in at most half of the budget that is free."""
        if owner.fits(self.nbytes + 2 * buffer.nbytes) and not internals.has_views(buffer):
            with self._lock:
                self._ledger.charge(buffer.nbytes)
                self._idle.append(buffer)

    def clear(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
            self._ledger.release(sum(buffer.nbytes for buffer in idle))
