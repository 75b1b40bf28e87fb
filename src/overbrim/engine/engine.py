"""The parts behind one prepared model, wired together."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

from overbrim.chunks.chunk import Chunk
from overbrim.chunks.slot import Slot
from overbrim.chunks.traffic import Traffic
from overbrim.engine import registry
from overbrim.engine.capture import Capture
from overbrim.engine.edits import Edits
from overbrim.engine.gradients import Gradients
from overbrim.engine.meetings import Meetings
from overbrim.engine.outflow import Outflow
from overbrim.engine.pilot import Pilot
from overbrim.engine.room import Room
from overbrim.engine.weights import Weights
from overbrim.errors import Unsupported
from overbrim.memory.tiers import Tiers
from overbrim.optim.local import Local
from overbrim.optim.scaler import LossScale
from overbrim.parallel.coordinator import Coordinator
from overbrim.parallel.link import Link
from overbrim.parallel.team import Team
from overbrim.planning.placement import Plan, Tier
from overbrim.platform import internals
from overbrim.tracing.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Model state on this rank. Activations and ignored parameters are not counted."""

    device_bytes: int
    peak_device_bytes: int
    host_bytes: int
    disk_bytes: int
    host_parameters: int


class Engine:
    """The model's hooks and its optimizers keep this alive; it does not keep them."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        locals_: Sequence[Local],
        plan: Plan,
        tiers: Tiers,
        team: Team,
        scale: LossScale | None,
        pilot: Pilot | None = None,
    ) -> None:
        self.chunks, self.tiers, self.team, self.scale = chunks, tiers, team, scale
        self.device = tiers.device
        self.slots = {id(slot.param): slot for chunk in chunks for slot in chunk.slots}
        self.locals = {id(local.param): local for local in locals_}
        self.pilot = pilot
        self.skipped_steps = 0
        alone = team.size == 1

        may_stream = pilot is not None or any(not chunk.resident for chunk in chunks)
        traffic = self.traffic = Traffic(chunks, tiers, team, plan.scratch_bytes)
        link = (
            Link(traffic)
            if alone
            else Coordinator(traffic, team, self.device, needed_later=may_stream)
        )
        hooks: list[RemovableHandle] = []
        weakref.finalize(self, _close, chunks, link, tiers, hooks).atexit = False

        self.timeline = Timeline()
        room = Room(tiers, self.timeline)
        self._edits = Edits(tiers, team)
        self.weights = Weights(chunks, room, traffic, link, self._edits, plan.window_bytes)
        outflow = self.outflow = Outflow(room, link, plan.transit_bytes, alone=alone)
        room.reclaim_by(
            outflow.retire_one, self.weights.evict_one, outflow.relay.close, outflow.send_one
        )
        local_grads = any(local.param.numel() and local.param.requires_grad for local in locals_)
        self.meetings = Meetings(team, link, self.device, traffic, self.outflow, local_grads)
        self.gradients = Gradients(chunks, self.outflow, self.meetings)
        self.capture = Capture(
            self.gradients, self.outflow, self.weights, locals_, scale, pilot, alone=alone
        )
        hooks += self.capture.hooks
        for chunk in chunks:
            if chunk.resident:
                self.weights.acquire(chunk)

    @contextmanager
    def at_rest(self, call: str, chunks: Sequence[Chunk] | None = None) -> Iterator[None]:
        """Meet the other ranks, with every edit of these chunks stored and no transfer running.

        Whoever then changes stored weights calls ``weights_changed``.
        """
        chunks = self.chunks if chunks is None else chunks
        with internals.plain_torch():
            try:
                with self.meetings.hold(call):
                    self.weights.collect_edits(chunks)
                    self.weights.invalidate(self._edits.merge(chunks))
                    self.device.synchronize()
                    yield
            finally:
                self.weights.refresh()

    def weights_changed(self, slots: Sequence[Slot]) -> None:
        # The version bump lets autograd refuse a graph that was built on the old values.
        torch.autograd.graph.increment_version([slot.param for slot in slots])
        self.weights.invalidate(dict.fromkeys(slot.chunk for slot in slots))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep gradients on this rank, as far as the budget allows, until a later backward."""
        held = self.team.size > 1
        self.outflow.holding += held
        try:
            yield
        finally:
            self.outflow.holding -= held

    def made_device_bytes(self) -> int:
        """Return the ledger, less optimizer state that is charged but not yet allocated."""
        unmade = sum(chunk.shard.unmade_device_bytes() for chunk in self.chunks)
        return self.tiers.on_device.used_bytes - unmade

    def stats(self) -> Stats:
        hosted = (s for s in self.gradients.slots if s.chunk.shard.tier is Tier.HOST)
        return Stats(
            device_bytes=self.tiers.on_device.used_bytes,
            peak_device_bytes=self.tiers.on_device.peak_bytes,
            host_bytes=self.tiers.on_host.used_bytes,
            disk_bytes=self.tiers.on_disk.used_bytes,
            host_parameters=sum(slot.piece_numel for slot in hosted),
        )

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Unsupported(
            "A prepared model or optimizer cannot be copied or pickled. Copy it before prepare, "
            "or use its state_dict()."
        )


def _close(chunks: Sequence[Chunk], link: Link, tiers: Tiers, hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
    for chunk in chunks:
        for slot in chunk.slots:
            registry.by_param.pop(id(slot.param), None)
            registry.keepers.pop(slot, None)
        for window in chunk.windows.values():
            registry.by_storage.pop(internals.storage_id(window), None)

    def free() -> None:
        tiers.device.synchronize()  # The allocator knows nothing of the side streams.
        for chunk in chunks:
            chunk.free()
        tiers.close_disk()

    link.close(then=free)
