"""Models that a program loads and calls, but never gives to an Accelerator or a Trainer."""

from __future__ import annotations

from torch import nn

from overbrim import lazy
from overbrim.integrations import run_flags


def load_whole(model: nn.Module) -> None:
    """Nothing took the model to prepare it, so give it the weights that the stock loader would."""
    if any(map(lazy.is_lazy, model.parameters())):
        lazy.materialize(model)
        run_flags.say(
            f"{type(model).__name__} is used without having been given to an Accelerator or a "
            "Trainer, so it is loaded whole."
        )


def place(model: nn.Module) -> None:
    """Give a lazy model its weights, at its first call."""
    load_whole(model)
