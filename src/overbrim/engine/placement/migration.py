"""Move a running engine's chunks to another plan. Each rank places its own shards, alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from overbrim.chunks.chunk import Chunk
from overbrim.chunks.storage_format import StorageFormat
from overbrim.engine.barrier import Barrier
from overbrim.engine.weights.param_fetcher import ParamFetcher
from overbrim.optim.update_schedule import UpdateSchedule
from overbrim.placement import Placement, Plan, Tier, held_once
from overbrim.planner.request import ChunkCost, Request, stored_bytes
from overbrim.planner.spill import whole_pages
from overbrim.platform.torch_private import internals


class Migrator:
    """Holds the plan in force, with the request that it answers, and moves chunks to a new one.

    The thread that runs the model calls it. It drains every stream first, and holds
    ``Transfers.lock`` while chunks move, which keeps the coordinator's thread out.
    """

    def __init__(
        self,
        request: Request,
        plan: Plan,
        fetcher: ParamFetcher,
        barrier: Barrier,
        update_schedule: UpdateSchedule,
    ) -> None:
        self.request, self.plan, tiers = request, plan, fetcher.tiers
        # For model state and activations, with the part that other models have.
        self.budget_bytes = tiers.on_device.budget_bytes + request.reserve_bytes
        self.chunks, self.tiers, self.mesh = fetcher.chunks, tiers, barrier.mesh
        self._fetcher, self._reducer = fetcher, barrier.grad_reducer
        self._transfers, self.update_schedule = barrier.transfers, update_schedule
        # The planned placement of each chunk that a ``Room`` has put elsewhere.
        self.homes: dict[Chunk, Placement] = {}
        self._unfreezing: dict[Chunk, StorageFormat] = {}  # until the next plan is adopted
        self._find_movable()

    def _find_movable(self) -> None:
        """Split the chunks into those that may move, and the fixed rest with its share of bytes."""
        # With several ranks a frozen chunk is fixed: moving it would shard it or all-gather it.
        trained = {chunk for chunk in self.chunks if chunk.shard.trainable} | set(self._unfreezing)
        self._movable = [chunk for chunk in self.chunks if chunk in trained or self.mesh.size == 1]
        self._fixed = self._share_of_plan(set(self.chunks) - set(self._movable))

    def is_fixed(self, chunk: Chunk) -> bool:
        """Do plans leave this chunk where it is?"""
        return chunk not in self._movable

    def allocated_bytes(self, tier: Tier) -> int:
        """Return a tier's charged bytes, less optimizer state reserved but not yet allocated."""
        unmade = sum(chunk.shard.unallocated_bytes(tier) for chunk in self.chunks)
        return self.tiers.ledger(tier).used_bytes - unmade

    @contextmanager
    def widened(
        self, costs: Sequence[ChunkCost], formats: Mapping[Chunk, StorageFormat]
    ) -> Iterator[None]:
        """Plan for these costs from now on. If the ``with`` block raises, restore the old costs.

        The next plan that is adopted gives the frozen chunks in ``formats`` those formats.
        """
        before = self.request, self._unfreezing, self._movable, self._fixed
        self.request, self._unfreezing = replace(self.request, chunks=costs), dict(formats)
        try:
            self._find_movable()
            yield
        except BaseException:
            self.request, self._unfreezing, self._movable, self._fixed = before
            raise

    def resize_state(self, chunk: Chunk, more_bytes: int, moving_bytes: int = 0) -> bool:
        """Charge a shard for ``more_bytes`` of optimizer state. Return False if there is no room.

        ``moving_bytes`` of the growth are on its tier's ledger already.
        """
        tier, field = chunk.shard.tier, f"{chunk.shard.tier.value}_bytes"
        ledger, planned_bytes = self.tiers.ledger(tier), getattr(self.plan, field) + more_bytes
        room_bytes = ledger.budget_bytes - ledger.claimed_by_others()
        if more_bytes > 0 and (
            planned_bytes > room_bytes or not ledger.fits(more_bytes - moving_bytes)
        ):
            return False
        chunk.shard.reserve_optimizer_state(more_bytes)
        costs = list(self.request.chunks)
        state_bytes = costs[chunk.index].state_bytes + more_bytes * chunk.group.size
        costs[chunk.index] = replace(costs[chunk.index], state_bytes=state_bytes)
        self.request = replace(self.request, chunks=costs)
        self.plan = replace(self.plan, **{field: planned_bytes})
        self.tiers.claim(self.plan)
        return True

    def device_room_bytes(self) -> int:
        """Return the device memory that other models leave for this one and its activations."""
        ledger = self.tiers.on_device
        left_bytes = self.budget_bytes - ledger.claimed_by_others()
        return max(left_bytes, self.plan.device_bytes)

    def update_room_bytes(self) -> int:
        """Return what an update may take of the device, while there are no activations."""
        ledger = self.tiers.on_device
        # Take half of the activations' reserve, since operators have temporaries of their own.
        spare_bytes = max(0, self.budget_bytes - ledger.budget_bytes) // 2
        least_bytes = max((cost.update_bytes for cost in self.request.chunks), default=0)
        room_bytes = ledger.free_bytes + spare_bytes
        if (meter := self.tiers.device.meter) is not None:  # The budget may be more than there is.
            unmade_bytes = sum(chunk.shard.unallocated_bytes(Tier.DEVICE) for chunk in self.chunks)
            room_bytes = min(room_bytes, (meter.free_bytes() - unmade_bytes) // 2)
        return max(least_bytes, room_bytes)

    def _share_of_plan(self, chunks: set[Chunk]) -> Plan:
        """Return what these frozen chunks, and the buffers that they need, take of the plan."""
        streams = any(not chunk.resident for chunk in chunks)
        window, scratch = self.plan.window_bytes * streams, self.plan.scratch_bytes * streams
        stored = dict.fromkeys(Tier, 0)
        for chunk in chunks:
            tier, nbytes = chunk.shard.tier, chunk.shard.weights.nbytes
            stored[tier] += whole_pages(nbytes) if tier is Tier.DISK else nbytes
            if (remainder := chunk.shard.remainder) is not None:
                on_host = isinstance(remainder, Tensor)
                stored[Tier.HOST if on_host else Tier.DISK] += remainder.nbytes
        return replace(
            self.plan,
            window_bytes=window,
            device_bytes=stored[Tier.DEVICE] + window + scratch,
            host_bytes=stored[Tier.HOST],
            disk_bytes=stored[Tier.DISK],
        )

    def movable_now(self, request: Request) -> Request:
        """Return ``movable_part`` of the request, with the host memory that other models leave."""
        host = self.tiers.on_host
        host_bytes = max(host.budget_bytes - host.claimed_by_others(), self.plan.host_bytes)
        return self.movable_part(replace(request, host_bytes=host_bytes))

    def movable_part(self, request: Request) -> Request:
        """Return the request for the movable chunks: its budgets less fixed and staging bytes.

        With several ranks, a frozen chunk is fixed in its place, unless it is being unfrozen.
        """
        fixed, staging_bytes = self._fixed, self.tiers.staging_bytes
        return replace(
            request,
            chunks=[self.request.chunks[chunk.index] for chunk in self._movable],
            device_bytes=request.device_bytes - fixed.device_bytes,
            host_bytes=request.host_bytes - fixed.host_bytes - staging_bytes,
            disk_bytes=request.disk_bytes and request.disk_bytes - fixed.disk_bytes,
            staged=staging_bytes > 0,
        )

    def with_fixed_part(self, plan: Plan) -> Plan:
        """Add the bytes that ``movable_part`` left out. It still places movable chunks only."""
        fixed = self._fixed
        return replace(
            plan,
            window_bytes=max(plan.window_bytes, fixed.window_bytes),
            scratch_bytes=max(plan.scratch_bytes, self.plan.scratch_bytes),
            device_bytes=plan.device_bytes + fixed.device_bytes,
            host_bytes=plan.host_bytes + fixed.host_bytes + self.tiers.staging_bytes,
            disk_bytes=plan.disk_bytes + fixed.disk_bytes,
        )

    def may_adopt(self, plan: Plan) -> bool:
        """Would ``adopt`` succeed now?"""
        return self._is_safe(self._moves(dict(zip(self._movable, plan.placements, strict=True))))

    def _moves(self, placements: Mapping[Chunk, Placement]) -> dict[Chunk, Placement]:
        """Return those of the placements that change their chunk's place or its format."""
        return {
            c: new for c, new in placements.items() if new != c.placement or c in self._unfreezing
        }

    def _is_safe(self, moves: Mapping[Chunk, Placement]) -> bool:
        """False if backward needs weights that would leave, or one process has edits to merge."""
        if any(c.resident and not new.resident and c.in_a_graph() for c, new in moves.items()):
            return False
        return self.mesh.size > 1 or all(chunk.edited is None for chunk in moves)

    def adopt(self, plan: Plan) -> bool:
        """Move to a result of ``with_fixed_part``. Return False if that is not safe now."""
        meter = self.tiers.device.meter
        self.tiers.runtime.spare.clear()
        if meter is not None:
            meter.release_cache()
        if not self.migrate(dict(zip(self._movable, plan.placements, strict=True)), plan):
            return False
        if meter is not None:
            meter.release_cache()
        self.plan, self._reducer.sums_on_device = plan, plan.sums_on_device
        self.homes = {chunk: at for chunk, at in self.homes.items() if self.is_fixed(chunk)}
        self.tiers.claim(plan)
        return True

    @internals.plain_torch()
    def migrate(
        self, placements: Mapping[Chunk, Placement], plan: Plan, *, briefly: bool = False
    ) -> bool:
        """Move chunks and resize the buffers. Return False, changing nothing, if it is not safe.

        ``briefly`` says that the same moves will be made again, so host buffers are recycled.
        """
        fetcher, reducer, device = self._fetcher, self._reducer, self.tiers.device
        if not self._is_safe(moves := self._moves(placements)):
            return False
        self.tiers.open_disk(plan)
        reducer.flush()
        reducer.retire_all()
        self.update_schedule.assist.close()
        self.update_schedule.prefetch.make_way()
        fetcher.finish_arrivals()
        # Synchronize without the lock first: a collective of the user's may be waiting for a rank
        # that needs this rank's coordinator.
        device.synchronize()
        with self._transfers.lock:
            fetcher.edits.collect(moves)
            device.synchronize()
            fetcher.window_bytes, reducer.transit_bytes = plan.window_bytes, plan.transit_bytes
            fetcher.evict_idle()
            for chunk in self._in_order(moves):
                self._move(chunk, moves[chunk], briefly)
            self._transfers.resize_scratch(plan.scratch_bytes)
            device.synchronize()
            self._transfers.fence = device.record_event()
        return True

    def _in_order(self, moves: Mapping[Chunk, Placement]) -> list[Chunk]:
        """Order the moves so that chunks leave a tier before others enter it.

        Those that leave the device alternate with those that enter it. Otherwise the host would
        hold both kinds at once.
        """
        keys, freed_bytes, taken_bytes = {}, 0, 0
        for chunk, new in moves.items():
            cost, old = self.request.chunks[chunk.index], chunk.placement
            before, after = (stored_bytes(self.request, cost, at).device for at in (old, new))
            if new.tier is Tier.DISK and not old.all_on_disk:
                keys[chunk] = 0, 0, 0
            elif new.tier is Tier.DEVICE:
                taken_bytes += max(0, after - before)
                keys[chunk] = 1, taken_bytes, 0
            elif old.tier is Tier.DISK:
                keys[chunk] = 2, 0, 0
            else:
                keys[chunk] = 1, freed_bytes, 1
                freed_bytes += max(0, before - after)
        return sorted(moves, key=keys.__getitem__)

    def _move(self, chunk: Chunk, new: Placement, briefly: bool) -> None:
        """Move one chunk's shard, and tell the fetcher how its weights are held from now on."""
        if unfreezes := chunk in self._unfreezing:
            chunk.unfreeze(self._unfreezing.pop(chunk), self.mesh.shards, new)
        else:
            chunk.shard.move(new, spare_weights=chunk.held_once, recycle=briefly)
        shard, fetcher = chunk.shard, self._fetcher
        if self.request.chunks[chunk.index].piece_experts or unfreezes:
            fetcher.reset_usage_order()  # Its pieces may no longer be fetched.
        if chunk.quantized:  # Only its quantized blocks move.
            return
        is_once = held_once(new, shard.trainable, self.mesh.size)
        if chunk.resident and not new.resident:
            fetcher.start_streaming(chunk)
        elif new.resident and not chunk.resident:
            fetcher.stop_streaming(chunk, held_once=is_once)
        if is_once:
            fetcher.hold_once(chunk)
        elif chunk.resident:
            fetcher.edits.retrack(chunk)
