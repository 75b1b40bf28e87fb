"""Prepare a model that the program only calls. See Note [provisional models]."""

from __future__ import annotations

from torch import nn

from overbrim.config import Config
from overbrim.engine.placement.stats import collect_stats
from overbrim.engine.preparation.api import prepare_with
from overbrim.engine.preparation.release import Listeners, Provisional
from overbrim.engine.prepared_models import engines


def prepare_provisionally(model: nn.Module, config: Config, listeners: Listeners) -> str:
    """Prepare a model frozen, on the device that it is on, and return its plan as one line.

    No other rank takes part. The errors are those of ``prepare``.
    """
    provisional = Provisional(model, listeners)
    prepare_with(model, None, config, planner=None, provisional=True)
    engine = engines[model]()
    assert engine is not None
    provisional.take_over(model, engine)
    return str(collect_stats(engine).plan)
