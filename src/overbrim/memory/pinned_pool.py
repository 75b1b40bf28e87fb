"""The page-locked host memory of one device that is not part of a plan."""

from __future__ import annotations

import threading
import weakref

import torch
from torch import Tensor

from overbrim.memory.host import Mapping, host_zeros, mapping_of
from overbrim.memory.ledger import TotalLedger
from overbrim.platform.devices import Event


class PinnedPool:
    """Lends buffers to offloaded activations, and pins optimizer state for GPU-assisted updates.

    Pinning is slow, so buffers are used again. The system limits it, so idle buffers make way.
    Any thread may borrow. ``give_back`` only appends, so a finalizer may call it at any moment.
    Between calls, ``nbytes`` counts lent and idle buffers, and all of them are on the ledger.
    """

    def __init__(self, where: torch.device, ledger: TotalLedger) -> None:
        self._where, self._ledger, self.nbytes = where, ledger, 0
        self._idle: list[tuple[Tensor, Event]] = []  # each with its last transfer
        self._pinned_for = weakref.WeakKeyDictionary[Mapping, int]()  # the id of who asked
        self._lock = threading.RLock()

    def borrow(self, nbytes: int) -> tuple[Tensor, Event]:
        """Return a buffer of at least this size, and the event from which it may be written."""
        with self._lock:
            sizes = [len(buffer) for buffer, _ in self._idle]
            if fitting := [size for size in sizes if size >= nbytes]:
                return self._idle.pop(sizes.index(min(fitting)))
            # Batches have grown: without this, every length would leave its buffers behind.
            self.trim(nbytes)
            buffer = host_zeros(nbytes, torch.uint8, self._where)
            self.nbytes += nbytes
            self._ledger.charge(nbytes)
            return buffer, Event()

    @property
    def idle_bytes(self) -> int:
        return sum(len(buffer) for buffer, _ in list(self._idle))

    def give_back(self, buffer: Tensor, last_transfer: Event) -> None:
        self._idle.append((buffer, last_transfer))

    def trim(self, nbytes: int) -> bool:
        """Free about this much of the idle buffers. Return whether there were any."""
        with self._lock:
            before = self.nbytes
            while self._idle and before - self.nbytes < nbytes:
                buffer, last_transfer = self._idle.pop()
                last_transfer.synchronize()
                self.nbytes -= len(buffer)
                self._ledger.release(len(buffer))
            return self.nbytes < before

    def pin_in_place(self, part: Tensor, owner: object) -> bool:
        """Pin the whole buffer that this is part of, if possible. Nothing may be writing it."""
        if self._where.type != "cuda":
            return True
        storage = part.untyped_storage()
        if (mapping := mapping_of(storage)) is None:
            return False
        while mapping.pinned is None:
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            if mapping.pin(whole.bitwise_or_(0), self._where):  # That faults its pages in.
                self._pinned_for[mapping] = id(owner)
            elif not self.trim(self.nbytes):
                return False
        return True

    def unpin(self, owner: object) -> None:
        """Undo an owner's ``pin_in_place`` calls."""
        for mapping in [each for each, key in self._pinned_for.items() if key == id(owner)]:
            del self._pinned_for[mapping]
            mapping.unpin()
