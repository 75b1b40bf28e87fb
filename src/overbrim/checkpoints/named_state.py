"""What a model and its optimizers hold, by name."""

from __future__ import annotations

from typing import Any

from torch import nn

from overbrim.checkpoints.arguments import Optimizers, prepared_optimizers, unwrap
from overbrim.chunks.chunk import Slot
from overbrim.engine import Engine
from overbrim.optim.local_param import LocalParam

_NOT_SETTINGS = ("params", "param_names")


class NamedState:
    """A model's parameters, other state and optimizers, under the names that a checkpoint uses.

    Make it while the engine is not at rest: it runs the user's state dict hooks, which may fetch
    weights.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizers, engine: Engine, call: str) -> None:
        self.model, self.engine = unwrap(model), engine
        self.optimizers = prepared_optimizers(optimizer, engine, call)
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


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
