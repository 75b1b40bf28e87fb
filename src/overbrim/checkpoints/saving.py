"""``save``: every rank writes what it holds, and rank 0 commits."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, overload

from torch import nn

from overbrim.checkpoints import background, commit_protocol, manifest, writer
from overbrim.checkpoints.arguments import NamedState, Optimizers, PathLike, as_folder
from overbrim.checkpoints.background import PendingSave
from overbrim.checkpoints.collective_errors import DeferredError, alone
from overbrim.checkpoints.rank_metadata import RankMetadata
from overbrim.checkpoints.restoring import refuse_partly_loaded
from overbrim.checkpoints.staging import Staging
from overbrim.engine import Engine, engine_of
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
    """Write all that resuming needs to a folder, atomically. Call it on every rank.

    That is the master weights, buffers, optimizer state and settings, the loss scale and the
    random generators. Gradients are not saved, so call it between steps. Of quantized weights it
    keeps only a digest.

    Args:
        path: A folder that all ranks see. A checkpoint already there is replaced only once the
            new one is complete.
        model: A prepared model.
        optimizer: Its prepared optimizer, a list of them, or None to save the model alone.
        extra: What ``load`` will return: None, numbers, strings, bytes, tensors, numpy arrays,
            and lists, tuples, sets and dicts of these. Nothing is pickled.
        wait: If False, copy the state to host memory, as far as the budget allows, and write
            that copy in the background.

    Returns:
        None, or with ``wait=False`` a ``PendingSave``, whose ``result()`` waits for the commit.

    Raises:
        InvalidInput: The model or an optimizer is not prepared, ``path`` is not a folder,
            ``extra`` holds another type, or the ranks' arguments differ.
        CheckpointError: Some rank cannot write, the optimizer has state that a checkpoint cannot
            hold, or an earlier background save failed unnoticed.
        RankFailure: Another rank died, or did not make the call.

    Example::

        overbrim.save("run/latest", model, optimizer, extra={"step": step})
    """
    engine = engine_of(model, "save")
    deferred = DeferredError(f"save to {path}", engine.exchange_objects)
    folder, count = Path(), 0
    with deferred.catch():
        background.wait_for_saves()
        refuse_partly_loaded(engine)
        folder, named = as_folder(path, "save"), NamedState(model, optimizer, engine, "save")
        metadata, count = RankMetadata(named, extra), len(named.optimizers)
    with engine.at_rest("save"), ExitStack() as on_failure:
        deferred.require_same(path=str(folder), optimizers=count, wait=bool(wait))
        operation = _SaveOperation(deferred, folder, engine)
        on_failure.callback(operation.abandon)
        operation.open_files(metadata)
        if wait:
            operation.finish()
            pending = None
        else:
            operation.snapshot()
            pending = PendingSave(folder, operation.finish_in_background)
        on_failure.pop_all()
        return pending


class _SaveOperation:
    """One call of ``save`` on one rank. Only rank 0 has the staging folder.

    The caller runs ``open_files`` and then ``finish`` or ``snapshot``, with the engine at rest.
    After ``snapshot`` only the writer thread uses this object, and it runs no collective.
    """

    def __init__(self, deferred: DeferredError, folder: Path, engine: Engine) -> None:
        self._deferred, self._folder, self._engine = deferred, folder, engine
        self._staging: Staging | None = None
        self._writer = writer.Writer()
        self._protocol: commit_protocol.CommitProtocol | None = None

    def open_files(self, metadata: RankMetadata) -> None:
        deferred, data = self._deferred, None
        with deferred.catch():
            metadata.add_stored_state()
            if self._engine.rank == 0:
                manifest.remove_orphans(self._folder)
                self._staging = Staging(self._folder)
                data = self._staging.new / manifest.data_name(self._staging.token)
                data.mkdir()
        self._data: Path = deferred.gather_or_raise(data)[0]
        with deferred.together():
            if not self._data.is_dir():
                raise CheckpointError(
                    f"Rank {self._engine.rank} cannot see the folder that rank 0 made for "
                    f"{self._folder}. Save to a file system that all ranks share."
                )
            parts = metadata.encoder.parts.values()
            self._writer.open(self._data, self._engine.rank, metadata.fields, parts)

    def snapshot(self) -> None:
        deferred, engine = self._deferred, self._engine
        reserve_bytes = 0
        if engine.world_size > 1:
            # An in-place edit of weights needs this memory, and must not fail for a save's sake.
            reserve_bytes = engine.whole_weights_bytes()
            peers = engine.exchange_objects(commit_protocol.process_id())
            with deferred.catch():
                self._protocol = commit_protocol.CommitProtocol(
                    self._data, engine.rank, peers, engine.mesh.timeout_seconds
                )
        if deferred.error is None:
            with deferred.catch():
                self._writer.snapshot(engine.host_ledger, reserve_bytes)
        deferred.gather_or_raise()

    def finish(self) -> None:
        deferred, mine = self._deferred, None
        with deferred.catch():
            mine = self._writer.finish()
        if mine is None:
            self._writer.discard()
        written = deferred.gather_or_raise(mine)
        if self._staging is not None:
            with deferred.catch():
                listing = manifest.Manifest(
                    data=self._data.name,
                    ranks=len(written),
                    block_bytes=writer.CHECKSUM_BYTES,
                    files={name: info for files in written for name, info in files.items()},
                )
                manifest.commit(self._staging, listing)
            if self._protocol is None:  # So that no rank returns to find it still there.
                self._staging.close()
        deferred.gather_or_raise()

    def finish_in_background(self) -> None:
        self._deferred.exchange = self._protocol.exchange if self._protocol else alone
        try:
            self.finish()
        except OSError as error:
            raise self._deferred.explain(error) from error
        finally:
            if self._protocol is not None:
                self._protocol.leave()
            if self._staging is not None:
                self._staging.close()

    def abandon(self) -> None:
        self._writer.discard()
        if self._staging is not None:
            self._staging.close()
