"""Fit the plan to the activations that the tracer sees, and choose each block's mode.

The first step is cautious: state makes way for an estimate of the batch, optimizer state is not
allocated until its end, and blocks are recomputed as soon as they take much of the room. From then
on the plan changes only when a batch grows, memory runs short, or a guess proves too large.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from overbrim.activations.blocks import BlockCall
from overbrim.chunks.chunk import Chunk
from overbrim.engine.migration import migrate
from overbrim.placement import Plan, Tier
from overbrim.planner.activation_profile import Mode, Profile, grown, peak_bytes
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request
from overbrim.planner.shortfall import least
from overbrim.planner.spill import whole_pages
from overbrim.planner.step import StepPlan, find_step
from overbrim.platform.torch_private import internals
from overbrim.profiling.estimate import ActivationEstimator
from overbrim.profiling.memory import MemoryTracer

if TYPE_CHECKING:
    from overbrim.engine.engine import Engine

# The shares of the room past which a block of the first step is recomputed, and offloaded.
_CAUTIOUS_KEEP, _CAUTIOUS_RECOMPUTE = 0.35, 0.5
# Less than the planner's margin, so that a fresh plan is not replaced at once.
_TIGHT = 1.02
_GROWTH_HEADROOM, _AFTER_OUT_OF_MEMORY, _TOO_LOOSE = 1.1, 1.5, 0.8
_CUTS = 128


class _Trace(NamedTuple):
    size: int  # in input elements, of its largest batch
    profile: Profile
    indices: list[int]


class Replanner:
    def __init__(
        self,
        request: Request,
        plan: Plan,
        rates: Rates,
        activations: str,
        estimator: ActivationEstimator,
    ) -> None:
        self._request, self._plan, self._rates, self._word = request, plan, rates, activations
        self._budget_bytes = request.device_bytes
        # Until there is a trace: the estimate for the largest batch so far, and its peak.
        self._estimator, self._estimate, self._estimated_bytes = estimator, estimator.profile([]), 0
        self._profile: Profile | None = None  # what the plan was made for,
        self._size = 0  # and the number of input elements that gave it
        self._heaviest: _Trace | None = None
        self._indices: list[int] = []
        self._modes: dict[int, Mode] = {}
        self._guessed = self._graph_pending = self._traced = False
        self._largest = self._forwards = self._backwards = self._failures = 0

    def start(self, engine: Engine) -> None:
        assert engine.device.meter is not None
        self._meter, self._tiers, self._chunks = engine.device.meter, engine.tiers, engine.chunks
        self._failures = self._meter.read().out_of_memory_count
        self._count_unmade()
        half = any(chunk.dtype.itemsize == 2 for chunk in engine.chunks)
        flops = self._rates.half_flops_per_second if half else self._rates.single_flops_per_second
        self.tracer = MemoryTracer(self._meter, self._model_bytes, flops)

    def _count_unmade(self) -> None:
        self._unmade_bytes = sum(chunk.shard.unallocated_device_bytes() for chunk in self._chunks)

    def _model_bytes(self) -> int:
        return self._tiers.on_device.used_bytes - self._unmade_bytes

    def _reach_bytes(self) -> int:
        return min(self._budget_bytes, self.tracer.reach_bytes())

    def _room_bytes(self) -> int:
        return self._request.device_bytes - self._plan.device_bytes + self._unmade_bytes

    def _trace_afresh(self) -> None:
        self.tracer.restart()
        self._largest = 0

    # --- During a step ---

    def before_forward(self, engine: Engine, inputs: Sequence[Tensor]) -> None:
        """A forward with gradients begins."""
        size = sum(tensor.numel() for tensor in inputs)
        self._count_unmade()
        if not self._forwards:
            self.tracer.rebase()
            self._request = replace(self._request, device_bytes=self._reach_bytes())
        self._forwards += 1
        failures = self._meter.read().out_of_memory_count
        failed, self._failures = failures > self._failures, failures
        if failed or (self._profile and size > self._size > 0 and not self._graph_pending):
            self._anticipate(engine, size, failed)
        elif self._profile is None and not self._graph_pending:
            self._make_way(engine, self._estimator.profile(inputs))
        self._largest, self._graph_pending = max(self._largest, size), True
        self.tracer.begin_forward()

    def _make_way(self, engine: Engine, estimate: Profile) -> None:
        mode = Mode.KEEP if self._word == "keep" else Mode.RECOMPUTE
        needed_bytes = peak_bytes(estimate, [mode] * len(estimate.blocks))
        if needed_bytes <= self._estimated_bytes:
            return
        self._estimate, self._estimated_bytes = estimate, needed_bytes
        if needed_bytes > self._room_bytes():
            base_bytes = min(needed_bytes, self._request.device_bytes)
            guess = Profile(base_bytes=base_bytes, forward_seconds=0, backward_seconds=0)
            if self._move(engine, guess, self._request):
                self._trace_afresh()

    def _anticipate(self, engine: Engine, size: int, failed: bool) -> None:
        profile, indices = self._profile, self._indices
        if profile is None:
            profile, indices = self.tracer.profile(1)
        factor = max(1.0, size / self._size) if self._size else 1.0
        if failed:
            profile = replace(profile, base_bytes=int(self._room_bytes() * _AFTER_OUT_OF_MEMORY))
        elif self._fits(grown(profile, factor)):
            return
        else:
            profile, size = grown(profile, factor * _GROWTH_HEADROOM), int(size * _GROWTH_HEADROOM)
        if self._replan(engine, profile, indices, self._request):
            self._size, self._guessed = max(size, self._size), not failed
            self._trace_afresh()

    def _fits(self, profile: Profile) -> bool:
        modes = [self._modes[index] for index in self._indices]
        return peak_bytes(profile, modes) * _TIGHT <= self._room_bytes()

    def choose(self, index: int) -> Mode:
        held_bytes, room = self.tracer.begin_block(), self._room_bytes()
        if self._word != "auto":
            return Mode(self._word)
        wanted = held_bytes + self.tracer.latest_saved_bytes
        if self._profile is None:
            spare = room - self._estimate.floor_bytes
            if wanted <= min(_CAUTIOUS_KEEP * room, room - self._estimated_bytes):
                return Mode.KEEP
            stays = held_bytes <= min(_CAUTIOUS_RECOMPUTE * room, spare)
            return Mode.RECOMPUTE if stays else Mode.OFFLOAD
        # What comes after the blocks needs room too, whatever made these larger than planned.
        after = self._profile.base_bytes - sum(block.input_bytes for block in self._profile.blocks)
        mode = self._modes.get(index, Mode.KEEP)
        return Mode.RECOMPUTE if mode is Mode.KEEP and wanted + after > room else mode

    def observe(self, index: int, call: BlockCall) -> None:
        self.tracer.end_block(index, call.mode, call.input_bytes, call.saved_bytes)

    def gradient_arrived(self) -> None:
        if self._profile is None or self._guessed:
            self.tracer.sample()

    def after_backward(self) -> None:
        self.tracer.end_backward()
        self._backwards += self._graph_pending
        self._graph_pending = False

    # --- At its end, in a meeting ---

    def before_update(self, engine: Engine) -> None:
        self._count_unmade()
        spare_bytes = self._request.device_bytes - self.tracer.total_peak_bytes()
        short = spare_bytes < (_TIGHT - 1) * self.tracer.peak_bytes
        micro_batches, self._backwards = self._backwards, 0
        reason = self._profile is None or self._guessed or short
        if not any(engine.mesh.world.exchange_objects(reason)):
            return
        size, profile, indices = self._heaviest_trace(micro_batches)
        unchanged = (
            self._profile is not None
            and not short
            and indices == self._indices
            and profile.base_bytes > _TOO_LOOSE * self._profile.base_bytes
            and self._fits(profile)
        )
        budget = self._reach_bytes()
        # All ranks plan for the tightest, so that they ask for the same chunks.
        reports = engine.mesh.world.exchange_objects((profile, indices, budget, unchanged))
        self._guessed = False
        if not all(report[3] for report in reports):
            profile, indices, *_ = max(reports, key=lambda report: report[0].base_bytes)
            request = replace(self._request, device_bytes=min(report[2] for report in reports))
            if self._replan(engine, profile, indices, request):
                self._size = size
        self._traced = True

    def _heaviest_trace(self, micro_batches: int) -> _Trace:
        """Another rank may call for a plan when this one has lately had only small batches."""
        old, new = self._heaviest, _Trace(self._largest, *self.tracer.profile(micro_batches))
        if old is None or new.size >= old.size or new.profile.base_bytes > old.profile.base_bytes:
            old = self._heaviest = new
        return old

    def after_update(self) -> None:
        # The step survived these: cuDNN and the relay both try for memory, and do without.
        self._failures = self._meter.read().out_of_memory_count
        if self._traced:
            self._traced = False
            self._count_unmade()
            self._trace_afresh()

    def _replan(
        self, engine: Engine, profile: Profile, indices: list[int], request: Request
    ) -> bool:
        if (step := self._move(engine, profile, request)) is None:
            return False
        self._profile, self._indices = profile, indices
        self._modes = dict(zip(indices, step.modes, strict=True))
        return True

    def _move(self, engine: Engine, profile: Profile, request: Request) -> StepPlan | None:
        # With several ranks a frozen chunk is sharded or whole for good, so it stays as it is.
        movable = [c for c in self._chunks if c.shard.trainable or engine.mesh.size == 1]
        fixed = self._fixed_part(set(self._chunks) - set(movable))
        rest = replace(
            request,
            chunks=[request.chunks[chunk.index] for chunk in movable],
            device_bytes=request.device_bytes - fixed.device_bytes,
            host_bytes=request.host_bytes - fixed.host_bytes - self._tiers.staging_bytes,
            disk_bytes=request.disk_bytes and request.disk_bytes - fixed.disk_bytes,
            staged=self._tiers.staging_bytes > 0,
        )
        if (step := self._best_effort(rest, profile)) is None:
            return None
        plan = replace(
            step.plan,
            window_bytes=max(step.plan.window_bytes, fixed.window_bytes),
            scratch_bytes=max(step.plan.scratch_bytes, self._plan.scratch_bytes),
            device_bytes=step.plan.device_bytes + fixed.device_bytes,
            disk_bytes=step.plan.disk_bytes + fixed.disk_bytes,
        )
        with internals.plain_torch():
            self._meter.release_cache()
            if not migrate(engine, dict(zip(movable, plan.placements, strict=True)), plan):
                return None
            self._meter.release_cache()
        self._tiers.on_device.budget_bytes = max(
            plan.device_bytes, request.device_bytes - step.reserve_bytes
        )
        self._request, self._plan = request, plan
        self._count_unmade()
        return step

    def _fixed_part(self, fixed: set[Chunk]) -> Plan:
        """Return what these chunks, and the buffers that they need, take of the present plan."""
        streams = any(not chunk.resident for chunk in fixed)
        window, scratch = self._plan.window_bytes * streams, self._plan.scratch_bytes * streams
        stored = dict.fromkeys(Tier, 0)
        for chunk in fixed:
            tier, nbytes = chunk.shard.tier, chunk.shard.weights.nbytes
            stored[tier] += whole_pages(nbytes) if tier is Tier.DISK else nbytes
        return replace(
            self._plan,
            window_bytes=window,
            device_bytes=stored[Tier.DEVICE] + window + scratch,
            host_bytes=stored[Tier.HOST],
            disk_bytes=stored[Tier.DISK],
        )

    def _best_effort(self, request: Request, profile: Profile) -> StepPlan | None:
        """A prediction may be too gloomy, so free what can be freed and let the step try."""

        @functools.cache
        def smaller(cuts: int) -> StepPlan | None:
            base_bytes = profile.base_bytes - profile.base_bytes * cuts // _CUTS
            guess = replace(profile, base_bytes=base_bytes)
            return find_step(request, guess, self._rates, self._word)

        # Whatever room a smaller guess leaves goes to state, so find the largest that fits.
        cuts = 0 if smaller(0) else least(lambda n: smaller(n) is not None, 0, _CUTS - 1)
        return None if cuts is None else smaller(cuts)
