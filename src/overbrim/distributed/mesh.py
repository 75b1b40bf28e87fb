"""The ranks that train one model, arranged as replicas x shards."""

from __future__ import annotations

import contextlib
import threading
import time
import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from overbrim.distributed.fresh_store import RanksAbsent, fresh_store
from overbrim.distributed.group import CollectiveError, Group
from overbrim.errors import InvalidInput, RankFailure
from overbrim.platform.forks import never_free_in_children
from overbrim.platform.torch_private import internals

_LIVENESS_SECONDS = 2.0


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


class Mesh:
    """The process groups of one prepared model.

    ``world`` has all ranks, ``shards`` those that split a chunk among them, and ``replicas`` those
    that hold the same shard. ``control`` carries the coordinator's rounds. ``rank`` is an index
    into ``members``, which lists global ranks such as this process's ``global_rank``. With
    ``alone``, this rank is the only member. No field changes after construction.
    """

    def __init__(
        self,
        device_mesh: DeviceMesh | None,
        where: torch.device,
        timeout_seconds: float,
        *,
        alone: bool = False,
    ) -> None:
        self.timeout_seconds = timeout_seconds
        me = self.global_rank = dist.get_rank() if dist.is_initialized() else 0
        world = dist.get_world_size() if dist.is_initialized() else 1
        grid = [[me] if alone else list(range(world))]
        if device_mesh is not None:
            grid = torch.atleast_2d(device_mesh.mesh).tolist()
        self.members: list[int] = [rank for row in grid for rank in row]
        if me not in self.members:
            raise InvalidInput(f"Rank {me} is not in Config.mesh, so it must not call prepare.")
        self.rank, self.size = self.members.index(me), len(self.members)
        row, column = divmod(self.rank, len(grid[0]))

        self.world = Group(self.rank, self.size)
        # Apart from ``world``, so that a rank which left a barrier early garbles no round.
        self.control = Group(self.rank, self.size)
        self.shards = self.world if len(grid) == 1 else Group(column, len(grid[0]))
        self.replicas = self.world if len(grid[0]) == 1 else Group(row, len(grid))
        self.groups = {
            self.shards: f"row{row}",
            self.replicas: f"column{column}",
            self.world: "everyone",
            self.control: "control",
        }
        never_free_in_children(self)  # gloo's destructor joins its threads.
        if self.size > 1:
            self._connect(where)

    def _connect(self, where: torch.device) -> None:
        me, prefix = self.global_rank, f"overbrim/{zlib.crc32(repr(self.members).encode())}"
        store = dist.PrefixStore(prefix, internals.default_store())
        try:
            self._store = fresh_store(store, me, self.members, self.timeout_seconds)
        except RanksAbsent as absent:
            raise RankFailure(
                f"Rank {me} timed out after {self.timeout_seconds:g} s in prepare, waiting for "
                f"{name_ranks(absent.ranks)}. Call prepare on every rank, or raise Config.timeout."
            ) from None
        nccl = where.type == "cuda" and "nccl" in dist.get_backend_config()
        for group, name in self.groups.items():
            gpu = where if nccl and group is not self.control else None
            try:
                group.connect(dist.PrefixStore(name, self._store), self.timeout_seconds, gpu)
            except CollectiveError as error:
                self.close(failed=True)
                raise RankFailure(
                    f"Rank {me} cannot connect to the others in prepare. "
                    f"NCCL_DEBUG=INFO shows more. {error}"
                ) from None

    def missing(self) -> list[int]:
        """After a broken collective, return the ranks that no longer answer."""
        others = [rank for rank in self.members if rank != self.global_rank]
        if len(others) == 1:
            return others
        answer: list[int] = []

        def ask() -> None:
            """Set this rank's key in the store, and poll for the keys of the others."""
            with contextlib.suppress(RuntimeError):
                self._store.set(f"alive/{self.global_rank}", "here")
                absent, deadline, pause = self.members, time.monotonic() + _LIVENESS_SECONDS, 0.001
                while True:
                    absent = [rank for rank in absent if not self._store.check([f"alive/{rank}"])]
                    # Keep each poll's result: the store goes away when its host rank exits.
                    answer[:] = absent
                    if not absent or time.monotonic() > deadline:
                        return
                    time.sleep(pause := min(2 * pause, 0.1))

        # In a thread, since the store may live on the very rank that hangs.
        asking = threading.Thread(target=ask, name="overbrim-liveness", daemon=True)
        asking.start()
        asking.join(_LIVENESS_SECONDS + 0.5)
        return answer

    def close(self, *, failed: bool) -> None:
        for group in self.groups:
            group.close(failed=failed)
