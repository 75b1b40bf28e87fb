"""Detect the user's edits of a chunk's working weights, and carry them to the shards.

Most edits bump a version counter. ``p.data.clamp_()`` does not, so a chunk that the user could have
written that way is also fingerprinted, which means that its bits are hashed.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NoReturn

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.chunks.quantized import edit_refused
from overbrim.chunks.shard import differing
from overbrim.distributed.group import Group
from overbrim.distributed.mesh import Mesh
from overbrim.kernels import kernels_for
from overbrim.memory.arrays import Array, copy, dense, read
from overbrim.memory.tiers import Tiers
from overbrim.placement import Tier
from overbrim.platform.torch_private import internals


def _fingerprint(buffer: Tensor | None) -> Tensor:
    """Hash a flat buffer on its own device, without a host sync."""
    assert buffer is not None
    return kernels_for(buffer).fingerprint(buffer)


def fingerprint(tensor: Tensor) -> int:
    """Return a hash of the bits of any dense tensor. This syncs with the device."""
    raw = dense(tensor.detach().reshape(-1)).view(torch.uint8)
    if len(raw) % 4 or raw.data_ptr() % 4 or raw.storage_offset() % 4:
        raw = torch.cat([raw, raw.new_zeros(-len(raw) % 4)])
    return int(_fingerprint(raw)) if len(raw) else 0


def agreed_edit(
    world: Group,
    marks: Sequence[tuple[int, torch.dtype] | None],
    mine: Array | None,
    numel: int,
    span: slice,
    stored: Tensor,
) -> Tensor:
    """Merge the ranks' edits into ``stored``; for each element, the lowest editing rank wins.

    Collective. ``mine`` is this rank's edited copy of all ``numel`` elements, or None, and
    ``stored`` is this rank's ``span`` of them. ``marks`` has each rank's fingerprint and dtype, or
    None if it made no edit. If all marks are equal, nothing is broadcast.
    """
    editors = {marks.index(mark): mark for mark in marks if mark is not None}
    dtypes = {dtype for _, dtype in editors.values()}
    result = stored.to(dtypes.pop() if len(dtypes) == 1 else stored.dtype)
    for rank, mark in sorted(editors.items(), reverse=True):
        if mine is not None and mark == marks[world.rank]:
            theirs = read(mine)
        else:
            theirs = torch.empty(numel, dtype=mark[1], device="cpu")
        if len(set(marks)) > 1:
            world.broadcast(theirs, rank)
        part = theirs[span].to(result.device)
        result = torch.where(differing(part, stored.to(part.dtype)), part, result)
    return result


def _versions(chunk: Chunk) -> list[int]:
    """Return autograd's version counter of each working weight in a chunk."""
    return [internals.version(slot.working) for slot in chunk.slots]


def _slot_mark(slot: Slot) -> tuple[int, Tensor]:
    """Return the version and fingerprint of one slot's working weight."""
    assert slot.chunk.buffer is not None
    start, stop = slot.offset // 4 * 4, -(-(slot.offset + slot.numel) // 4) * 4  # whole words
    return internals.version(slot.working), _fingerprint(slot.chunk.buffer[start:stop])


