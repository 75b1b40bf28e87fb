"""Fit the host's update to the plan in force, and to the rates that steps have shown."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from overbrim.optim.update_schedule import UpdateSchedule
from overbrim.placement import Plan
from overbrim.planner.activation_profile import Mode, Profile, kept_bytes, peak_bytes
from overbrim.planner.rates import STEPS_TO_CORRECT, Rates, corrected
from overbrim.planner.request import Request
from overbrim.planner.step import find_step
from overbrim.planner.timing import plan_deferral, step_seconds
from overbrim.platform.meter import Meter

# The deferral follows a rate that is off by the first factor, and a plan in force the second.
_SLIGHTLY_OFF, _FAR_OFF = 1.08, 1.3
# Moving state takes seconds, so corrected rates replace a plan only for this gain.
_WORTH_MOVING = 1.05


class Planned(NamedTuple):
    """A plan, with all that it was made from but the rates."""

    request: Request
    plan: Plan
    profile: Profile
    modes: Sequence[Mode]


class UpdateTuner:
    """Sets the ``UpdateSchedule``'s deferral, and tells its prefetch how much memory is idle.

    The replanner calls it, on the thread that runs the model or on autograd's.
    """

    def __init__(self, schedule: UpdateSchedule, meter: Meter, rates: Rates) -> None:
        self._schedule, self._meter = schedule, meter
        # Plans are made with ``rates``, which stay fixed if ranks, or runs, must agree on a plan.
        self.rates = self._own_rates = rates
        self._planned: Planned | None = None
        self._seen = deque[float](maxlen=STEPS_TO_CORRECT), deque[float](maxlen=STEPS_TO_CORRECT)
        self._kept_bytes = self._peak_bytes = 0
        # The most that was allocated between two gradients, in the last backward that was watched
        # and in this one. Earlier ones may have compiled.
        self._last_burst_bytes = self._burst_bytes = 0
        self._before_step_bytes = 0  # the most ever, between backward and a step
        self._mark = -1, 0  # the prefetch's ``recalls``, and the allocator's total without it

    def follow(self, planned: Planned) -> None:
        """Defer as much of the update as suits a plan that has just been adopted."""
        self._planned, self._schedule.deferral = planned, plan_deferral(*planned, self._own_rates)
        self._kept_bytes = kept_bytes(planned.profile, planned.modes)
        self._peak_bytes = peak_bytes(planned.profile, planned.modes)

    def _newly_allocated_bytes(self) -> int:
        """Return all that was allocated since the last call, unless a forward came between."""
        prefetch, (recalls, before) = self._schedule.prefetch, self._mark
        self._mark = prefetch.recalls, self._meter.read().total_bytes - prefetch.nbytes
        return self._mark[1] - before if recalls == prefetch.recalls else 0

    def watch_backward(self) -> None:
        """Call it for all of a backward's gradients, or for none."""
        self._burst_bytes = max(self._burst_bytes, self._newly_allocated_bytes(), 1)

    def after_backward(self) -> None:
        nbytes = self._newly_allocated_bytes()
        if self._burst_bytes:
            self._last_burst_bytes, self._burst_bytes = max(self._burst_bytes, nbytes), 0

    def prefetch(self, held_bytes: Callable[[], int]) -> None:
        """In a step's last backward, fill the memory of kept blocks that activations have left.

        Room is left for the most that the rest of backward, or the program before ``step()``, has
        been seen to allocate.
        """
        if self._schedule.prefetch.is_wanted:
            self.watch_backward()
            burst_bytes = max(self._burst_bytes, self._last_burst_bytes)
            most_bytes = min(
                self._kept_bytes - self._before_step_bytes, self._peak_bytes - burst_bytes
            )
            self._schedule.prefetch.advance(lambda: most_bytes - max(0, held_bytes()))

    def before_update(self, activations: str, *, replans: bool) -> bool:
        """Take in what the step has shown. Return whether another plan would be clearly faster.

        ``replans``: a plan is about to be made anyway, so even a slight correction costs nothing.
        """
        self._before_step_bytes = max(self._before_step_bytes, self._newly_allocated_bytes())
        self._mark = -1, 0
        for seen, rate in zip(self._seen, self._schedule.take_rates(), strict=True):
            if rate is not None:
                seen.append(rate)
        earlier, planned = self._own_rates, self._planned
        self._own_rates = corrected(earlier, *self._seen, _SLIGHTLY_OFF)
        if self._own_rates != earlier and planned is not None:
            self.follow(planned)
        rates = corrected(self.rates, *self._seen, _SLIGHTLY_OFF if replans else _FAR_OFF)
        is_fixed = not self._schedule.alone or torch.are_deterministic_algorithms_enabled()
        if rates == self.rates or is_fixed:
            return False
        self.rates = rates
        if replans or planned is None:
            return False
        best = find_step(planned.request, planned.profile, rates, activations)
        now_seconds = step_seconds(*planned, rates)
        return best is not None and best.step_seconds * _WORTH_MOVING < now_seconds
