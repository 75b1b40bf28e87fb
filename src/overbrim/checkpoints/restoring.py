"""Put saved values into a model and its optimizers, a block at a time."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.checkpoints.collective_errors import DeferredError
from overbrim.checkpoints.named_state import NamedState
from overbrim.checkpoints.reader import Reader
from overbrim.checkpoints.serialization import StoredTensor, decode
from overbrim.checkpoints.shards import batches_of
from overbrim.checkpoints.tensorfile import blocks, meta_like
from overbrim.chunks.chunk import Slot
from overbrim.engine import Engine, OptimizerStep
from overbrim.errors import CheckpointError
from overbrim.memory.arrays import shifted
from overbrim.optim.local_param import LocalParam
from overbrim.optim.updater import Piece, SlotState, elementwise_keys
from overbrim.platform import signals

_BATCH_BYTES = 256 << 20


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


def as_meta(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter's saved optimizer state, with meta tensors in place of the values."""

    return {name: decode(value, meta_like) for name, value in state.items()}


def read_to(reader: Reader, where: torch.device, encoded: Any) -> Any:
    """Decode a value, with its tensors on the kind of device they came from, if it is here."""

    def read(stored: StoredTensor) -> Tensor:
        return reader.whole(stored).to(where if stored.device_type == where.type else "cpu")

    return decode(encoded, read)


def restore_module_state(named: NamedState, reader: Reader, saved: Mapping[str, Any]) -> None:
    """Buffers and extra state go through the modules' own code, so the engine is not at rest."""
    buffers = {name for name, _ in named.model.named_buffers(remove_duplicate=False)}
    places = {key: torch.device("cpu") if key in buffers else named.engine.where for key in saved}

    def nbytes(key: str) -> int:
        stored = StoredTensor.decode(saved[key])
        return 0 if stored is None else meta_like(stored).nbytes

    for keys in batches_of(saved, nbytes, _BATCH_BYTES):
        load_some(named.model, named.state, {k: read_to(reader, places[k], saved[k]) for k in keys})


def restore_master(owner: Slot | LocalParam, reader: Reader, stored: StoredTensor) -> None:
    if isinstance(owner, LocalParam):
        owner.write_master(reader.whole(stored))
        return
    for part in blocks(owner.span, stored.dtype):
        owner.chunk.shard.write_master(owner.in_shard(part), reader.read(stored, part))


def restore_slot_state(
    optimizer_step: OptimizerStep, slot: Slot, reader: Reader, saved: Mapping[str, Any]
) -> None:
    def piece(stored: StoredTensor | None) -> Piece:
        assert stored is not None
        return Piece(stored.dtype, lambda part: reader.read(stored, shifted(part, slot.span.start)))

    keys = elementwise_keys(slot.shape, as_meta(saved))
    pieces = {key: piece(StoredTensor.decode(saved[key])) for key in keys}
    shared = {key: decode(value, reader.whole) for key, value in saved.items() if key not in keys}
    optimizer_step.load_slot_state(slot, SlotState(pieces, shared))
