"""``load``: check everything on every rank, and only then change anything."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overbrim.checkpoints import background, generators, restoring
from overbrim.checkpoints.arguments import NamedState, Optimizers, PathLike, as_folder
from overbrim.checkpoints.collective_errors import DeferredError
from overbrim.checkpoints.generic_state import GenericLoad
from overbrim.checkpoints.matching import Matcher
from overbrim.checkpoints.reader import Reader
from overbrim.checkpoints.serialization import StoredTensor, decode
from overbrim.checkpoints.shards import batches_of
from overbrim.checkpoints.tensorfile import blocks, meta_like
from overbrim.chunks.chunk import Slot
from overbrim.engine import OptimizerStep, engine_of, give_state_to
from overbrim.errors import CheckpointError
from overbrim.memory.arrays import shifted
from overbrim.optim.local_param import LocalParam
from overbrim.optim.updater import Piece, SlotState, elementwise_keys

_BATCH_BYTES = 256 << 20


def load(
    path: PathLike, model: nn.Module, optimizer: Optimizers = None, *, from_rank_0: bool = False
) -> Any:
    """Restore what ``save`` wrote, on any number of ranks. Call it on every rank.

    Every byte is checked before anything is changed.

    Args:
        path: A folder that ``save`` wrote.
        model: A prepared model with the same names and shapes. Its ``Config`` may differ.
        optimizer: Its prepared optimizer, or a list in the order of the save. Leaving out a
            saved one loads the model alone, without the random generators and the loss scale.
        from_rank_0: If ranks saved different values of a parameter in ``Config.ignore``, and
            cannot each get theirs back, give all of them rank 0's instead of raising.

    Returns:
        The ``extra`` that was given to ``save``.

    Raises:
        InvalidInput: The model or an optimizer is not prepared, or the ranks' arguments differ.
        CheckpointError: The checkpoint is missing, damaged, or made for another model or
            optimizer; or an earlier background save failed unnoticed. Nothing has changed,
            unless the message says so.
        RankFailure: Another rank died, or did not make the call.

    Example::

        step = overbrim.load("run/latest", model, optimizer)["step"]
    """
    return load_parts(path, model, optimizer, weights=True, from_rank_0=from_rank_0)


def load_parts(
    path: PathLike, model: nn.Module, optimizer: Optimizers, *, weights: bool, from_rank_0: bool
) -> Any:
    """``load``. Without ``weights`` the model is left as it is, and may differ from the saved."""
    engine = engine_of(model, "load")
    deferred = DeferredError(f"load {path}", engine.exchange_objects)
    count, data, rng_hashes = 0, None, {}
    with deferred.catch():
        background.wait_for_saves()
        folder, named = as_folder(path, "load"), NamedState(model, optimizer, engine, "load")
        count = len(named.optimizers)
    with ExitStack() as cleanup:
        with engine.at_rest("load", []):
            deferred.require_same(optimizers=count)
            with deferred.catch():
                reader = Reader(folder)
                cleanup.callback(reader.close)
                operation = _LoadOperation(folder, named, reader, weights)
                data = reader.manifest.data
                rng_hashes = generators.fingerprints()
            deferred.require_same(checkpoint=data)
            with deferred.catch():
                reader.verify(engine.rank, engine.world_size)
            first_hashes = deferred.gather_or_raise(rng_hashes)[0]
            with deferred.together():
                reader.index()
                operation.check_ignored_parameters(from_rank_0=from_rank_0)
                same_as_first = {name for name, _ in rng_hashes.items() & first_hashes.items()}
                operation.read_small_values(same_as_first)

        operation.unfreeze()
        deferred = cleanup.enter_context(restoring.changing_state(engine, path))
        with deferred.catch():
            operation.restore_module_state()
        with engine.at_rest("load"):
            deferred.gather_or_raise()
            with deferred.together():
                operation.restore()
    return operation.extra


class _LoadOperation:
    """One call of ``load`` on one rank.

    Sharded parameters are described by rank 0's metadata. The rest comes from this rank's own, if
    the number of ranks is as it was, and else from rank 0's too.
    """

    def __init__(self, folder: Path, named: NamedState, reader: Reader, weights: bool) -> None:
        self._named, self._reader, self._engine = named, reader, named.engine
        self._matcher, rank = Matcher(folder, named), self._engine.rank
        self._same_ranks = reader.manifest.ranks == self._engine.world_size
        self._first = reader.metadata(0)
        self._own = reader.metadata(rank) if rank and self._same_ranks else self._first
        # Loading a model without its saved optimizers starts a new run.
        self._resuming = bool(named.optimizers) or not self._own["optimizers"]
        masters = dict(self._own["parameters"])
        for name, owner in named.parameters.items():
            if name in masters and isinstance(owner, Slot):
                masters[name] = self._first["parameters"][name]
        self._masters = masters if weights else {}
        if weights:
            self._matcher.check_quantized(self._first.get("quantized", {}), masters)
            self._matcher.check_model(masters, self._own["state"])
        else:
            self._own = self._own | {"state": {}, "ignored": []}
        if named.optimizers:
            self._matcher.check_optimizers(self._own["optimizers"])
        self._generic = {
            i: GenericLoad(optimizer, named, reader, self._own["optimizers"][i]["generic"])
            for i, optimizer in enumerate(named.optimizers)
            if optimizer.optimizer_step.generic is not None
        }

    def unfreeze(self) -> None:
        """Make room for the state of parameters that trained before the save, and are frozen."""
        for i, optimizer in enumerate(self._named.optimizers):
            saved = self._first["optimizers"][i]
            names = saved["generic"]["trained"] if "generic" in saved else saved["state"]
            give_state_to(optimizer, [self._named.parameters[name].param for name in names])

    def _states(self) -> Iterator[tuple[OptimizerStep, Slot | LocalParam, dict[str, Any]]]:
        for i, optimizer in enumerate(self._named.optimizers):
            if i in self._generic:
                continue
            for name in (n for g in optimizer.param_groups for n in self._named.names_in(g)):
                owner = self._named.parameters[name]
                metadata = self._first if isinstance(owner, Slot) else self._own
                state = metadata["optimizers"][i]["state"].get(name, {})
                yield optimizer.optimizer_step, owner, state

    def read_small_values(self, same_as_first: set[str]) -> None:
        """Read and check all but the bulk, before anything is changed.

        ``same_as_first`` names the random generators whose state now equals rank 0's.
        """
        reader, where, optimizers = self._reader, self._engine.where, self._own["optimizers"]
        tensors = [*self._masters.values(), *self._own["state"].values()]
        for optimizer_step, owner, state in self._states():
            optimizer_step.check_state(owner.param, _as_meta(state))
            tensors += state.values()
        for stored in filter(None, map(StoredTensor.decode, tensors)):
            reader.require(stored)
        for generic in self._generic.values():
            generic.read_small_values()
        self._settings = [
            (group, restoring.read_to(reader, where, saved["settings"]))
            for i, optimizer in enumerate(self._named.optimizers)
            if i not in self._generic
            for group, saved in zip(optimizer.param_groups, optimizers[i]["groups"], strict=True)
        ]
        for group, settings in self._settings:
            self._matcher.check_settings(group, settings)
        self._generators = self._read_generators(same_as_first) if self._resuming else {}
        generators.check(self._generators)
        self.extra = restoring.read_to(reader, where, self._own["extra"])

    def _read_generators(self, same_as_first: set[str]) -> dict[str, Any]:
        rank, reader = self._engine.rank, self._reader
        if rank < reader.manifest.ranks:
            metadata = self._own if self._same_ranks else reader.metadata(rank)
            return decode(metadata["rng"], reader.whole)
        # A new rank that was seeded like rank 0 stays equal to it. Any other keeps its own.
        states = decode(self._first["rng"], reader.whole)
        return {name: state for name, state in states.items() if name in same_as_first}

    def check_ignored_parameters(self, *, from_rank_0: bool) -> None:
        """Refuse to replace other ranks' own values by rank 0's, unless the caller asks for it."""
        reader, parameters = self._reader, self._named.parameters
        merged = [
            name
            for name in self._own["ignored"]
            if not self._same_ranks or isinstance(parameters[name], Slot)
        ]
        if not merged:
            return
        others = [reader.metadata(rank)["parameters"] for rank in range(1, reader.manifest.ranks)]
        for name in merged:
            first = decode(self._first["parameters"][name], reader.whole)
            theirs = (decode(saved.get(name), reader.whole) for saved in others)
            if all(values is not None and torch.equal(values, first) for values in theirs):
                continue
            problem = (
                f"The {len(others) + 1} ranks that saved this checkpoint had different values of "
                f"{name}, which was in Config.ignore, and cannot each get theirs back."
            )
            if not from_rank_0:
                raise CheckpointError(
                    f"{problem} Load it on as many ranks with the same ignore, or pass "
                    "from_rank_0=True to give every rank those of rank 0."
                )
            warnings.warn(f"{problem} Every rank gets rank 0's.", stacklevel=4)

    def restore_module_state(self) -> None:
        """Load buffers and extra state by the modules' own code, so the engine is not at rest."""
        named, saved, cpu = self._named, self._own["state"], torch.device("cpu")
        buffers = {name for name, _ in named.model.named_buffers(remove_duplicate=False)}

        def nbytes(key: str) -> int:
            stored = StoredTensor.decode(saved[key])
            return 0 if stored is None else meta_like(stored).nbytes

        def read(key: str) -> Any:
            where = cpu if key in buffers else self._engine.where
            return restoring.read_to(self._reader, where, saved[key])

        for keys in batches_of(saved, nbytes, _BATCH_BYTES):
            restoring.load_some(named.model, named.state, {key: read(key) for key in keys})

    def restore(self) -> None:
        """Write the masters and the optimizers' state, a block at a time. The engine is at rest."""
        engine, reader = self._engine, self._reader
        try:
            for name, owner in self._named.saved.items() if self._masters else ():
                stored = StoredTensor.decode(self._masters[name])
                assert stored is not None
                if isinstance(owner, LocalParam):
                    owner.write_master(reader.whole(stored))
                    continue
                for part in blocks(owner.span, stored.dtype):
                    owner.chunk.shard.write_master(owner.in_shard(part), reader.read(stored, part))
        finally:
            engine.weights_changed(engine.all_slots())
        for optimizer_step, owner, state in self._states():
            if isinstance(owner, LocalParam):
                whole = {key: decode(value, reader.whole) for key, value in state.items()}
                optimizer_step.load_whole_state(owner.param, whole)
            elif optimizer_step.has_state_for(owner):
                optimizer_step.load_slot_state(owner, _slot_state(owner, reader, state))
        for generic in self._generic.values():
            generic.restore()
        for group, settings in self._settings:
            group.update(settings)
        if self._resuming:
            engine.skipped_steps = self._own["skipped_steps"]
            if (scale := self._own["loss_scale"]) is not None:
                engine.set_loss_scale(**scale)
            generators.restore(self._generators)


def _as_meta(state: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter's saved optimizer state, with meta tensors in place of the values."""
    return {name: decode(value, meta_like) for name, value in state.items()}


def _slot_state(slot: Slot, reader: Reader, saved: dict[str, Any]) -> SlotState:
    """Return this rank's part of a parameter's saved optimizer state, to be read on demand."""

    def piece(stored: StoredTensor | None) -> Piece:
        assert stored is not None
        return Piece(stored.dtype, lambda part: reader.read(stored, shifted(part, slot.span.start)))

    keys = elementwise_keys(slot.shape, _as_meta(saved))
    pieces = {key: piece(StoredTensor.decode(saved[key])) for key in keys}
    shared = {key: decode(value, reader.whole) for key, value in saved.items() if key not in keys}
    return SlotState(pieces, shared)
