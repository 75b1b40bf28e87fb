"""Put saved values into a model and its optimizers, a block at a time."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from overbrim.checkpoints.named_state import NamedState
from overbrim.checkpoints.reader import Reader
from overbrim.checkpoints.serialization import StoredTensor, decode
from overbrim.checkpoints.tensorfile import blocks
from overbrim.chunks.chunk import Slot
from overbrim.engine import OptimizerStep
from overbrim.memory.arrays import shifted
from overbrim.optim.local_param import LocalParam
from overbrim.optim.updater import Piece, SlotState, elementwise_keys

_BATCH_BYTES = 256 << 20


def as_meta(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter's saved optimizer state, with meta tensors in place of the values."""

    def meta_tensor(stored: StoredTensor) -> Tensor:
        return torch.empty(stored.shape, dtype=stored.dtype, device="meta")

    return {name: decode(value, meta_tensor) for name, value in state.items()}


def read_to(reader: Reader, where: torch.device, encoded: Any) -> Any:
    """Decode a value, with its tensors on the kind of device they came from, if it is here."""

    def read(stored: StoredTensor) -> Tensor:
        return reader.whole(stored).to(where if stored.device_type == where.type else "cpu")

    return decode(encoded, read)


def restore_module_state(named: NamedState, reader: Reader, saved: Mapping[str, Any]) -> None:
    """Buffers and extra state go through the modules' own code, so the engine is not at rest."""
    buffers = {name for name, _ in named.model.named_buffers(remove_duplicate=False)}
    batch, batch_bytes = copy.copy(named.state), 0  # The copy keeps the modules' versions.
    batch.clear()
    for position, (key, encoded) in enumerate(saved.items(), 1):
        where = torch.device("cpu") if key in buffers else named.engine.where
        batch[key] = read_to(reader, where, encoded)
        if (stored := StoredTensor.decode(encoded)) is not None:
            batch_bytes += math.prod(stored.shape) * stored.dtype.itemsize
        if batch_bytes > _BATCH_BYTES or position == len(saved):
            named.model.load_state_dict(batch, strict=False)
            batch.clear()
            batch_bytes = 0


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