class EditTracker:
    """Holds the versions and fingerprints that each present chunk had when last unedited.

    The thread that runs the model uses it, on the compute stream. A present chunk is in
    ``_versions`` unless its buffer is the master itself. It is in ``_fingerprints`` too once the
    user can write to it without bumping a version.
    """

    def __init__(self, tiers: Tiers, mesh: Mesh) -> None:
        self._tiers, self._mesh = tiers, mesh
        self._versions: dict[Chunk, list[int] | None] = {}
        self._fingerprints: dict[Chunk, Tensor] = {}
        # Made on demand, so that checking each parameter in turn costs one pass in total.
        self._by_slot: dict[Chunk, dict[Slot, tuple[int, Tensor]]] = {}

    @staticmethod
    def edits_in_place(chunk: Chunk) -> bool:
        """Return whether the chunk's buffer is its master too, so that edits need no collecting."""
        return chunk.held_once and not chunk.shard.format.has_separate_master

    def track(self, chunk: Chunk) -> None:
        """Take a chunk's current values as unedited. A resident chunk is fingerprinted at once."""
        self.forget(chunk)
        if not self.edits_in_place(chunk):
            self._versions[chunk] = _versions(chunk)
            if chunk.resident:
                self.expose(chunk)

    def forget(self, chunk: Chunk) -> None:
        """Stop tracking a chunk whose buffer is stale or gone."""
        self._versions.pop(chunk, None)
        self._fingerprints.pop(chunk, None)
        self._by_slot.pop(chunk, None)

    def expose(self, chunk: Chunk) -> None:
        """Fingerprint a tracked chunk, because the user can now write to it unseen."""
        if chunk in self._versions and chunk not in self._fingerprints:
            self._fingerprints[chunk] = _fingerprint(chunk.buffer)

    def mark_edited(self, chunk: Chunk) -> None:
        """Make the next ``collect`` treat a tracked chunk as edited."""
        if chunk in self._versions:
            self._versions[chunk] = None

    def has_new_version(self, chunk: Chunk) -> bool:
        """Return whether any weight of a tracked chunk has had its version bumped."""
        return chunk in self._versions and self._versions[chunk] != _versions(chunk)

    def refuse(self, chunk: Chunk, what: object) -> NoReturn:
        """Undo an edit of a quantized chunk by dequantizing its buffer again, and raise."""
        chunk.dequantize()
        chunk.bind()
        self.track(chunk)
        self.expose(chunk)
        raise edit_refused(what)

    def is_unedited(self, slot: Slot) -> bool:
        """Return True only if a slot is known to have no edit to collect.

        After False, collect its chunk and call ``track_slots``.
        """
        if slot.chunk not in self._versions:
            return True
        if self._versions[slot.chunk] is None or slot.chunk not in self._by_slot:
            return False
        (version, before), now = self._by_slot[slot.chunk][slot], _slot_mark(slot)
        return version == now[0] and torch.equal(before, now[1])

    def track_slots(self, chunk: Chunk) -> None:
        """Record a version and a fingerprint for each slot of a chunk, for ``is_unedited``."""
        if chunk in self._versions:
            self._by_slot[chunk] = {slot: _slot_mark(slot) for slot in chunk.slots}

    def collect(self, chunks: Sequence[Chunk], *, evicting: bool, undoable: bool) -> None:
        """Save those of these present chunks whose versions or fingerprints have changed.

        All fingerprints are compared in one device sync. An edited quantized chunk raises.
        """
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
            for slot in chunk.slots:
                slot.revise()
            exposed = chunk in self._fingerprints
            self.track(chunk)
            if exposed:
                self.expose(chunk)

    def _temporaries(self, chunk: Chunk) -> AbstractContextManager[None]:
        """Charge the ledger for storing an edit: copies of the weights and shard, and a mask."""
        runtime = self._tiers.runtime
        ledger = runtime.on_device if chunk.shard.tier is Tier.DEVICE else runtime.on_host
        return ledger.temporarily(chunk.nbytes + chunk.shard.weights.nbytes + chunk.shard_numel)

    def _save(self, chunk: Chunk, evicting: bool, undoable: bool) -> None:
        """Store the changed elements of a chunk's buffer in its shard, or set the buffer aside.

        It is set aside in ``chunk.edited``, until ``merge``, on several ranks or if the edit may
        yet be undone. ``undoable`` first copies the exact masters, for the same case.
        """
        assert chunk.buffer is not None
        shard = chunk.shard
        # SAM and the like undo an edit before the step, and the exact master must survive that.
        may_undo = (
            evicting
            and shard.remainder is not None
            and self._tiers.off_device_tier_for(chunk.nbytes) is not None
        )
        at_once = self._mesh.size == 1 and not may_undo and chunk.edited is None
        if undoable and (chunk.held_once or at_once):
            shard.keep_for_undo(chunk.dtype)
        if chunk.held_once:
            assert shard.remainder is not None
            with self._temporaries(chunk):
                rounded = read(shard.remainder).to(chunk.buffer)  # A frozen master is on the host.
                shard.take_edits(chunk.buffer, shard.differs(rounded))
        elif at_once:
            with self._temporaries(chunk):
                weights = chunk.buffer.to(shard.where)
                shard.take_edits(weights, shard.differs(weights))
            # Wait, since the next fetch reads the shard from another stream.
            self._tiers.device.record_event().synchronize()
        else:
            # Not into the shard yet: a slower rank would fetch this edit, and then repeat it.
            if chunk.edited is None:
                purpose = f"an edit of {chunk} until the next step"
                chunk.edited = self._tiers.unplanned_zeros(chunk.numel, chunk.dtype, purpose)
            copy(chunk.edited, chunk.buffer)

    def merge(self, chunks: Sequence[Chunk], *, undoable: bool) -> list[Chunk]:
        """In a barrier, store all ranks' ``chunk.edited`` in the shards. Return those chunks.

        Collective: the ranks exchange a fingerprint for each chunk, with 0 for no edit.
        """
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
                    chunk.shard.keep_for_undo(chunk.dtype)
                self._merge(chunk, row)
        return [chunk for chunk, _ in merged]

    def _merge(self, chunk: Chunk, fingerprints: list[int]) -> None:
        """Write this rank's part of the agreed edit to its shard, and free ``chunk.edited``."""
        shard, numel = chunk.shard, chunk.shard_numel
        shard.wait_for_update()
        marks = [(each, chunk.dtype) if each else None for each in fingerprints]
        span = slice(chunk.group.rank * numel, (chunk.group.rank + 1) * numel)
        result = agreed_edit(
            self._mesh.world, marks, chunk.edited, chunk.numel, span, read(shard.weights)
        )
        shard.take_edits(result, shard.differs(result))
        for slot in chunk.slots:
            slot.revise()
        if chunk.edited is not None:
            self._tiers.release_unplanned(chunk.edited)
            chunk.edited = None
