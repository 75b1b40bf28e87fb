"""Notice edits of the whole copy of a chunk, and carry them to the stored weights.

``p.data.clamp_()`` bumps no version counter, so whatever could have been edited unseen is
fingerprinted too.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NoReturn

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.chunks.quantized import edit_refused
from overbrim.distributed.mesh import Mesh
from overbrim.errors import DoesNotFit
from overbrim.kernels import kernels_for
from overbrim.memory.arrays import copy, read
from overbrim.memory.tiers import Tiers
from overbrim.placement import Tier
from overbrim.platform.torch_private import internals


def _fingerprint(buffer: Tensor | None) -> Tensor:
    assert buffer is not None
    return kernels_for(buffer).fingerprint(buffer)


def _versions(chunk: Chunk) -> list[int]:
    return [internals.version(slot.param) for slot in chunk.slots]


def _slot_mark(slot: Slot) -> tuple[int, Tensor]:
    assert slot.chunk.buffer is not None
    start, stop = slot.offset // 4 * 4, -(-(slot.offset + slot.numel) // 4) * 4  # whole words
    return internals.version(slot.param), _fingerprint(slot.chunk.buffer[start:stop])


class EditTracker:
    """Used by whichever thread runs the ``ParamFetcher``, on the compute stream.

    A present chunk is in ``_versions`` unless an edit of it is an edit of the master itself. It is
    in ``_fingerprints`` too once the program can write to it unseen.
    """

    def __init__(self, tiers: Tiers, mesh: Mesh) -> None:
        self._tiers, self._mesh = tiers, mesh
        self._versions: dict[Chunk, list[int] | None] = {}
        self._fingerprints: dict[Chunk, Tensor] = {}
        # Made on demand, so that asking after each parameter in turn costs one pass in all.
        self._by_slot: dict[Chunk, dict[Slot, tuple[int, Tensor]]] = {}

    def track(self, chunk: Chunk) -> None:
        """Start from a copy that has just arrived."""
        self.forget(chunk)
        if chunk.format.has_separate_master or not chunk.held_once:
            self._versions[chunk] = _versions(chunk)
            if chunk.resident:
                self.expose(chunk)

    def forget(self, chunk: Chunk) -> None:
        self._versions.pop(chunk, None)
        self._fingerprints.pop(chunk, None)
        self._by_slot.pop(chunk, None)

    def expose(self, chunk: Chunk) -> None:
        """Note that the program can now write to the copy without an operation on a parameter."""
        if chunk in self._versions and chunk not in self._fingerprints:
            self._fingerprints[chunk] = _fingerprint(chunk.buffer)

    def suspect(self, chunk: Chunk) -> None:
        if chunk in self._versions:
            self._versions[chunk] = None

    def has_new_version(self, chunk: Chunk) -> bool:
        return chunk in self._versions and self._versions[chunk] != _versions(chunk)

    def refuse(self, chunk: Chunk, what: object) -> NoReturn:
        """Undo the edits of a quantized chunk, whose records are still in its buffer."""
        chunk.dequantize()
        chunk.bind()
        self.track(chunk)
        self.expose(chunk)
        raise edit_refused(what)

    def is_unedited(self, slot: Slot) -> bool:
        """False also if that is unknown: collect the chunk then, and call ``track_slots``."""
        if slot.chunk not in self._versions:
            return True
        if self._versions[slot.chunk] is None or slot.chunk not in self._by_slot:
            return False
        (version, before), now = self._by_slot[slot.chunk][slot], _slot_mark(slot)
        return version == now[0] and torch.equal(before, now[1])

    def track_slots(self, chunk: Chunk) -> None:
        if chunk in self._versions:
            self._by_slot[chunk] = {slot: _slot_mark(slot) for slot in chunk.slots}

    def collect(self, chunks: Sequence[Chunk], *, evicting: bool, undoable: bool) -> None:
        """Save the edits in these present chunks."""
        chunks = [chunk for chunk in chunks if chunk in self._versions]
        edited = {chunk for chunk in chunks if self._versions[chunk] != _versions(chunk)}
        if fingerprinted := [c for c in chunks if c in self._fingerprints and c not in edited]:
            before = torch.stack([self._fingerprints[chunk] for chunk in fingerprinted])
            differs = before != torch.stack([_fingerprint(chunk.buffer) for chunk in fingerprinted])
            edited |= {c for c, flag in zip(fingerprinted, differs.tolist(), strict=True) if flag}
        for chunk in edited:
            if chunk.quantized:
                self.refuse(chunk, chunk)
            self._save(chunk, evicting, undoable)
            exposed = chunk in self._fingerprints
            self.track(chunk)
            if exposed:
                self.expose(chunk)

    def _temporaries(self, chunk: Chunk) -> AbstractContextManager[None]:
        """Storing an edit takes a copy of the weights, another of the shard, and a mask."""
        runtime = self._tiers.runtime
        ledger = runtime.on_device if chunk.shard.tier is Tier.DEVICE else runtime.on_host
        return ledger.temporarily(chunk.nbytes + chunk.shard.weights.nbytes + chunk.shard_numel)

    def _save(self, chunk: Chunk, evicting: bool, undoable: bool) -> None:
        assert chunk.buffer is not None
        shard = chunk.shard
        # An edit may be undone before the step, as in SAM, and then the master must survive it.
        may_undo = (
            evicting
            and shard.remainder is not None
            and self._tiers.off_device_tier_for(chunk.nbytes) is not None
        )
        if chunk.held_once:
            assert shard.remainder is not None
            if undoable:
                self._keep_for_undo(chunk)
            with self._temporaries(chunk):
                shard.take_edits(chunk.buffer, shard.differs(read(shard.remainder).to(chunk.dtype)))
        elif self._mesh.size == 1 and not may_undo and chunk.edited is None:
            if undoable:
                self._keep_for_undo(chunk)
            with self._temporaries(chunk):
                weights = chunk.buffer.to(shard.where)
                shard.take_edits(weights, shard.differs(weights))
            # The next fetch reads it from another stream.
            self._tiers.device.record_event().synchronize()
        else:
            # Not into the shard yet: a rank that has still to make this edit would make it twice.
            if (edited := chunk.edited) is None:
                if (tier := self._tiers.off_device_tier_for(chunk.nbytes)) is None:
                    raise DoesNotFit(
                        f"An in-place edit of {chunk} needs a whole copy of it on the host until "
                        "the next step, and host_memory has no room. Raise host_memory."
                    )
                edited = self._tiers.uncharged_zeros(tier, chunk.numel, chunk.dtype)
                self._tiers.ledger(tier).charge(chunk.nbytes)
            copy(edited, chunk.buffer)
            chunk.edited = edited

    def _keep_for_undo(self, chunk: Chunk) -> None:
        """An EMA is swapped in, saved, and swapped out. The masters must survive that."""
        if not chunk.shard.keep_for_undo():
            warnings.warn(
                "Weights were edited in place, and host_memory has no room for a copy of their "
                "masters. If the edit is undone, they keep only their half-precision values.",
                stacklevel=2,
            )

    def merge(self, chunks: Sequence[Chunk], *, undoable: bool) -> list[Chunk]:
        """In a barrier, store all ranks' edits. Return the chunks that changed."""
        mine = [0 if c.edited is None else int(_fingerprint(read(c.edited))) | 1 for c in chunks]
        if not chunks or (self._mesh.size == 1 and not any(mine)):
            return []
        fingerprints = self._mesh.world.exchange(torch.tensor(mine, device="cpu")).T.tolist()
        merged = [(chunk, row) for chunk, row in zip(chunks, fingerprints, strict=True) if any(row)]
        if merged:
            self._tiers.device.synchronize()
        for chunk, row in merged:
            with self._temporaries(chunk):
                if undoable:
                    self._keep_for_undo(chunk)
                self._merge(chunk, row)
        return [chunk for chunk, _ in merged]

    def _merge(self, chunk: Chunk, fingerprints: list[int]) -> None:
        """Each element takes the value of the lowest rank that changed it."""
        shard, world = chunk.shard, self._mesh.world
        shard.wait_for_update()
        result = read(shard.weights).clone()
        for rank in sorted({fingerprints.index(p) for p in fingerprints if p}, reverse=True):
            if chunk.edited is None or fingerprints[rank] != fingerprints[world.rank]:
                theirs = torch.empty(chunk.numel, dtype=chunk.dtype, device="cpu")
            else:
                theirs = read(chunk.edited)
            if len(set(fingerprints)) > 1:
                world.broadcast(theirs, rank)
            part = chunk.group.part(theirs).to(result.device)
            result = torch.where(shard.differs(part), part, result)
        shard.take_edits(result, shard.differs(result))
        if chunk.edited is not None:
            tier = Tier.HOST if isinstance(chunk.edited, Tensor) else Tier.DISK
            chunk.edited = None
            self._tiers.ledger(tier).release(chunk.nbytes)
