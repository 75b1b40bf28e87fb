"""Fit the plan to the activations that the tracer sees, and choose each block's mode.

The first step is cautious: state is offloaded to fit an estimate of the batch, optimizer state is
not allocated until its end, and blocks are recomputed as soon as they take much of the free memory.
A long batch is planned from its shape for one step. From then on the plan changes only when a batch
grows, batches stay far smaller, memory runs short, or a guess proves too large.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from overbrim.blocks.modes import BlockCall
from overbrim.engine.placement.long_batches import LongBatches
from overbrim.engine.placement.migration import Migrator
from overbrim.placement import Tier
from overbrim.planner import block_plan
from overbrim.planner.activation_profile import Mode, Profile, grown, offloaded_bytes, peak_bytes
from overbrim.planner.profile.estimate import ActivationEstimator
from overbrim.planner.profile.tracer import MemoryTracer
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request
from overbrim.planner.step import StepPlan, best_effort_step

# The shares of free memory past which a block of the first step is recomputed, and offloaded.
_CAUTIOUS_KEEP, _CAUTIOUS_RECOMPUTE = 0.35, 0.5
# Less than the planner's margin, so that a fresh plan is not replaced at once.
_TIGHT = 1.02
_GROWTH_HEADROOM, _AFTER_OUT_OF_MEMORY, _TOO_LOOSE = 1.1, 1.5, 0.8
# Steps of batches under half the planned size, after which the plan is made for those. The number
# doubles each time, so that state does not move to and fro.
_PATIENCE = 4
# Under a plan for tiled blocks, the share of its free memory that an untiled block may save.
_UNTILED_SHARE = 0.4


class _Trace(NamedTuple):
    size: int  # in input elements, of its largest batch
    profile: Profile
    indices: list[int]


class Replanner:
    """The thread that runs the model calls it, or autograd's while that one waits.

    It changes the plan only before a forward with no graph pending, or inside the step's barrier.
    """

    def __init__(self, rates: Rates, activations: str, *, may_tile: bool) -> None:
        self._rates, self._setting, self._may_tile = rates, activations, may_tile
        self.untiled_limit_bytes = 0.0
        self._planned_tiled = self._ran_tiled = self._is_short = False
        self._step_size = self._short_steps = 0
        self._patience = _PATIENCE
        self._profile: Profile | None = None  # what the plan was made for,
        self._size = 0  # and the number of input elements that gave it
        self._heaviest: _Trace | None = None
        self._indices: list[int] = []
        self._modes: dict[int, Mode] = {}
        self._guessed = self._from_shape = self._graph_pending = self._traced = False
        self._largest = self._last_count = self._backwards = self._failures = 0

    def start(self, migrator: Migrator, budget_bytes: int, estimator: ActivationEstimator) -> None:
        """``budget_bytes`` includes activations, and what other models have of it."""
        # Until there is a trace: the estimate for the largest batch so far, and its peak.
        self._estimator, self._estimate, self._estimated_bytes = estimator, estimator.profile([]), 0
        self._long = LongBatches(estimator, self._rates, self._setting, may_tile=self._may_tile)
        self._migrator, self._tiers, self._chunks = migrator, migrator.tiers, migrator.chunks
        assert self._tiers.device.meter is not None
        self._meter, self._budget_bytes = self._tiers.device.meter, budget_bytes
        self._request = migrator.request
        self._models: list[int] = []  # the ids of the ledgers on the device at the last forward
        self._failures = self._meter.read().out_of_memory_count
        self._count_unmade()
        half = any(chunk.dtype.itemsize == 2 for chunk in self._chunks)
        flops = self._rates.half_flops_per_second if half else self._rates.single_flops_per_second
        self.tracer = MemoryTracer(self._meter, self._model_bytes, flops)

    def restart(self) -> None:
        """Be as cautious as in the first step: other parameters train now."""
        self._profile = self._heaviest = None
        self._modes, self._models, self._size, self._estimated_bytes = {}, [], 0, 0
        self._count_unmade()
        self._trace_afresh()

    def _count_unmade(self) -> None:
        self._unmade_bytes = sum(
            chunk.shard.unallocated_bytes(Tier.DEVICE) for chunk in self._chunks
        )

    def _model_bytes(self) -> int:
        return self._tiers.on_device.used_bytes - self._unmade_bytes

    def _reach_bytes(self) -> int:
        left_bytes = self._budget_bytes - self._tiers.on_device.claimed_by_others()
        return min(left_bytes, self.tracer.reach_bytes())

    def _free_bytes(self) -> int:
        return self._request.device_bytes - self._migrator.plan.device_bytes + self._unmade_bytes

    def _trace_afresh(self) -> None:
        self.tracer.restart()
        self._largest, self._ran_tiled = 0, False

    # --- During a step ---

    def before_forward(self, inputs: Sequence[Tensor], *, labelled: bool) -> None:
        """A forward with gradients begins. ``labelled``: the model is to compute its loss."""
        size = sum(tensor.numel() for tensor in inputs)
        self._count_unmade()
        models = [id(ledger) for ledger in self._tiers.runtime.on_device.parts]
        if models != self._models and not self._graph_pending:
            self._models = models
            self._rebase()
        failures = self._meter.read().out_of_memory_count
        failed, self._failures = failures > self._failures, failures
        rows = self._estimator.rows(inputs)
        self.untiled_limit_bytes = block_plan.TILED_SHARE * self._request.device_bytes
        grew = size > self._size and not self._graph_pending
        if grew and self._long.is_long(rows, labelled, self._request.device_bytes):
            length = max(x.size(-1) for x in inputs if self._estimator.rows([x]) == rows)
            self._plan_long(size, rows, length if rows % length == 0 else rows, labelled)
        elif failed or (self._profile and grew and self._size):
            self._anticipate(size, failed)
        elif self._profile is None and not self._graph_pending:
            self._fit_estimate(self._estimator.profile(inputs, labelled=labelled))
        if self._planned_tiled:
            most_bytes = _UNTILED_SHARE * self._free_bytes()
            self.untiled_limit_bytes = min(self.untiled_limit_bytes, most_bytes)
        self._ran_tiled |= self._long.is_tiled(rows, self.untiled_limit_bytes)
        self._largest, self._step_size = max(self._largest, size), max(self._step_size, size)
        self._is_short, self._graph_pending = 4 * size <= self._size, True
        self.tracer.begin_forward()

    def _plan_long(self, size: int, rows: int, length: int, labelled: bool) -> None:
        """A trace of a far shorter batch, or of an untiled one, says less than the shape does."""
        limit_bytes = self.untiled_limit_bytes
        tiled = self._long.is_tiled(rows, limit_bytes)
        self._long.check(self._movable(self._request), rows, length, labelled, limit_bytes)
        if self._profile and size <= 2 * self._size and tiled == self._planned_tiled:
            self._anticipate(size, failed=False)
            return
        profile = self._long.estimate(rows, labelled, limit_bytes)
        profile = replace(profile, micro_batches=max(1, self._last_count))
        if self._replan(profile, list(range(len(profile.blocks))), self._request):
            self._size, self._guessed, self._planned_tiled = size, True, tiled
            self._heaviest, self._from_shape = None, True
            self._trace_afresh()

    def _rebase(self) -> None:
        """Plan for what the device has now: at the first forward, and as models come or go."""
        self.tracer.rebase()
        self._request = replace(self._request, device_bytes=self._reach_bytes())
        if self._profile is not None:
            self._replan(self._profile, self._indices, self._request)
            self._trace_afresh()

    def _fit_estimate(self, estimate: Profile) -> None:
        mode = Mode.KEEP if self._setting == "keep" else Mode.RECOMPUTE
        needed_bytes = peak_bytes(estimate, [mode] * len(estimate.blocks))
        if needed_bytes <= self._estimated_bytes:
            return
        self._estimate, self._estimated_bytes = estimate, needed_bytes
        if needed_bytes > self._free_bytes():
            base_bytes = min(needed_bytes, self._request.device_bytes)
            guess = Profile(base_bytes=base_bytes, forward_seconds=0, backward_seconds=0)
            if self._move(guess, self._request):
                self._trace_afresh()

    def _anticipate(self, size: int, failed: bool) -> None:
        profile, indices = self._profile, self._indices
        if profile is None:
            profile, indices = self.tracer.profile(1)
        factor = max(1.0, size / self._size) if self._size else 1.0
        if failed:
            profile = replace(profile, base_bytes=int(self._free_bytes() * _AFTER_OUT_OF_MEMORY))
        elif self._fits(grown(profile, factor)):
            return
        else:
            profile, size = grown(profile, factor * _GROWTH_HEADROOM), int(size * _GROWTH_HEADROOM)
        if self._replan(profile, indices, self._request):
            self._size, self._guessed = max(size, self._size), not failed
            self._trace_afresh()

    def _fits(self, profile: Profile) -> bool:
        modes = [self._modes[index] for index in self._indices]
        return peak_bytes(profile, modes) * _TIGHT <= self._free_bytes()

    def choose(self, index: int) -> Mode:
        held_bytes, free_bytes = self.tracer.begin_block(), self._free_bytes()
        if self._setting != "auto":
            return Mode(self._setting)
        wanted = held_bytes + self.tracer.latest_saved_bytes
        if self._profile is None:
            spare = free_bytes - self._estimate.floor_bytes
            if wanted <= min(_CAUTIOUS_KEEP * free_bytes, free_bytes - self._estimated_bytes):
                return Mode.KEEP
            stays = held_bytes <= min(_CAUTIOUS_RECOMPUTE * free_bytes, spare)
            return Mode.RECOMPUTE if stays else Mode.OFFLOAD
        # What comes after the blocks needs room too, whatever made these larger than planned.
        after = self._profile.base_bytes - sum(block.input_bytes for block in self._profile.blocks)
        mode = self._modes.get(index, Mode.KEEP)
        if self._is_short and wanted + after // 2 <= _CAUTIOUS_KEEP * free_bytes:
            return Mode.KEEP
        return Mode.RECOMPUTE if mode is Mode.KEEP and wanted + after > free_bytes else mode

    def block_modes(self) -> list[Mode]:
        """Return the planned mode of each block, or nothing until a step has been planned."""
        return list(self._modes.values())

    def observe(self, index: int, call: BlockCall) -> None:
        self.tracer.end_block(index, call.mode, call.input_bytes, call.saved_bytes)

    def gradient_arrived(self) -> None:
        if self._profile is None or self._guessed:
            self.tracer.sample()

    def after_backward(self) -> None:
        self.tracer.end_backward()
        self._backwards += self._graph_pending
        self._graph_pending = False

    # --- At its end, inside the barrier ---

    def before_update(self) -> None:
        self._count_unmade()
        spare_bytes = self._request.device_bytes - self.tracer.total_peak_bytes()
        short = spare_bytes < (_TIGHT - 1) * self.tracer.peak_bytes
        micro_batches, self._backwards = self._backwards, 0
        # Twice in a row, since an epoch's last step is often a short one.
        steady, self._last_count = (
            micro_batches == self._last_count > 0,
            micro_batches or self._last_count,
        )
        recounted = bool(steady and self._profile and self._profile.micro_batches != micro_batches)
        reason = self._profile is None or self._guessed or short or recounted
        self._short_steps = (self._short_steps + 1) * (2 * self._step_size <= self._size)
        self._traced, self._step_size = self._short_steps == 1, 0
        mine = reason, self._short_steps >= self._patience and self._largest > 0
        reasons, shrunk = zip(*self._migrator.mesh.world.exchange_objects(mine), strict=True)
        if all(shrunk):
            self._heaviest, self._short_steps, self._patience = None, 0, 2 * self._patience
            self._planned_tiled = self._ran_tiled
        elif not any(reasons):
            return
        size, profile, indices = self._heaviest_trace(micro_batches)
        unchanged = (
            self._profile is not None
            and not (short or recounted or self._from_shape or all(shrunk))
            and indices == self._indices
            and profile.base_bytes > _TOO_LOOSE * self._profile.base_bytes
            and self._fits(profile)
        )
        budget = self._reach_bytes()
        # All ranks plan for the tightest, so that they ask for the same chunks.
        reports = self._migrator.mesh.world.exchange_objects((profile, indices, budget, unchanged))
        self._guessed = self._from_shape = False
        if not all(report[3] for report in reports):
            profile, indices, *_ = max(reports, key=lambda report: report[0].base_bytes)
            request = replace(self._request, device_bytes=min(report[2] for report in reports))
            if self._replan(profile, indices, request):
                self._size = size
        self._traced = True

    def _heaviest_trace(self, micro_batches: int) -> _Trace:
        """Another rank may call for a plan when this one has lately had only small batches."""
        old, new = self._heaviest, _Trace(self._largest, *self.tracer.profile(micro_batches))
        if old is None or new.size >= old.size or new.profile.base_bytes > old.profile.base_bytes:
            old = self._heaviest = new
        return old._replace(profile=replace(old.profile, micro_batches=new.profile.micro_batches))

    def after_update(self) -> None:
        # The step survived these: cuDNN and the GPU-assisted update both try for memory, and do
        # without.
        self._failures = self._meter.read().out_of_memory_count
        if self._traced:
            self._traced = False
            self._count_unmade()
            self._trace_afresh()

    def _replan(self, profile: Profile, indices: list[int], request: Request) -> bool:
        if (step := self._move(profile, request)) is None:
            return False
        self._profile, self._indices = profile, indices
        self._modes = dict(zip(indices, step.modes, strict=True))
        return True

    def _movable(self, request: Request) -> Request:
        migrator = self._migrator
        others_bytes = self._tiers.on_host.claimed_by_others()
        host_bytes = max(self._tiers.on_host.budget_bytes - others_bytes, migrator.plan.host_bytes)
        return migrator.movable_part(replace(request, host_bytes=host_bytes))

    def _move(self, profile: Profile, request: Request) -> StepPlan | None:
        migrator, pool = self._migrator, self._tiers.runtime.pinned
        step = best_effort_step(self._movable(request), profile, self._rates, self._setting)
        if step is None:
            return None
        # State may be about to take the place of offloaded inputs.
        pool.trim(pool.nbytes - offloaded_bytes(profile, step.modes) + step.spilled_bytes)
        if not migrator.adopt(plan := migrator.with_fixed_part(step.plan)):
            return None
        ledger = self._tiers.on_device
        own_bytes = max(plan.device_bytes, request.device_bytes - step.reserve_bytes)
        ledger.budget_bytes = own_bytes + ledger.claimed_by_others()
        self._request, self._tiers.activations.planned_spill_bytes = request, step.spilled_bytes
        self._count_unmade()
        return step
