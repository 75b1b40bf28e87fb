"""Rank 0 reads any part of any master, and the other ranks answer. The engine is at rest."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.engine.engine import Engine


def read_master(slot: Slot, part: slice) -> Tensor:
    """Return flat elements of a master. They must lie in this rank's span."""
    return slot.chunk.shard.read_master(slot.in_shard(part))


class Gatherer:
    """Rank 0 asks for each block, so it may stop at any point without stranding the others."""

    def __init__(self, engine: Engine) -> None:
        self._group = engine.mesh.world
        self._slots = {slot.name: slot for slot in engine.all_slots()}

    @contextmanager
    def asking(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._group.exchange_objects(None)

    def answer(self) -> None:
        while (request := self._group.exchange_objects(None)[0]) is not None:
            self._send(*request)

    def read(self, slot: Slot, dtype: torch.dtype, part: slice) -> Tensor:
        pieces = []
        # The first replica's ranks are the team's first, so their numbers are the same in both.
        for owner in range(slot.chunk.group.size):
            span = slot.span_of(owner)
            overlap = slice(max(span.start, part.start), min(span.stop, part.stop))
            if overlap.start >= overlap.stop:
                continue
            if owner == 0:
                pieces.append(read_master(slot, overlap).to(dtype).cpu())
            else:
                request = slot.name, dtype, overlap, owner
                self._group.exchange_objects(request)
                pieces.append(self._send(*request))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _send(self, name: str, dtype: torch.dtype, part: slice, owner: int) -> Tensor:
        if self._group.rank == owner:
            block = read_master(self._slots[name], part).to(dtype).cpu()
        else:
            block = torch.empty(part.stop - part.start, dtype=dtype, device="cpu")
        self._group.broadcast(block, owner)
        return block
