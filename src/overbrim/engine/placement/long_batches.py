"""Estimate a long batch from its shape, or refuse it before its forward runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from overbrim.blocks.search import find_blocks
from overbrim.errors import DoesNotFit
from overbrim.ops.experts.layers import routed_stacks
from overbrim.ops.sliced_loss import WHOLE_BYTES_PER_LOGIT, SlicedLoss
from overbrim.planner import block_plan
from overbrim.planner.activation_profile import Profile
from overbrim.planner.profile.costs import CostModel
from overbrim.planner.profile.estimate import ActivationEstimator
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request
from overbrim.planner.shortfall import least
from overbrim.planner.step import fits, plan_step

# A batch is long once its activations, with every block recomputed, take this share of the device.
_LONG_SHARE = 0.5
# The share of the estimate for one block's backward that is sure to be needed: tiled, and untiled.
_SURE_SHARES = {True: 0.6, False: 0.25}


def estimator_for(
    model: nn.Module, itemsize: int, in_fp32: Iterable[Tensor] = ()
) -> ActivationEstimator:
    """Make the estimator of a model whose losses have been sliced and fused already."""
    losses = (vars(module).get("_loss_function") for module in model.modules())
    fuses = any(isinstance(loss, SlicedLoss) and loss.fused for loss in losses)
    return ActivationEstimator(
        *(model, find_blocks(model), itemsize, in_fp32, WHOLE_BYTES_PER_LOGIT),
        fuses_loss=fuses,
        routed_stacks=routed_stacks(model),
    )


@dataclass(frozen=True)
class LongBatches:
    """Judges batches by their rows (tokens) and their sequences' length.

    ``labelled`` says that the model computes its own loss. ``limit_bytes`` is the most that a block
    may save without being tiled.
    """

    estimator: ActivationEstimator
    rates: Rates
    activations: str  # the setting in ``Config``
    may_tile: bool

    def is_tiled(self, rows: int, limit_bytes: float) -> bool:
        """Would the largest block run tiled?"""
        large = self.estimator.saved_bytes(rows) > limit_bytes
        return self.may_tile and block_plan.is_long(rows) and large

    def estimate(self, rows: int, length: int, labelled: bool, limit_bytes: float) -> Profile:
        """Return the batch's estimated memory and times."""
        tiled = self.is_tiled(rows, limit_bytes)
        profile = self.estimator.for_rows(rows, labelled=labelled, tiled=tiled)
        return self.estimator.timed(profile, CostModel(self.rates), rows, length)

    def is_long(self, rows: int, labelled: bool, device_bytes: int) -> bool:
        """Is the batch so large that it must be planned from its shape, before it runs?"""
        if not (block_plan.is_long(rows) and self.estimator.is_reliable):
            return False
        base_bytes = self.estimator.for_rows(rows, labelled=labelled).base_bytes
        return base_bytes > _LONG_SHARE * device_bytes

    def check(
        self, request: Request, rows: int, length: int, labelled: bool, limit_bytes: float
    ) -> None:
        """Raise ``DoesNotFit``, with the longest batch that would fit, if a low estimate fails."""
        profile = self.estimate(rows, length, labelled, limit_bytes)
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
        if fits(request, hopeful, self.activations):
            return
        count = max(1, rows // length)

        def fits_shortened(cut: int) -> bool:
            shorter = self.estimate(count * (length - cut), length - cut, labelled, limit_bytes)
            return fits(request, shorter, self.activations)

        cut = least(fits_shortened, 0, length - 1)
        longest = f"The longest that would fit is {count} x {length - cut:,}. " if cut else ""
        try:
            plan_step(request, profile, self.rates, self.activations)
        except DoesNotFit as error:
            raise DoesNotFit(
                f"A batch of {count} x {length:,} tokens is too long. Nothing has run, so training "
                f"can go on with a shorter one. {longest}{error}"
            ) from None
