"""The dynamic loss scale that keeps fp16 gradients in range."""

from __future__ import annotations

from dataclasses import dataclass

_GROWTH_STEPS = 2000


@dataclass
class LossScale:
    """The factor on the loss, and how many steps have passed since it changed or overflowed."""

    value: float = 2.0**16
    good_steps: int = 0

    def overflowed(self, scale_used: float) -> None:
        """Lower the scale to half of ``scale_used``, but not below 1."""
        # Start from the scale that was used, so that several optimizers back off only once.
        self.value, self.good_steps = min(self.value, max(scale_used / 2, 1.0)), 0

    def succeeded(self) -> None:
        """Count a step with finite gradients, and double the scale after enough in a row."""
        self.good_steps += 1
        if self.good_steps >= _GROWTH_STEPS:
            self.value, self.good_steps = self.value * 2, 0
