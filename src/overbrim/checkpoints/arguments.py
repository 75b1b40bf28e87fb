"""The arguments that save, load and export have in common: a folder, a model, optimizers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from overbrim.chunks.chunk import Slot
from overbrim.chunks.merges import refuse_while_merged
from overbrim.engine import Engine, PreparedOptimizer, as_list, is_prepared
from overbrim.errors import InvalidInput
from overbrim.optim.local_param import LocalParam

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


def _prepared_optimizers(given: Optimizers, engine: Engine, call: str) -> list[PreparedOptimizer]:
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


class NamedState:
    """A model's parameters, other state and optimizers, under the names that a checkpoint uses.

    Make it while the engine is not at rest: it runs the user's state dict hooks, which may fetch
    weights.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizers, engine: Engine, call: str) -> None:
        refuse_while_merged(engine.all_slots(), f"overbrim.{call}")
        self.model, self.engine = unwrap(model), engine
        self.optimizers = _prepared_optimizers(optimizer, engine, call)
        listed: list[Slot | LocalParam] = [*engine.all_slots(), *engine.local_params()]
        owners = {id(owner.param): owner for owner in listed}
        by_id = ((id(param), name) for name, param in self.model.named_parameters())
        self.names = {key: name for key, name in by_id if key in owners}
        # Ignored parameters may lie outside the model.
        self.names |= {key: owner.name for key, owner in owners.items() if key not in self.names}
        self.parameters = {name: owners[key] for key, name in self.names.items()}
        # These never change, so a checkpoint holds only what tells them from others.
        self.quantized = {
            name: {"kind": owner.chunk.format.codec.kind, "digest": owner.digest}
            for name, owner in self.parameters.items()
            if isinstance(owner, Slot) and owner.chunk.format.codec is not None
        }
        self.saved = {k: owner for k, owner in self.parameters.items() if k not in self.quantized}
        # Buffers and extra state. It stays the dict that torch made, with its module versions.
        self.state = self.model.state_dict(keep_vars=True)
        for key in [key for key, value in self.state.items() if id(value) in owners]:
            del self.state[key]

    def names_in(self, group: dict[str, Any]) -> list[str]:
        return [self.names[id(param)] for param in group["params"]]
