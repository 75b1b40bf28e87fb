"""The loss scale that keeps fp16 gradients in range, and the schedule that changes it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from overbrim.errors import InvalidInput


@dataclass(frozen=True)
class ScaleSchedule:
    """How the fp16 loss scale starts, falls and grows. A step that overflows is always skipped.

    Attributes:
        init_scale: The first scale.
        growth_factor: Multiplies the scale after ``growth_interval`` good steps in a row.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: See ``growth_factor``.
        min_scale: The scale does not fall below this. 0 sets no floor, as in ``GradScaler``.
        hysteresis: The scale starts to fall at this overflow, counted from its last growth.
        consecutive_hysteresis: Count those overflows from the last good step instead.
        dynamic: False keeps the scale at ``init_scale``.

    Raises:
        InvalidInput: A setting is out of range.

    Example:
        >>> engine.set_loss_scale_schedule(ScaleSchedule(init_scale=2.0**12, hysteresis=2))
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float = 1.0
    hysteresis: int = 1
    consecutive_hysteresis: bool = False
    dynamic: bool = True

    def __post_init__(self) -> None:
        rules = {
            "init_scale": (0 < self.init_scale < math.inf, "positive and finite"),
            "growth_factor": (1 < self.growth_factor < math.inf, "finite and above 1"),
            "backoff_factor": (0 < self.backoff_factor < 1, "between 0 and 1"),
            "growth_interval": (self.growth_interval >= 1, "at least 1"),
            "min_scale": (0 <= self.min_scale < math.inf, "finite and at least 0"),
            "hysteresis": (self.hysteresis >= 1, "at least 1"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise InvalidInput(
                    f"The loss scale's {name} is {getattr(self, name)}, and must be {wanted}."
                )


@dataclass
class LossScale:
    """The factor on the loss, and the counters that its schedule needs.

    One turn of each of a model's optimizers counts as one step, which overflowed if any turn did.
    """

    value: float = ScaleSchedule.init_scale
    good_steps: int = 0  # in a row, since the scale last grew
    tolerated: int = 0  # overflows that hysteresis let pass without lowering the scale
    schedule: ScaleSchedule = ScaleSchedule()
    # Whether each optimizer of this step overflowed, and the three numbers above before the step.
    _turns: dict[int, bool] = field(default_factory=dict, compare=False)
    _before: tuple[float, int, int] = field(default=(0, 0, 0), compare=False)

    def begin_step(self) -> None:
        """Make the next ``record`` count as a new step."""
        self._turns.clear()

    def record(self, optimizer_id: int, *, overflowed: bool) -> None:
        """Follow the schedule, given whether one optimizer's gradients overflowed."""
        if not self.schedule.dynamic:
            return
        if optimizer_id in self._turns:
            self.begin_step()
        if not self._turns:
            self._before = self.value, self.good_steps, self.tolerated
        self.value, self.good_steps, self.tolerated = self._before
        self._turns[optimizer_id] = overflowed
        if any(self._turns.values()):
            self._back_off()
        else:
            self._count_good_step()

    def _back_off(self) -> None:
        schedule, self.good_steps = self.schedule, 0
        if self.tolerated + 1 < schedule.hysteresis:
            self.tolerated += 1
        elif self.value > schedule.min_scale:
            self.value = max(self.value * schedule.backoff_factor, schedule.min_scale)

    def _count_good_step(self) -> None:
        self.good_steps += 1
        if self.schedule.consecutive_hysteresis:
            self.tolerated = 0
        if self.good_steps >= self.schedule.growth_interval:
            self.value *= self.schedule.growth_factor
            self.good_steps = self.tolerated = 0
