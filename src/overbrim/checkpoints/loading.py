"""``load``: check everything on every rank, and only then change anything."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from overbrim.checkpoints import background, generators, restoring
from overbrim.checkpoints.arguments import Optimizers, PathLike, as_folder
from overbrim.checkpoints.collective_errors import Attempt
from overbrim.checkpoints.contents import Contents
from overbrim.checkpoints.matching import Matcher
from overbrim.checkpoints.reader import Reader
from overbrim.checkpoints.values import Stored, decode
from overbrim.chunks.chunk import Slot
from overbrim.engine.init.prepare import engine_of
from overbrim.engine.optimizer_step import OptimizerStep
from overbrim.optim.local_param import LocalParam


def load(path: PathLike, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore what ``save`` wrote, on any number of ranks, and return its ``extra``. Collective.

    Leave out the optimizer to load only the model. A checkpoint that is damaged, or made for
    another model or optimizer, raises ``CheckpointError`` on every rank and changes nothing.
    """
    engine = engine_of(model, "load")
    attempt, exchange = Attempt(f"load {path}"), engine.exchange_objects
    count, data, prints = 0, None, {}
    with attempt.catch():
        background.settle()
        folder, contents = as_folder(path, "load"), Contents(model, optimizer, engine, "load")
        count = len(contents.optimizers)
    with ExitStack() as cleanup:
        with engine.at_rest("load", []):
            attempt.agree(exchange, optimizers=count)
            with attempt.catch():
                reader = Reader(folder)
                cleanup.callback(reader.close)
                reader.open()
                job, data = _Load(folder, contents, reader), reader.manifest.data
                prints = generators.fingerprints()
            attempt.agree(exchange, checkpoint=data)
            with attempt.catch():
                reader.verify(engine.rank, engine.world_size)
            first_prints = attempt.share(exchange, prints)[0]
            with attempt.catch():
                reader.index()
                job.read_small_values({name for name, _ in prints.items() & first_prints.items()})
            attempt.share(exchange)

        job.warn_of_lost_values()
        attempt = Attempt(f"finish loading {path}, so the model is only partly restored")
        with attempt.catch():
            restoring.restore_module_state(contents, reader, job.own["state"])
        with engine.at_rest("load"):
            attempt.share(exchange)
            with attempt.catch():
                job.restore()
            attempt.share(exchange)
    return job.extra


class _Load:
    """Sharded parameters follow rank 0's record. The rest is each rank's own, if it has one."""

    def __init__(self, folder: Path, contents: Contents, reader: Reader) -> None:
        self._contents, self._reader, self._engine = contents, reader, contents.engine
        self._matcher, mesh = Matcher(folder, contents), contents.engine.mesh
        self._same_ranks = reader.manifest.ranks == mesh.size
        self._first = reader.record(0)
        self.own = reader.record(mesh.rank) if mesh.rank and self._same_ranks else self._first
        # A checkpoint's optimizers may be left behind, and then the run is a new one.
        self._resuming = bool(contents.optimizers) or not self.own["optimizers"]
        masters = dict(self.own["parameters"])
        for name, owner in contents.parameters.items():
            if name in masters and isinstance(owner, Slot):
                masters[name] = self._first["parameters"][name]
        self._masters = masters
        self._matcher.check_model(masters, self.own["state"])
        if contents.optimizers:
            self._matcher.check_optimizers(self.own["optimizers"])

    def _states(self) -> Iterator[tuple[OptimizerStep, Slot | LocalParam, dict[str, Any]]]:
        for i, optimizer in enumerate(self._contents.optimizers):
            for name in (n for g in optimizer.param_groups for n in self._contents.names_in(g)):
                owner = self._contents.parameters[name]
                record = self._first if isinstance(owner, Slot) else self.own
                yield (
                    optimizer.optimizer_step,
                    owner,
                    record["optimizers"][i]["state"].get(name, {}),
                )

    def read_small_values(self, in_step: set[str]) -> None:
        """Do all that may still fail. ``in_step``: the generators that now equal rank 0's."""
        reader, where = self._reader, self._engine.where
        tensors = [*self._masters.values(), *self.own["state"].values()]
        for optimizer_step, owner, state in self._states():
            optimizer_step.check_state(owner.param, restoring.outline(state))
            tensors += state.values()
        for stored in filter(None, map(Stored.decode, tensors)):
            reader.require(stored)
        self._settings = [
            (group, restoring.read_to(reader, where, saved["settings"]))
            for optimizer, theirs in zip(
                self._contents.optimizers, self.own["optimizers"], strict=False
            )
            for group, saved in zip(optimizer.param_groups, theirs["groups"], strict=True)
        ]
        for group, settings in self._settings:
            self._matcher.check_settings(group, settings)
        self._generators = self._read_generators(in_step) if self._resuming else {}
        generators.check(self._generators)
        self.extra = restoring.read_to(reader, where, self.own["extra"])

    def _read_generators(self, in_step: set[str]) -> dict[str, Any]:
        rank, reader = self._engine.rank, self._reader
        if rank < reader.manifest.ranks:
            record = self.own if self._same_ranks else reader.record(rank)
            return decode(record["rng"], reader.whole)
        # A new rank that was seeded like rank 0 stays in step with it. Any other keeps its own.
        states = decode(self._first["rng"], reader.whole)
        return {name: state for name, state in states.items() if name in in_step}

    def warn_of_lost_values(self) -> None:
        parameters, saved_ranks = self._contents.parameters, self._reader.manifest.ranks
        merged = [
            name
            for name in self.own["ignored"]
            if not self._same_ranks or isinstance(parameters[name], Slot)
        ]
        if merged and saved_ranks > 1:
            warnings.warn(
                f"Each of {saved_ranks} ranks saved its own values of the ignored parameters "
                f"{', '.join(merged)}. They cannot be dealt out as before, so every rank gets "
                "rank 0's.",
                stacklevel=3,
            )

    def restore(self) -> None:
        engine, reader = self._engine, self._reader
        try:
            for name, owner in self._contents.parameters.items():
                stored = Stored.decode(self._masters[name])
                assert stored is not None
                restoring.restore_master(owner, reader, stored)
        finally:
            engine.weights_changed(engine.all_slots())
        for optimizer_step, owner, state in self._states():
            if isinstance(owner, LocalParam):
                whole = {key: decode(value, reader.whole) for key, value in state.items()}
                optimizer_step.load_whole_state(owner.param, whole)
            elif owner in self._contents.stepped:
                restoring.restore_slot_state(optimizer_step, owner, reader, state)
        for group, settings in self._settings:
            group.update(settings)
        if self._resuming:
            engine.skipped_steps = self.own["skipped_steps"]
            if engine.scale is not None and (scale := self.own["loss_scale"]) is not None:
                engine.scale.value, engine.scale.good_steps = scale["value"], scale["good_steps"]
            generators.restore(self._generators)
