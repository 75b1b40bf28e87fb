"""``save``: every rank writes what it holds, and rank 0 commits."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, overload

from torch import nn

from overbrim.checkpoints import background, commit_protocol, manifest, writer
from overbrim.checkpoints.arguments import Optimizers, PathLike, as_folder
from overbrim.checkpoints.background import PendingSave
from overbrim.checkpoints.collective_errors import Attempt, Exchange
from overbrim.checkpoints.contents import Contents
from overbrim.checkpoints.record import Record
from overbrim.checkpoints.staging import Staging
from overbrim.distributed.mesh import Mesh
from overbrim.engine.engine import Engine
from overbrim.engine.init.prepare import engine_of
from overbrim.errors import CheckpointError


@overload
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    wait: Literal[False],
) -> PendingSave: ...
@overload
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    wait: bool = True,
) -> PendingSave | None: ...
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    wait: bool = True,
) -> PendingSave | None:
    """Write all that resuming needs to the folder ``path``, atomically. Collective.

    ``extra`` is what ``load`` will return. With ``wait=False`` training may go on at once; call
    ``result()`` on the returned object to know that the checkpoint is committed.
    """
    engine = engine_of(model, "save")
    attempt, exchange = Attempt(f"save to {path}"), engine.exchange_objects
    folder, count = Path(), 0
    with attempt.catch():
        background.settle()
        folder, contents = as_folder(path, "save"), Contents(model, optimizer, engine, "save")
        record, count = Record(contents, extra), len(contents.optimizers)
    with engine.at_rest("save"), ExitStack() as on_failure:
        attempt.agree(exchange, path=str(folder), optimizers=count, wait=bool(wait))
        job = _Save(attempt, folder, engine.mesh)
        on_failure.callback(job.abandon)
        job.begin(record)
        if wait:
            job.finish(exchange)
            pending = None
        else:
            job.snapshot(engine)
            pending = PendingSave(folder, job.finish_in_background)
        on_failure.pop_all()
        return pending


class _Save:
    def __init__(self, attempt: Attempt, folder: Path, mesh: Mesh) -> None:
        self._attempt, self._folder, self._mesh = attempt, folder, mesh
        self._staging: Staging | None = None
        self._writer: writer.Writer | None = None
        self._mailbox: commit_protocol.CommitProtocol | None = None

    def begin(self, record: Record) -> None:
        attempt, exchange, data = self._attempt, self._mesh.world.exchange_objects, None
        with attempt.catch():
            record.add_stored_state()
            parts = record.encoder.parts.values()
            self._writer = writer.Writer(self._mesh.rank, record.fields, parts)
            if self._mesh.rank == 0:
                manifest.remove_orphans(self._folder)
                self._staging = Staging(self._folder)
                data = self._staging.new / manifest.data_name(self._staging.token)
                data.mkdir()
        self._data: Path = attempt.share(exchange, data)[0]
        with attempt.catch():
            if not self._data.is_dir():
                raise CheckpointError(
                    f"Rank {self._mesh.rank} cannot see the folder that rank 0 made for "
                    f"{self._folder}. Save to a file system that all ranks share."
                )
            assert self._writer is not None
            self._writer.open(self._data)
        attempt.share(exchange)

    def snapshot(self, engine: Engine) -> None:
        assert self._writer is not None
        attempt, mesh = self._attempt, self._mesh
        reserve_bytes = 0
        if mesh.size > 1:
            # An in-place edit of weights needs this room, and must not fail for a save's sake.
            reserve_bytes = sum(chunk.nbytes for chunk in engine.chunks)
            peers = mesh.world.exchange_objects(commit_protocol.identity())
            with attempt.catch():
                self._mailbox = commit_protocol.CommitProtocol(
                    self._data.parents[1], self._data, mesh.rank, peers, mesh.timeout_seconds
                )
        if attempt.error is None:
            with attempt.catch():
                self._writer.snapshot(engine.host_ledger, reserve_bytes)
        attempt.share(mesh.world.exchange_objects)

    def finish(self, exchange: Exchange) -> None:
        assert self._writer is not None
        attempt, mine = self._attempt, None
        with attempt.catch():
            mine = self._writer.finish()
        if mine is None:
            self._writer.discard()
        written = attempt.share(exchange, mine)
        if self._staging is not None:
            with attempt.catch():
                listing = manifest.Manifest(
                    data=self._data.name,
                    ranks=len(written),
                    block_bytes=writer.CHECKSUM_BYTES,
                    files={name: facts for files in written for name, facts in files.items()},
                )
                manifest.commit(self._staging, listing)
            if self._mailbox is None:  # So that no rank returns to find it still there.
                self._staging.close()
        attempt.share(exchange)

    def finish_in_background(self) -> None:
        try:
            self.finish(self._mailbox.exchange if self._mailbox else lambda note: [note])
        except OSError as error:
            raise self._attempt.explain(error) from error
        finally:
            if self._mailbox is not None:
                self._mailbox.leave()
            if self._staging is not None:
                self._staging.close()

    def abandon(self) -> None:
        if self._writer is not None:
            self._writer.discard()
        if self._staging is not None:
            self._staging.close()
