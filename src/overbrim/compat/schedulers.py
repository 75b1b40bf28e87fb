"""ColossalAI's warm-up schedules. Each rate is a function of the step alone.

Users' pickles of these classes name this module, so it must not move.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from overbrim.compat.options import warn_ignored
from overbrim.errors import InvalidInput


class _Warmup(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup_steps: int = 0,
        last_epoch: int = -1,
        **unknown: Any,
    ) -> None:
        warn_ignored(type(self).__name__, unknown)
        if total_steps < 0 or warmup_steps < 0:
            raise InvalidInput(
                f"total_steps={total_steps} and warmup_steps={warmup_steps} must not be negative."
            )
        self.total_steps, self.warmup_steps = total_steps, warmup_steps
        super().__init__(optimizer, last_epoch)

    @property
    def _decay_steps(self) -> int:
        """A short trial run may be all warm-up, and its last ``step`` still asks for a rate."""
        return (self.total_steps - self.warmup_steps) or 1


class LinearWarmupLR(_Warmup):
    """At step t the factor is (t + 1) / (warmup + 1), and then (total - t) / (total - warmup).

    A negative number of steps raises ``InvalidInput``.

        scheduler = LinearWarmupLR(optimizer, total_steps=1000, warmup_steps=100)
    """

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch
        if step < self.warmup_steps:
            return [rate * (step + 1) / (self.warmup_steps + 1) for rate in self.base_lrs]
        return [rate * (self.total_steps - step) / self._decay_steps for rate in self.base_lrs]


class CosineAnnealingWarmupLR(_Warmup):
    """At step t the factor is (t + 1) / warmup; then a cosine leads to ``eta_min`` at the total.

    A negative number of steps raises ``InvalidInput``.

        scheduler = CosineAnnealingWarmupLR(optimizer, total_steps=1000, warmup_steps=100)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup_steps: int = 0,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.eta_min = eta_min
        super().__init__(optimizer, total_steps, warmup_steps, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        step, warmup = self.last_epoch, int(self.warmup_steps)
        if step < warmup:
            return [rate * (step + 1) / warmup for rate in self.base_lrs]
        factor = (1 + math.cos(math.pi * (step - warmup) / self._decay_steps)) / 2
        return [self.eta_min + (rate - self.eta_min) * factor for rate in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take its own state, or ColossalAI's, which counts the cosine's steps apart."""
        state = dict(state_dict)
        if "warmup_epochs" in state:
            if (cosine := state.pop("after_scheduler_dict", None)) is None:
                raise InvalidInput(
                    "This scheduler's state lacks after_scheduler_dict, so its step is unknown. "
                    "Call step() as often as the run had, in place of loading it."
                )
            state["warmup_steps"] = warmup = state.pop("warmup_epochs")
            state["total_steps"], state["eta_min"] = warmup + cosine["T_max"], cosine["eta_min"]
            state["last_epoch"] += cosine["last_epoch"] if state["finished"] else 0
        super().load_state_dict(state)
