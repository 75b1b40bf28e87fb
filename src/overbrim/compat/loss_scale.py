"""ColossalAI's dynamic loss scale.

The engine's ``LossScale`` has fixed rules. Programs set each of these, so the wrappers keep the
scale here, and ``ZeroDDP`` gives the engine its value before each backward.
"""

from __future__ import annotations

from dataclasses import dataclass

from overbrim.errors import InvalidInput


@dataclass
class DynamicScale:
    """It falls after overflows, and grows after ``growth_interval`` steps without one."""

    value: float
    min_scale: float = 1
    growth_factor: float = 2
    backoff_factor: float = 0.5
    growth_interval: int = 1000
    hysteresis: int = 1  # overflows since the last growth, before the scale starts to fall
    max_scale: float = 2**32
    good_steps: int = 0
    overflows: int = 0

    def __post_init__(self) -> None:
        self.value = float(self.value)
        if not (self.value > 0 and 0 < self.backoff_factor < 1 < self.growth_factor):
            raise InvalidInput(
                "The loss scale needs initial_scale > 0, 0 < backoff_factor < 1 and "
                "growth_factor > 1."
            )

    def update(self, overflowed: bool) -> None:
        if overflowed:
            self.good_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= self.hysteresis:
                self.value = min(self.value, max(self.value * self.backoff_factor, self.min_scale))
            return
        self.good_steps += 1
        if self.good_steps >= self.growth_interval:
            self.good_steps = self.overflows = 0
            self.value = max(self.value, min(self.value * self.growth_factor, self.max_scale))

    def state(self) -> dict[str, float]:
        return {"scale": self.value, "good_steps": self.good_steps, "overflows": self.overflows}

    def load(self, state: dict[str, float]) -> None:
        self.value = state["scale"]
        self.good_steps, self.overflows = int(state["good_steps"]), int(state["overflows"])
