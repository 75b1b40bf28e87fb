"""The live prepared models, and their engines."""

from __future__ import annotations

import weakref

from torch import Tensor, nn

from overbrim.engine.engine import Engine
from overbrim.engine.weights import registry

engines = weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]]()


def model_of(engine: Engine) -> nn.Module | None:
    """Return the model that an engine serves, or None if the model has been dropped."""
    return next((model for model, reference in engines.items() if reference() is engine), None)


def live_models() -> list[nn.Module]:
    """Return each module that was given to ``prepare`` and still has its engine."""
    live = ((model, reference()) for model, reference in engines.items())
    return [model for model, engine in live if engine is not None and not engine.is_provisional]


def is_in_chunk(param: Tensor) -> bool:
    """Return whether some prepared model stores this parameter in a chunk."""
    return id(param) in registry.by_param
