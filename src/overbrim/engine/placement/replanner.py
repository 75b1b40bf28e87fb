"""Gather each step's facts, apply the rules of ``planner/replanning.py``, and adopt new plans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from overbrim.blocks.host import BlockCall
from overbrim.engine.placement.long_batches import LongBatches
from overbrim.engine.placement.migration import Migrator
from overbrim.engine.placement.update_tuner import Planned, UpdateTuner
from overbrim.placement import Tier
from overbrim.planner import block_plan, replanning
from overbrim.planner.activation_profile import Mode, offloaded_bytes, peak_bytes
from overbrim.planner.profile.costs import CostModel
from overbrim.planner.profile.estimate import ActivationEstimator, Media
from overbrim.planner.profile.tracer import MemoryTracer
from overbrim.planner.rates import Rates
from overbrim.planner.replanning import Basis, Forward, History, Proposal, Report, Step, Trace
from overbrim.planner.request import Request
from overbrim.planner.step import best_effort_step

# Under a plan for tiled blocks, the share of its free memory that an untiled block may save.
_UNTILED_SHARE = 0.4
# A plan is made again once other libraries have taken, or freed, this share of its memory.
_OTHERS_SHARE = 0.05


class Replanner:
    """Fits one model's plan to its activations, and chooses each block's mode.

    The thread that runs the model calls it, or autograd's while that one waits. The plan changes
    only in ``_adopt``: before a forward, or inside the step's barrier.
    """

    def __init__(self, rates: Rates, activations: str, *, may_tile: bool) -> None:
        self._rates, self._setting, self._may_tile = rates, activations, may_tile
        self._basis, self._history = Basis(), History()
        self._heaviest: Trace | None = None
        self._batch_size = math.inf  # of the latest forward
        self._step_size = self._micro_batches = 0  # of this step: its largest batch, and how many
        self.graph_pending = False  # a forward awaits its backward
        self._retrace = False  # restart the tracer after this update
        self._paused_count: int | None = None  # of out-of-memory errors, as ``pause`` was called
        # The memory beside all else on the device: as the last step ended, and at the last rebase.
        self._available_after_step = self._available_at_rebase = 0
        self._gap_bytes = 0  # that moves to and fro have left between the allocator's blocks
        self._longest = 0, math.inf  # the largest batch so far: its size, and its sequences' length
        # Each module's latest call and its time, since ``count_work`` runs for every call.
        self._latest_calls = WeakKeyDictionary[nn.Module, tuple[object, tuple[float, float]]]()
        self._text_rows = 0  # of the latest forward, if a text conditions its images

    def start(self, migrator: Migrator, estimator: ActivationEstimator) -> None:
        """Finish construction, once the engine exists."""
        self._migrator, self._tiers, self._request = migrator, migrator.tiers, migrator.request
        assert self._tiers.device.meter is not None
        self._meter = self._tiers.device.meter
        self._estimator = estimator
        self._tuner = UpdateTuner(migrator.update_schedule, self._meter, self._rates)
        self._long = LongBatches(estimator, self._rates, self._setting, self._may_tile)
        self._out_of_memory_count = self._meter.read().out_of_memory_count
        self._count_unallocated()
        self._tracer = MemoryTracer(self._meter, self._model_bytes)
        self.restart()

    def restart(self) -> None:
        """Forget what was traced, and be cautious as in a first step: other parameters train."""
        self._basis, self._heaviest = Basis(tiled=self._basis.tiled), None
        self._models: list[int] = []  # the ids of the ledgers on the device at the last forward
        # Until a step is planned: the highest estimated peak of a batch, and that batch's floor.
        self._estimate = 0, 0
        chunks = self._migrator.chunks
        frozen_numel = sum(chunk.numel for chunk in chunks if not chunk.format.trainable)
        self._frozen_share = frozen_numel / max(1, sum(chunk.numel for chunk in chunks))
        self._latest_calls.clear()
        self._count_unallocated()
        self._tracer.restart()

    def block_modes(self) -> list[Mode]:
        """Return the planned mode of each block, or nothing until a step has been planned."""
        return list(self._basis.modes.values())

    # --- Memory ---

    def _count_unallocated(self) -> None:
        """Note the optimizer state that is on the ledger, but that only an update will allocate."""
        shards = (chunk.shard for chunk in self._migrator.chunks)
        self._unallocated_bytes = sum(shard.unallocated_bytes(Tier.DEVICE) for shard in shards)

    def _model_bytes(self) -> int:
        """Return the model state that the device's allocator holds now."""
        prefetched_bytes = self._migrator.update_schedule.prefetch.nbytes
        return self._tiers.on_device.used_bytes - self._unallocated_bytes + prefetched_bytes

    def _reach_bytes(self) -> int:
        """Return the device memory that this model may use, by its budget and physically."""
        left_bytes = self._migrator.budget_bytes - self._tiers.on_device.claimed_by_others()
        return min(left_bytes, self._tracer.reach_bytes() - self._gap_bytes)

    def _available_bytes(self) -> int:
        """Return what this model could use if all else that is on the device now stayed."""
        left_bytes = self._migrator.budget_bytes - self._tiers.on_device.claimed_by_others()
        return min(left_bytes, self._meter.free_bytes() + self._model_bytes())

    def pending_bytes(self) -> int:
        """Return the activations that await a backward."""
        return max(0, self._tracer.held_bytes()) if self.graph_pending else 0

    def allow_for_gaps(self, moved_chunks: int) -> None:
        """Plan for less memory from the next step on, since so many chunks go to and fro."""
        if (nbytes := moved_chunks * self._meter.gap_bytes) > self._gap_bytes:
            self._gap_bytes, self._models = nbytes, []

    def pause(self) -> None:
        """Stop tracing: calls without gradients follow, which have a plan of their own."""
        if self._paused_count is None:
            self._tracer.sample()
            self._paused_count = self._meter.read().out_of_memory_count

    def resume(self) -> None:
        """Undo ``pause``, and forget the memory that was used or lacking since."""
        if self._paused_count is not None:
            self._count_unallocated()
            self._tracer.skip_ahead()
            self._out_of_memory_count += self._meter.read().out_of_memory_count - self._paused_count
            self._paused_count = None

    def _free_bytes(self) -> int:
        """Return the device memory that the plan in force leaves for activations."""
        planned_bytes = self._migrator.plan.device_bytes - self._unallocated_bytes
        return self._request.device_bytes - planned_bytes

    def untiled_limit_bytes(self) -> float:
        """Return the most that a block may save, under the plan in force, without being tiled."""
        planned_bytes = _UNTILED_SHARE * self._free_bytes() if self._basis.tiled else math.inf
        return min(block_plan.TILED_SHARE * self._request.device_bytes, planned_bytes)

    # --- During a step ---

    def before_forward(
        self, inputs: Sequence[Tensor], *, labelled: bool, positions: object = None
    ) -> None:
        """Make room for a forward with gradients, or raise ``DoesNotFit`` if it is too long.

        ``labelled``: the model is to compute its loss. ``positions`` are its position ids, if any.
        """
        self._count_unallocated()
        if not self.graph_pending:
            self._follow_others()
        (rows, length), media = self._estimator.batch_shape(inputs), self._estimator.media(inputs)
        size = self._estimator.batch_size(inputs, rows, media)
        self._text_rows = rows if media.patches else media.text_rows or 0
        if size > self._longest[0]:  # Only then, since reading positions waits for the GPU.
            self._longest = size, _sequence_length(positions)
        forward = self._forward_facts(size, rows, length, labelled, media)
        proposal = replanning.decide_forward(self._basis, forward)
        if proposal is not None and self._adopt(proposal, self._request):
            self._tracer.restart()
            if proposal.profile is forward.long:  # Traces of shorter batches no longer count.
                self._heaviest = None
        self._batch_size, self._step_size = size, max(size, self._step_size)
        self.graph_pending = True
        self._tracer.begin_forward(size, self._long.is_tiled(rows, self.untiled_limit_bytes()))

    def _follow_others(self) -> None:
        """Plan for the memory that is there now, if another model or library has changed that."""
        models = [id(ledger) for ledger in self._tiers.runtime.on_device.parts]
        if models != self._models or (not self._micro_batches and self._others_have_changed()):
            self._models, self._available_at_rebase = models, self._available_bytes()
            self._available_after_step = 0
            self._tracer.rebase()
            self._request = replace(self._request, device_bytes=self._reach_bytes())
            if self._basis.profile is not None:
                self._adopt(Proposal(self._basis.profile, self._basis), self._request)
                self._tracer.restart()

    def _others_have_changed(self) -> bool:
        """Was much memory taken since the last step ended, or freed since the last rebase?"""
        now = self._available_bytes()
        planned = self._available_at_rebase
        changes = min(planned, self._available_after_step) - now, now - planned
        return max(changes) > _OTHERS_SHARE * self._request.device_bytes

    def _forward_facts(
        self, size: int, rows: int, length: int, labelled: bool, media: Media
    ) -> Forward:
        """Gather what ``decide_forward`` needs. Refuse a long batch that no plan could fit."""
        count, earlier_count = self._meter.read().out_of_memory_count, self._out_of_memory_count
        self._out_of_memory_count, device_bytes = count, self._request.device_bytes
        forward = Forward(
            size=size,
            device_bytes=device_bytes,
            free_bytes=self._free_bytes(),
            graph_pending=self.graph_pending,
            failed=self._tracer.trace(1) if count > earlier_count else None,
        )
        if self.graph_pending or (self._basis.profile and size <= self._basis.size):
            return forward
        if self._long.is_long(rows, labelled, device_bytes):
            limit_bytes = block_plan.TILED_SHARE * device_bytes
            request = self._migrator.movable_now(self._request)
            self._long.check(request, rows, length, labelled, limit_bytes)
            length = int(min(length, self._longest[1]))
            profile = self._long.estimate(rows, length, labelled, limit_bytes)
            profile = replace(profile, micro_batches=max(1, self._history.micro_batches))
            return replace(forward, long=profile, tiled=self._long.is_tiled(rows, limit_bytes))
        if self._basis.profile is None and forward.failed is None:
            estimate = self._estimator.for_rows(rows, labelled=labelled, media=media)
            mode = Mode.KEEP if self._setting == "keep" else Mode.RECOMPUTE
            estimated_bytes = peak_bytes(estimate, [mode] * len(estimate.blocks))
            if estimated_bytes > self._estimate[0]:
                self._estimate = estimated_bytes, estimate.floor_bytes
                return replace(forward, estimated_bytes=estimated_bytes)
        return forward

    def choose(self, index: int) -> Mode:
        """Return the mode of the block that is about to run."""
        held_bytes, free_bytes = self._tracer.begin_block(), self._free_bytes()
        if self._setting != "auto":
            return Mode(self._setting)
        saved_bytes = self._tracer.latest_saved_bytes  # Blocks are alike.
        if self._basis.profile is None:
            mode = replanning.cautious_mode(held_bytes, saved_bytes, free_bytes, *self._estimate)
            frees_nothing = self._request.one_memory and self._request.disk_bytes is None
            return Mode.RECOMPUTE if mode is Mode.OFFLOAD and frees_nothing else mode
        size, kept_bytes = self._batch_size, held_bytes + saved_bytes
        return replanning.planned_mode(self._basis, index, size, kept_bytes, free_bytes)

    def observe(self, index: int, call: BlockCall) -> None:
        """Record what the block that just ran holds for backward."""
        self._tracer.end_block(index, call.mode, call.input_bytes, call.saved_bytes)

    def count_work(
        self,
        module: nn.Module,
        inputs: Sequence[object],
        *,
        whole: bool = False,
        compiled: bool = False,
        fp8: bool = False,
    ) -> None:
        """Add a module's call to the trace. With ``whole``, add its submodules', which run no hook.

        The time comes from the cost model: a first step's clock is distorted by warm-up, and would
        make plans vary from run to run.
        """
        x = inputs[0] if inputs else None
        if isinstance(x, Tensor) and x.is_floating_point() and x.dim() and x.numel():
            call = x.shape, self._longest[1], self._text_rows, whole, compiled, fp8
            known, seconds = self._latest_calls.get(module, (None, (0.0, 0.0)))
            if known != call:
                seconds = self._estimator.call_seconds(
                    *(module, x, CostModel(self._rates, compiled, fp8)),
                    whole=whole,
                    longest=self._longest[1],
                    text_rows=self._text_rows,
                    frozen_share=self._frozen_share,
                )
                self._latest_calls[module] = call, seconds
            self._tracer.add_seconds(*seconds)

    def gradient_arrived(self, *, in_last_backward: bool) -> None:
        """Sample the memory under an untested plan, or else prefetch in a step's last backward."""
        if self._basis.profile is None or self._basis.guessed:
            self._tracer.sample()
            self._tuner.watch_backward()
        elif in_last_backward:
            self._tuner.prefetch(self._tracer.sample)

    def after_backward(self) -> None:
        """Count a micro-batch, unless this is a second backward through the same forward."""
        self._tracer.end_backward()
        self._tuner.after_backward()
        self._micro_batches += self.graph_pending
        self.graph_pending = False

    # --- At the end of a step, inside its barrier ---

    def before_update(self) -> None:
        """Vote on whether to replan, and if the vote passes, plan from the traces. Collective."""
        self._count_unallocated()
        tracer, exchange = self._tracer, self._migrator.mesh.world.exchange_objects
        step = Step(
            size=self._step_size,
            micro_batches=self._micro_batches,
            peak_bytes=tracer.peak_bytes,
            spare_bytes=self._request.device_bytes - tracer.total_peak_bytes(),
            traced_size=tracer.largest_size,
        )
        self._step_size = self._micro_batches = 0
        self._history, mine = replanning.review(self._basis, self._history, step)
        if self._tuner.before_update(self._setting, replans=self._basis.profile is None):
            mine = mine._replace(outdated=True)
        result = replanning.tally(exchange(mine))
        # After the first of a run of small steps, the tracer starts again and so sees only those.
        self._retrace = any(result) or self._history.small_steps == 1
        if not any(result):
            return
        if result.shrunk:
            patience = 2 * self._history.patience
            self._history = replace(self._history, small_steps=0, patience=patience)
            self._basis, self._heaviest = replace(self._basis, tiled=tracer.saw_tiled), None
        trace = self._heaviest = replanning.heavier(
            self._heaviest, tracer.trace(step.micro_batches)
        )
        serves = replanning.still_serves(self._basis, trace, self._free_bytes())
        report = Report(trace, self._reach_bytes(), serves and not (mine.outdated or result.shrunk))
        decision = replanning.decide_step(exchange(report))
        self._basis = replace(self._basis, guessed=False, from_shape=False)
        if decision is not None:
            (_, profile, indices), device_bytes = decision
            basis = replace(self._basis, profile=profile, indices=indices, size=trace.size)
            self._adopt(Proposal(profile, basis), replace(self._request, device_bytes=device_bytes))

    def after_update(self) -> None:
        """Restart the tracer if ``before_update`` asked, now that optimizer state is allocated."""
        # The step survived these failures: cuDNN and the GPU-assisted update both try to allocate,
        # and do without.
        self._out_of_memory_count = self._meter.read().out_of_memory_count
        self._count_unallocated()
        self._available_after_step = self._available_bytes()
        if self._retrace:
            self._retrace = False
            self._tracer.restart()

    def _adopt(self, proposal: Proposal, request: Request) -> bool:
        """Plan for a proposal and move the chunks. Return False if no plan fits, or is safe now."""
        (profile, basis), migrator, pool = proposal, self._migrator, self._tiers.runtime.pinned
        movable = migrator.movable_now(request)
        if (step := best_effort_step(movable, profile, self._tuner.rates, self._setting)) is None:
            return False
        # Free the pinned memory that offloaded inputs will not need: state may take its place.
        pool.trim(pool.nbytes - offloaded_bytes(profile, step.modes) + step.spilled_bytes)
        if not migrator.adopt(plan := migrator.with_fixed_part(step.plan)):
            return False
        self._tuner.follow(Planned(movable, step.plan, profile, step.modes))
        ledger = self._tiers.on_device
        own_bytes = max(plan.device_bytes, request.device_bytes - step.reserve_bytes)
        ledger.budget_bytes = own_bytes + ledger.claimed_by_others()
        self._request, self._tiers.activations.planned_spill_bytes = request, step.spilled_bytes
        self._basis = replace(basis, modes=dict(zip(basis.indices, step.modes, strict=True)))
        self._count_unallocated()
        return True


def _sequence_length(positions: object) -> float:
    """Return the typical length of the sequences that these position ids count through."""
    if not isinstance(positions, Tensor) or positions.is_nested or not positions.numel():
        return math.inf
    return 2 * int(positions.sum()) // positions.numel() + 1
