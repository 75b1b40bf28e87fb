"""One rank's description of everything in a checkpoint, and the tensors that it must write."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overbrim.checkpoints import generators
from overbrim.checkpoints.contents import Contents, settings_of
from overbrim.checkpoints.gathering import read_master
from overbrim.checkpoints.tensorfile import Entry
from overbrim.checkpoints.values import Encoder
from overbrim.chunks.chunk import Slot
from overbrim.engine.optimizer_step import OptimizerStep
from overbrim.memory.arrays import shifted
from overbrim.optim.local_param import LocalParam
from overbrim.optim.updater import Piece


class Record:
    def __init__(self, contents: Contents, extra: Any) -> None:
        """Take the user's values. This may touch parameters, so it comes before the meeting."""
        self._contents, engine = contents, contents.engine
        self._mesh = engine.mesh
        self.encoder = Encoder(f"rank{self._mesh.rank}." if self._mesh.rank else "")
        encode = self.encoder.encode
        self.fields: dict[str, Any] = {
            "state": {key: encode(value, f"model.{key}") for key, value in contents.state.items()},
            "optimizers": [
                {
                    "class": type(optimizer).__name__,
                    "groups": [
                        {
                            "parameters": contents.names_in(group),
                            "settings": encode(settings_of(group), f"param_groups.{i}.{j}"),
                        }
                        for j, group in enumerate(optimizer.param_groups)
                    ],
                }
                for i, optimizer in enumerate(contents.optimizers)
            ],
            "loss_scale": engine.scale and dataclasses.asdict(engine.scale),
            "skipped_steps": engine.skipped_steps,
            "rng": encode(generators.capture(), "rng"),
            "extra": encode(extra, "extra"),
        }

    def add_stored_state(self) -> None:
        """The engine is at rest, and stays so until the tensors are written or copied."""
        parameters = self._contents.parameters
        self.fields["parameters"] = {
            name: self._master(owner, f"model.{name}") for name, owner in parameters.items()
        }
        self.fields["ignored"] = [
            name
            for name, owner in parameters.items()
            if isinstance(owner, LocalParam) and owner.param.numel()
        ]
        for i, optimizer in enumerate(self._contents.optimizers):
            saved = self.fields["optimizers"][i]
            states = {
                name: self._state(
                    optimizer.optimizer_step, parameters[name], f"optimizer.{i}.{name}"
                )
                for group in saved["groups"]
                for name in group["parameters"]
            }
            saved["state"] = {name: state for name, state in states.items() if state}

    def _master(self, owner: Slot | LocalParam, key: str) -> Any:
        if isinstance(owner, LocalParam):
            return self.encoder.encode(owner.master(), key)
        chunk = owner.chunk
        dtype = chunk.format.checkpoint_dtype
        return self._sharded(owner, key, dtype, functools.partial(read_master, owner))

    def _state(
        self, optimizer_step: OptimizerStep, owner: Slot | LocalParam, key: str
    ) -> dict[str, Any]:
        encode = self.encoder.encode
        if isinstance(owner, LocalParam):
            whole = optimizer_step.whole_state(owner.param)
            return {name: encode(value, f"{key}.{name}") for name, value in whole.items()}
        if owner not in self._contents.stepped:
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
        twins = self._mesh.world if slot.chunk.group.size == 1 else self._mesh.replicas
        whole = Entry(key, dtype, tuple(slot.shape), read)
        return self.encoder.add(whole, slot.span if twins.rank == 0 else None)


def _read_piece(piece: Piece, first: int, part: slice) -> Tensor:
    return piece.read(shifted(part, -first))
