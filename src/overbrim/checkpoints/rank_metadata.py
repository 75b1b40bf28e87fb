"""One rank's description of everything in a checkpoint, and the tensors that it must write."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overbrim.checkpoints import generators
from overbrim.checkpoints.arguments import NamedState
from overbrim.checkpoints.gathering import read_master
from overbrim.checkpoints.generic_state import GenericSave
from overbrim.checkpoints.serialization import Encoder
from overbrim.checkpoints.tensorfile import TensorEntry
from overbrim.chunks.chunk import Slot
from overbrim.engine import OptimizerStep
from overbrim.memory.arrays import shifted
from overbrim.optim.local_param import LocalParam
from overbrim.optim.updater import Piece


class RankMetadata:
    """``fields`` becomes ``rank-N.json``, and ``encoder.parts`` that rank's tensor files."""

    def __init__(self, named: NamedState, extra: Any) -> None:
        """Encode the user's values. That may fetch weights, so the engine must not be at rest."""
        self._named, engine = named, named.engine
        self._engine = engine
        self.encoder = Encoder(f"rank{engine.rank}." if engine.rank else "")
        encode = self.encoder.encode
        self._generic = {
            i: GenericSave(optimizer, named, self.encoder, f"optimizer.{i}")
            for i, optimizer in enumerate(named.optimizers)
            if optimizer.optimizer_step.generic is not None
        }
        self.fields: dict[str, Any] = {
            "state": {key: encode(value, f"model.{key}") for key, value in named.state.items()},
            "optimizers": [self._optimizer(i) for i in range(len(named.optimizers))],
            "loss_scale": engine.loss_scale_state(),
            "skipped_steps": engine.skipped_steps,
            "rng": encode(generators.capture(), "rng"),
            "extra": encode(extra, "extra"),
        }

    def _optimizer(self, index: int) -> dict[str, Any]:
        """Describe an optimizer's class and groups. A generic one's tree has its settings."""
        optimizer, groups = self._named.optimizers[index], []
        for number, group in enumerate(optimizer.param_groups):
            settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            key = f"param_groups.{index}.{number}"
            encoded = self.encoder.encode({} if index in self._generic else settings, key)
            groups.append({"parameters": self._named.names_in(group), "settings": encoded})
        return {"class": type(optimizer).__name__, "groups": groups}

    def add_stored_state(self) -> None:
        """The engine is at rest, and stays so until the tensors are written or copied."""
        parameters, chunks = self._named.parameters, self._engine.chunks
        # A frozen chunk has a remainder only on the ranks whose part of it needs one.
        mine = {chunk.index for chunk in chunks if chunk.shard.remainder is not None}
        self._wide = set[int]().union(*self._engine.exchange_objects(mine))
        self.fields["parameters"] = {
            name: self._master(owner, f"model.{name}") for name, owner in self._named.saved.items()
        }
        if self._named.quantized:
            self.fields["quantized"] = self._named.quantized
        self.fields["ignored"] = [
            name
            for name, owner in parameters.items()
            if isinstance(owner, LocalParam) and owner.param.numel()
        ]
        for i, optimizer in enumerate(self._named.optimizers):
            saved = self.fields["optimizers"][i]
            if i in self._generic:
                saved |= {"state": {}, "generic": self._generic[i].fields()}
                continue
            saved["state"] = {}
            for name in (name for group in saved["groups"] for name in group["parameters"]):
                key = f"optimizer.{i}.{name}"
                if state := self._state(optimizer.optimizer_step, parameters[name], key):
                    saved["state"][name] = state

    def _master(self, owner: Slot | LocalParam, key: str) -> Any:
        if isinstance(owner, LocalParam):
            return self.encoder.encode(owner.master(), key)
        format = owner.chunk.format
        dtype = format.master_dtype if owner.chunk.index in self._wide else format.compute_dtype
        return self._sharded(owner, key, dtype, functools.partial(read_master, owner))

    def _state(
        self, optimizer_step: OptimizerStep, owner: Slot | LocalParam, key: str
    ) -> dict[str, Any]:
        encode = self.encoder.encode
        if isinstance(owner, LocalParam):
            whole = optimizer_step.whole_state(owner.param)
            return {name: encode(value, f"{key}.{name}") for name, value in whole.items()}
        if not optimizer_step.has_state_for(owner):
            return {}
        state = optimizer_step.slot_state(owner)
        found = {name: encode(value, f"{key}.{name}") for name, value in state.shared.items()}
        for name, piece in state.pieces.items():
            read = functools.partial(_read_piece, piece, owner.span.start)
            found[name] = self._sharded(owner, f"{key}.{name}", piece.dtype, read)
        return found

    def _sharded(
        self, slot: Slot, key: str, dtype: torch.dtype, read: Callable[[slice], Tensor]
    ) -> Any:
        # Of the ranks that hold the same elements, the first writes them.
        whole = TensorEntry(key, dtype, tuple(slot.shape), read)
        return self.encoder.add(whole, slot.span if self._engine.is_first_replica(slot) else None)


def _read_piece(piece: Piece, first: int, part: slice) -> Tensor:
    return piece.read(shifted(part, -first))
