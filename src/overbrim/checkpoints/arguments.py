"""The arguments that save, load and export have in common."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from overbrim.engine import Engine, PreparedOptimizer, as_list, is_prepared
from overbrim.errors import InvalidInput

PathLike = str | os.PathLike[str]
Optimizers = Optimizer | Sequence[Optimizer] | None


def as_folder(path: PathLike, call: str) -> Path:
    """The result is absolute, since a background save may outlive a ``chdir``."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        given = repr(text) if text is not None else f"a {type(path).__name__}"
        raise InvalidInput(f"The first argument of {call} is the path of a folder, not {given}.")
    if "://" in text:
        raise InvalidInput(f"{call} takes a folder on a mounted file system, not the URL {text}.")
    return Path(text).expanduser().absolute()


def unwrap(model: nn.Module) -> nn.Module:
    """Drop wrappers that add only a prefix to the names, such as ``torch.compile``'s."""
    inner = model
    while (child := next(filter(is_prepared, inner.children()), None)) is not None:
        inner = child
    if inner is model:
        return model
    adds_state = len(model.state_dict(keep_vars=True)) > len(inner.state_dict(keep_vars=True))
    return model if adds_state else inner


def prepared_optimizers(given: Optimizers, engine: Engine, call: str) -> list[PreparedOptimizer]:
    optimizers = []
    for optimizer in as_list(given):
        if not isinstance(optimizer, Optimizer):
            raise InvalidInput(
                f"{call} takes an optimizer or a list of them, not a {type(optimizer).__name__}. "
                "Other state, such as a scheduler's state_dict(), goes in save's extra=."
            )
        if not isinstance(optimizer, PreparedOptimizer) or optimizer.engine is not engine:
            raise InvalidInput(
                f"This {type(optimizer).__name__} was not prepared with this model. Give {call} "
                "what overbrim.prepare returned."
            )
        optimizers.append(optimizer)
    return optimizers
