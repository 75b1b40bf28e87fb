"""How the ranks of a background save agree to commit it.

They exchange results through files in the staging folder, since training has the process groups.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from overbrim.checkpoints.collective_errors import RankResult
from overbrim.distributed.mesh import name_ranks
from overbrim.errors import CheckpointError, RankFailure

_ROUNDS = 2
_MAX_PAUSE_SECONDS = 0.1
_UNWRITTEN = RankResult(
    "A rank could not write its part: the disk is full.", CheckpointError.__name__
)

ProcessId = tuple[str, int, float]


def process_id() -> ProcessId:
    return socket.gethostname(), os.getpid(), psutil.Process().create_time()


def _visible(peer: ProcessId) -> psutil.Process | None:
    """Return a peer's process if it runs on this machine, where its death can be seen."""
    host, pid, created_at = peer
    with suppress(psutil.Error):
        if (
            host == socket.gethostname()
            and (process := psutil.Process(pid)).create_time() == created_at
        ):
            return process
    return None


def _ended(process: psutil.Process | None) -> bool:
    try:
        return process is not None and (
            not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        )
    except psutil.NoSuchProcess:
        return True


class CommitProtocol:
    """An all-gather through files, for two rounds: "my files are written", then "committed".

    Made by the thread that calls ``save``, and from then on used only by the writer thread. A
    rank's result appears by a rename, so the others never read half of one.
    """

    def __init__(self, data: Path, rank: int, peers: Sequence[ProcessId], seconds: float) -> None:
        """A rank may stay silent for as long as the files in ``data`` grow, plus ``seconds``."""
        self._data, self._rank, self._seconds = data, rank, seconds
        self._folder = folder = data.parents[1]  # the staging folder
        self._peers = [_visible(peer) for peer in peers]
        self._round, self._gave_up = 0, False
        # Made now, so that on a full disk a rename can still report the failure.
        for name in (*range(_ROUNDS), "here"):
            (folder / f"{name}-{rank}").touch()

    def exchange(self, result: RankResult) -> list[RankResult]:
        draft = self._folder / f"{self._round}-{self._rank}"
        stems = [f"{self._round}-{rank}" for rank in range(len(self._peers))]
        self._round += 1
        if result == RankResult():  # Success must be reported without needing disk space.
            draft.rename(draft.with_suffix(".ok"))
        else:
            with suppress(OSError):
                draft.write_text(json.dumps(result))
            draft.rename(draft.with_suffix(".json"))
        if late := self._wait(lambda r, names: {f"{stems[r]}.ok", f"{stems[r]}.json"} & names):
            raise RankFailure(
                f"A background save gave up on {name_ranks(late)}, which ended or wrote nothing "
                f"for {self._seconds:g} s. If the disk is only slow, raise Config.timeout."
            )
        return [_read(self._folder / stem) for stem in stems]

    def leave(self) -> None:
        """Rank 0 leaves last, since it removes the folder."""
        with suppress(OSError):
            (self._folder / f"here-{self._rank}").unlink()
            if self._rank == 0 and not self._gave_up:
                self._wait(lambda rank, names: f"here-{rank}" not in names)

    def _wait(self, done: Callable[[int, set[str]], object]) -> list[int]:
        """Return the ranks that never got there."""
        progress, progress_at, pause = -1, time.monotonic(), 0.001
        while True:
            ended = [_ended(peer) for peer in self._peers]  # First, as it may report and then end.
            names = set(os.listdir(self._folder))
            late = [rank for rank in range(len(self._peers)) if not done(rank, names)]
            if (written := self._written_bytes()) != progress:
                progress, progress_at = written, time.monotonic()
            expired = time.monotonic() - progress_at > self._seconds
            if not late or expired or any(ended[rank] for rank in late):
                self._gave_up = bool(late)
                return late if expired else [rank for rank in late if ended[rank]]
            time.sleep(pause := min(2 * pause, _MAX_PAUSE_SECONDS))

    def _written_bytes(self) -> int:
        try:
            return sum(path.stat().st_size for path in self._data.iterdir())
        except OSError:  # It was committed or discarded.
            return 0


def _read(stem: Path) -> RankResult:
    if stem.with_suffix(".ok").exists():
        return RankResult()
    try:
        return RankResult(*json.loads(stem.with_suffix(".json").read_text()))
    except ValueError:
        return _UNWRITTEN
