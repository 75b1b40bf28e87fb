"""What every way of loading into a prepared model shares."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.checkpoints.collective_errors import DeferredError
from overbrim.checkpoints.reader import Reader
from overbrim.checkpoints.serialization import StoredTensor, decode
from overbrim.engine import Engine
from overbrim.errors import CheckpointError
from overbrim.platform import signals


@contextmanager
def changing_state(engine: Engine, path: object) -> Iterator[DeferredError]:
    """Hold signals back while a load writes state. If the load fails, later saves are refused."""
    goal = f"finish loading {path}, so the model is only partly restored"
    with signals.deferred:
        engine.partly_loaded = True
        yield DeferredError(goal, engine.exchange_objects)
        engine.partly_loaded = False


def refuse_partly_loaded(engine: Engine) -> None:
    if engine.partly_loaded:
        raise CheckpointError(
            "An earlier load stopped part of the way, so this model is a mixture of two "
            "states. Load a checkpoint before saving one."
        )


def load_some(model: nn.Module, state: Any, values: Mapping[str, Any]) -> None:
    """Load a part of a state dict. ``state``, the model's own, gives its modules' versions."""
    given = copy.copy(state)
    given.clear()
    given.update(values)
    model.load_state_dict(given, strict=False)


def read_to(reader: Reader, where: torch.device, encoded: Any) -> Any:
    """Decode a value, with its tensors on the kind of device they came from, if it is here."""

    def read(stored: StoredTensor) -> Tensor:
        return reader.whole(stored).to(where if stored.device_type == where.type else "cpu")

    return decode(encoded, read)
