"""Lend the device memory of training to calls without gradients, or give all of it up."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from overbrim.chunks import merges
from overbrim.chunks.chunk import Chunk
from overbrim.config import format_size
from overbrim.engine.phase import Phase, Phases
from overbrim.engine.placement.departures import (
    has_own_blocks,
    holding_of,
    off_device,
    window_sizes,
    without_weights,
)
from overbrim.engine.placement.migration import Migrator
from overbrim.engine.placement.replanner import Replanner
from overbrim.engine.weights.param_fetcher import ParamFetcher
from overbrim.errors import DoesNotFit, Unsupported
from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.inference import Need, most_room_bytes, plan_inference
from overbrim.planner.search import make_plan, with_reserve

# Of the memory within reach, this share stays free for the allocator and the program's own tensors.
_MARGIN_SHARE = 0.04
_WHOLE = Placement(Tier.DEVICE, True)
_rooms: list[weakref.ref[Room]] = []


class Room:
    """One model's departures from its training plan, which stays the ``Migrator``'s plan.

    The thread that runs the model calls it, and each rank decides alone. Any placement gives the
    right result, so giving the room back late costs only time or memory.
    """

    def __init__(
        self, migrator: Migrator, fetcher: ParamFetcher, phases: Phases, replanner: Replanner | None
    ) -> None:
        self._migrator, self._fetcher, self._tiers = migrator, fetcher, migrator.tiers
        self._phases, self._replanner = phases, replanner
        self.may_move = True  # False if the caller dictated the plan
        self.is_parked = False  # the program has moved the model to the CPU
        self.is_held = False  # by a call whose forwards need no room of their own
        self._has_untraced_graph = False  # a part of the model ran with gradients in this step
        self._lent_bytes = 0  # added to the ledger's budget, for weights that are kept
        self._passes = 0  # that the weights were kept for
        _rooms[:] = [*(each for each in _rooms if each()), weakref.ref(self)]

    def _neighbours(self) -> list[Room]:
        """Return the rooms of all models on this device, with this one last."""
        rooms = (room for each in _rooms if (room := each()) and room is not self)
        return [*(room for room in rooms if room._tiers.runtime is self._tiers.runtime), self]

    def _idle_neighbours(self) -> list[Room]:
        """Return this room, and those of the models that are not in a call."""
        return [
            room
            for room in self._neighbours()
            if room is self or not (room._fetcher.call_stack or room._is_in_a_pass())
        ]

    def _is_in_a_pass(self) -> bool:
        return self._phases.current is not Phase.IDLE

    def is_training(self) -> bool:
        """Is any model on the device in a pass, or does a graph await its backward?"""
        return any(
            room._is_in_a_pass()
            or room._has_untraced_graph
            or (room._replanner is not None and room._replanner.graph_pending)
            for room in self._neighbours()
        )

    def free_bytes(self) -> int:
        """Return the device memory that is free now, both physically and in the budget."""
        assert self._tiers.device.meter is not None
        sharing = self._tiers.on_device.total.sharing(self._tiers.on_device.stated_bytes)
        rooms = [room for room in self._neighbours() if room._tiers.on_device in sharing]
        used_bytes = sum(room._migrator.allocated_bytes(Tier.DEVICE) for room in rooms)
        saved = (room._replanner.pending_bytes() for room in rooms if room._replanner)
        left_bytes = self._migrator.budget_bytes - used_bytes - max(saved, default=0)
        return min(self._tiers.device.meter.free_bytes(), left_bytes)

    # --- Calls without gradients ---

    def make(self, need: Need, call: str) -> None:
        """Make room for a call, and keep weights in the rest. ``call`` words it for the error.

        Raises:
            DoesNotFit: Even the low estimate cannot be met. Nothing has moved.
        """
        if not self.may_move:
            return
        for room in self._neighbours() if need.passes else ():
            if room._replanner is not None:
                room._replanner.pause()
        free_bytes = self.free_bytes()
        reach_bytes = free_bytes + self._migrator.allocated_bytes(Tier.DEVICE)
        wanted_bytes = need.wanted_bytes + int(_MARGIN_SHARE * reach_bytes) * bool(need.passes)
        is_current = need.passes <= self._passes or not self._fetcher.has_streamed_chunks
        left_bytes = free_bytes - self._fetcher.unfetched_bytes()
        if not is_current or left_bytes < max(wanted_bytes, need.least_bytes):
            self._replan(need._replace(wanted_bytes=wanted_bytes), call)

    def _replan(self, need: Need, call: str) -> None:
        """Plan from where the chunks of all idle models are now. The others give way first."""
        idle = self._idle_neighbours()
        for room in idle:
            room._keep((), evict=room is not self)
        owners = [(r, c) for r in idle if r.may_move for c in reversed(r._fetcher.chunks)]
        holdings = [
            holding_of(chunk, room._migrator.request, room._fetcher, gains=room is self)
            for room, chunk in owners
        ]
        free_bytes = self.free_bytes() + self._fetcher.streamed_bytes()
        host_bytes = self._tiers.on_host.free_bytes + self._tiers.runtime.spare.nbytes
        emptied_bytes = free_bytes + most_room_bytes(holdings, host_bytes)
        narrow_bytes, wide_bytes = window_sizes(self._migrator.request)
        if need.least_bytes > (most_bytes := max(emptied_bytes - narrow_bytes, free_bytes, 0)):
            raise DoesNotFit(
                f"{call} needs at least {format_size(need.least_bytes)} of the device, and at most "
                f"{format_size(most_bytes)} can be freed. Nothing has run, so training can go on. "
                "Use fewer rows or tokens, or raise device_memory or host_memory."
            )
        window_bytes = max(narrow_bytes, min(wide_bytes, emptied_bytes - need.wanted_bytes))
        spare_bytes = free_bytes - need.wanted_bytes
        plan = plan_inference(holdings, spare_bytes, host_bytes, window_bytes, need.passes)

        moves = {owners[at]: Placement(Tier.HOST, owners[at][1].resident) for at in plan.offloaded}
        moves |= {owners[at]: without_weights(owners[at][1]) for at in plan.streamed}
        kept = [owners[at][1] for at in plan.kept]
        moves |= {(self, chunk): _WHOLE for chunk in kept if has_own_blocks(chunk)}
        for room in idle:
            if not room._displace({c: at for (owner, c), at in moves.items() if owner is room}):
                kept = []
            if room._replanner is not None and not room.is_parked:
                room._replanner.allow_for_gaps(len(room._migrator.homes))
        self._keep([c for c in kept if plan.keeps_dequantized or not has_own_blocks(c)])
        self._passes, self._fetcher.window_bytes = need.passes, window_bytes
        self._lend(sum(unit.nbytes for unit in self._fetcher.kept) + window_bytes)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the room as it is for the block."""
        self.is_held = True
        try:
            yield
        finally:
            self.is_held = False

    def _keep(self, chunks: Iterable[Chunk], *, evict: bool = True) -> None:
        """Keep these chunks' weights once they are fetched, and no others."""
        fetcher, self._passes = self._fetcher, 0
        whole = (c for c in chunks if not (c.placement.resident and fetcher.is_read_in_pieces(c)))
        units = (unit for chunk in whole for unit in fetcher.units_of(chunk))
        # Under a merge, the present weights are only the base. See Note [merging without a write].
        fetcher.kept = {unit for unit in units if not any(s in merges.by_slot for s in unit.slots)}
        if evict:
            fetcher.evict_idle()

    def _lend(self, nbytes: int) -> None:
        """Let the ledger hold this much more than the training plan."""
        ledger, more_bytes = self._tiers.on_device, nbytes - self._lent_bytes
        ledger.budget_bytes += more_bytes
        ledger.planned_bytes += more_bytes
        self._lent_bytes = nbytes

    def _displace(self, moves: Mapping[Chunk, Placement], plan: Plan | None = None) -> bool:
        """Move chunks away from the training plan. Return False if that is not safe now."""
        if not (moves or plan):
            return True
        trained = self._migrator.plan
        window_bytes = max(trained.window_bytes, window_sizes(self._migrator.request)[0])
        self._migrator.homes = {chunk: chunk.placement for chunk in moves} | self._migrator.homes
        plan = plan or replace(trained, window_bytes=window_bytes)
        return self._migrator.migrate(moves, plan, briefly=True)

    def stop_keeping(self) -> None:
        """Evict the weights that any idle model on the device has kept."""
        for room in self._idle_neighbours():
            if room._fetcher.kept and not room.is_held:
                room._keep(())

    def leave_the_reserve(self) -> None:
        """After a long call, free as much for the program's own tensors as training does."""
        reserve_bytes = self._migrator.budget_bytes - self._tiers.on_device.budget_bytes
        if self._fetcher.kept and self.free_bytes() < reserve_bytes + self._lent_bytes:
            self.stop_keeping()

    def before_a_part(self, *, with_grad: bool) -> None:
        """The program calls a part of the model, for which nothing is planned."""
        self.refuse_if_parked("forward")
        self._migrator.update_schedule.prefetch.make_way()
        (self.give_back if with_grad else self.stop_keeping)()
        self._has_untraced_graph |= with_grad

    def before_step(self) -> None:
        self.refuse_if_parked("optimizer.step")
        self.give_back()
        for room in self._neighbours():
            room._has_untraced_graph = False

    def give_back(self) -> None:
        """Return every idle model on the device to its training plan, unless it is parked."""
        if self.is_held:
            return
        self.stop_keeping()
        for room in self._idle_neighbours():
            if not room.is_parked:
                room._go_home()
        for room in self._neighbours():
            if room._replanner is not None:
                room._replanner.resume()

    def _go_home(self) -> None:
        """Restore the training plan, or a smaller one if another library has taken its memory."""
        migrator, plan = self._migrator, self._migrator.plan
        if self._lent_bytes:
            self._lend(0)
            self._fetcher.window_bytes = plan.window_bytes
        if not (migrator.homes or self.is_parked):
            return
        homes, smaller = migrator.homes, None
        if self._tiers.device.meter is not None and self.may_move:
            reach_bytes = self.free_bytes() + migrator.allocated_bytes(Tier.DEVICE)
            if reach_bytes < plan.device_bytes:
                request = migrator.movable_now(replace(migrator.request, device_bytes=reach_bytes))
                smaller = migrator.with_fixed_part(make_plan(with_reserve(request)))
                homes = {chunk: at for chunk, at in homes.items() if migrator.is_fixed(chunk)}
        if migrator.migrate(homes, plan, briefly=True) and (not smaller or migrator.adopt(smaller)):
            migrator.homes = {}

    # --- model.to("cpu"), and back ---

    def park(self) -> None:
        """Move all stored state off the device, and free every buffer there.

        Raises:
            DoesNotFit: The host, with any disk, cannot hold it. Nothing has moved.
            Unsupported: A graph still holds weights.
        """
        plan, moves = off_device(self._migrator)
        if self._replanner is not None:
            self._replanner.pause()
        self._keep(())
        self._lend(0)
        if not self._displace(moves, plan):
            raise Unsupported(
                "A prepared model cannot be moved while a graph holds its weights. Call backward, "
                "or drop the outputs of its last forward."
            )
        self._tiers.claim(plan)
        self.is_parked = True

    def unpark(self) -> None:
        """Take back the device memory of the training plan, or as much of it as is free."""
        self.stop_keeping()
        self._go_home()
        self._tiers.claim(self._migrator.plan)
        self.is_parked = False

    def refuse_if_parked(self, call: str) -> None:
        if self.is_parked:
            raise Unsupported(
                f"The prepared model is on the CPU, where {call} cannot run. Call "
                f'model.to("{self._tiers.device.where}") first.'
            )
