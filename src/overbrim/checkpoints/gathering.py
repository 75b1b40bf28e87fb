"""Reads any range of a master on rank 0, from the ranks that hold it. The engine is at rest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overbrim.checkpoints.collective_errors import DeferredError
from overbrim.checkpoints.tensorfile import TensorEntry
from overbrim.chunks.chunk import Slot
from overbrim.engine import Engine


def read_master(slot: Slot, part: slice) -> Tensor:
    """Return flat elements of a master. They must lie in this rank's span."""
    return slot.chunk.shard.read_master(slot.in_shard(part))


class Gatherer:
    """Rank 0 reads entries inside ``on_rank_0``, while the other ranks send it their shards.

    Each block is requested by itself, so rank 0 may fail at any point and still release the others.
    ``read_own`` gives other values than masters. It also gets the ``which`` given to ``entry``.
    """

    def __init__(self, engine: Engine, read_own: Callable[..., Tensor] = read_master) -> None:
        self.engine, self._read_own = engine, read_own
        self._slots = {slot.name: slot for slot in engine.all_slots()}

    def entry(self, key: str, slot: Slot, dtype: torch.dtype, *which: str) -> TensorEntry:
        """Return a parameter's whole tensor, to be read inside ``on_rank_0``."""
        read = functools.partial(self._read, slot, dtype, which)
        return TensorEntry(key, dtype, tuple(slot.shape), read)

    def on_rank_0(self, deferred: DeferredError, write: Callable[[], object]) -> None:
        """Run ``write`` on rank 0 and serve its reads. Its error is raised on all ranks."""
        if self.engine.rank == 0:
            with deferred.catch():
                try:
                    write()
                finally:
                    self.engine.exchange_objects(None)
        else:
            while (request := self.engine.exchange_objects(None)[0]) is not None:
                self._send(*request)
        deferred.gather_or_raise()

    def _read(self, slot: Slot, dtype: torch.dtype, which: tuple[str, ...], part: slice) -> Tensor:
        pieces = []
        # The first replica has the mesh's lowest ranks, so a shard's index is also its rank.
        for owner in range(slot.chunk.group.size):
            span = slot.span_of(owner)
            overlap = slice(max(span.start, part.start), min(span.stop, part.stop))
            if overlap.start >= overlap.stop:
                continue
            if owner == 0:
                pieces.append(self._read_own(slot, overlap, *which).to(dtype).cpu())
            else:
                request: tuple[Any, ...] = slot.name, dtype, overlap, owner, *which
                self.engine.exchange_objects(request)
                pieces.append(self._send(*request))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _send(self, name: str, dtype: torch.dtype, part: slice, owner: int, *which: str) -> Tensor:
        if self.engine.rank == owner:
            block = self._read_own(self._slots[name], part, *which).to(dtype).cpu()
        else:
            block = torch.empty(part.stop - part.start, dtype=dtype, device="cpu")
        self.engine.broadcast(block, owner)
        return block
