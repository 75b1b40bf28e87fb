"""How long and how fast to train."""

from __future__ import annotations

import math
from dataclasses import dataclass

from overbrim.errors import InvalidInput

_STEPS = 30


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int | None
    epochs: float | None
    batch_size: int
    accumulate: int
    lr: float
    warmup: int
    schedule: str
    weight_decay: float
    clip: float
    seed: int
    save_every: int | None
    eval_every: int | None

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise InvalidInput("--steps and --epochs both say how long to train. Give one.")
        for option, value, example in (("--lr", self.lr, "1e-4"), ("--epochs", self.epochs, "2")):
            if value is not None and not 0 < value < math.inf:
                raise InvalidInput(
                    f"{option} {value} must be a positive number, such as {example}."
                )
        for option, value in (("--weight-decay", self.weight_decay), ("--clip", self.clip)):
            if not 0 <= value < math.inf:
                raise InvalidInput(f"{option} {value} must be a positive number, or 0 for none.")

    def step_sequences(self, ranks: int) -> int:
        return self.batch_size * self.accumulate * ranks

    def total_steps(self, sequences: int, ranks: int) -> int:
        if self.epochs is None:
            return self.steps or _STEPS
        return math.ceil(self.epochs * sequences / self.step_sequences(ranks))

    def rate(self, steps_done: int, steps: int) -> float:
        """Neither the first step nor the last has a rate of zero, which would waste it."""
        if steps_done < self.warmup:
            return self.lr * ((steps_done + 1) / self.warmup)
        gone = (steps_done - self.warmup) / (steps - self.warmup)
        shares = {"constant": 1, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}
        return self.lr * shares[self.schedule]
