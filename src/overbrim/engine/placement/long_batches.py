"""Plan a long batch from its shape, or refuse it before its forward."""

from __future__ import annotations

import math
from dataclasses import replace

from overbrim.errors import DoesNotFit
from overbrim.planner import block_plan
from overbrim.planner.activation_profile import Profile
from overbrim.planner.profile.estimate import ActivationEstimator
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request
from overbrim.planner.shortfall import least
from overbrim.planner.step import fits, plan_step

# A batch is long once recomputing it would take this share of the device.
_LONG_SHARE = 0.5
# How much of the estimate of a block at work is sure to be needed: tiled, and untiled.
_SURE_SHARES = {True: 0.6, False: 0.25}


class LongBatches:
    """It holds no state that changes. ``limit_bytes`` is the most that an untiled block saves."""

    def __init__(
        self, estimator: ActivationEstimator, rates: Rates, activations: str, *, may_tile: bool
    ) -> None:
        self._estimator, self._rates, self._setting = estimator, rates, activations
        self._may_tile = may_tile

    def is_tiled(self, rows: int, limit_bytes: float) -> bool:
        large = self._estimator.saved_bytes(rows) > limit_bytes
        return self._may_tile and block_plan.is_long(rows) and large

    def estimate(self, rows: int, labelled: bool, limit_bytes: float) -> Profile:
        tiled = self.is_tiled(rows, limit_bytes)
        profile = self._estimator.for_rows(rows, labelled=labelled, tiled=tiled)
        return self._estimator.timed(profile, rows, self._rates.half_flops_per_second)

    def is_long(self, rows: int, labelled: bool, device_bytes: int) -> bool:
        if not (block_plan.is_long(rows) and self._estimator.is_reliable):
            return False
        return self.estimate(rows, labelled, math.inf).base_bytes > _LONG_SHARE * device_bytes

    def check(
        self, request: Request, rows: int, length: int, labelled: bool, limit_bytes: float
    ) -> None:
        """Raise ``DoesNotFit`` if even a hopeful estimate fits no plan."""
        profile = self.estimate(rows, labelled, limit_bytes)
        share = _SURE_SHARES[self.is_tiled(rows, limit_bytes)]
        unsure_bytes = int(profile.floor_bytes * (1 - share))
        hopeful = replace(
            profile,
            base_bytes=profile.base_bytes - unsure_bytes,
            floor_bytes=profile.floor_bytes - unsure_bytes,
            blocks=tuple(
                replace(b, saved_bytes=int(b.saved_bytes * share)) for b in profile.blocks
            ),
        )
        if fits(request, hopeful, self._setting):
            return
        count = max(1, rows // length)

        def fits_shortened(cut: int) -> bool:
            shorter = self.estimate(count * (length - cut), labelled, limit_bytes)
            return fits(request, shorter, self._setting)

        cut = least(fits_shortened, 0, length - 1)
        longest = f"The longest that would fit is {count} x {length - cut:,}. " if cut else ""
        try:
            plan_step(request, profile, self._rates, self._setting)
        except DoesNotFit as error:
            raise DoesNotFit(
                f"A batch of {count} x {length:,} tokens is too long. Nothing has run, so training "
                f"can go on with a shorter one. {longest}{error}"
            ) from None
