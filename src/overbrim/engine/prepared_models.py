"""The live prepared models, and their engines."""

from __future__ import annotations

import weakref

from torch import nn

from overbrim.engine.engine import Engine

engines = weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]]()


def model_of(engine: Engine) -> nn.Module | None:
    """Return the model that an engine serves, or None if the model has been dropped."""
    return next((model for model, reference in engines.items() if reference() is engine), None)
