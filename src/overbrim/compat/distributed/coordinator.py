"""``DistCoordinator``: who this rank is, and how ranks take turns."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch.distributed as dist

from overbrim.compat.distributed.user_group import UserGroup
from overbrim.distributed.launch import count_ranks
from overbrim.errors import InvalidInput

_Group = dist.ProcessGroup | None


def launched_group(process_group: _Group = None) -> UserGroup:
    """Before a launcher's ranks have joined, each would take itself for the only one."""
    if not dist.is_initialized() and count_ranks() > 1:
        raise InvalidInput("The ranks have not joined. Call colossalai.launch_from_torch() first.")
    return UserGroup(process_group)


class OnAllRanks:
    """Gives a class this process's ``rank`` and the ``world_size``."""

    @property
    def rank(self) -> int:
        return launched_group().rank

    @property
    def world_size(self) -> int:
        return launched_group().size


class DistCoordinator(OnAllRanks):
    """The one object that tells a rank its place. ``process_group=None`` means all ranks.

    Under a launcher of several ranks, a use before ``launch`` raises ``InvalidInput``.

        coordinator = DistCoordinator()
        with coordinator.priority_execution():
            dataset = download()
    """

    launched_local_rank: ClassVar[int | None] = None
    _shared: ClassVar[DistCoordinator | None] = None

    def __new__(cls) -> DistCoordinator:
        if vars(cls).get("_shared") is None:
            cls._shared = super().__new__(cls)
        assert cls._shared is not None
        return cls._shared

    @property
    def local_rank(self) -> int:
        launched = self.launched_local_rank
        return int(os.environ.get("LOCAL_RANK", self.rank)) if launched is None else launched

    _rank, _world_size, _local_rank = OnAllRanks.rank, OnAllRanks.world_size, local_rank

    def is_master(self, process_group: _Group = None) -> bool:
        return launched_group(process_group).rank == 0

    def is_node_master(self) -> bool:
        return self.local_rank == 0

    def is_last_process(self, process_group: _Group = None) -> bool:
        group = launched_group(process_group)
        return group.rank == group.size - 1

    def print_on_master(self, msg: object, process_group: _Group = None) -> None:
        if self.is_master(process_group):
            print(msg, flush=True)

    def print_on_node_master(self, msg: object) -> None:
        if self.is_node_master():
            print(msg, flush=True)

    def block_all(self, process_group: _Group = None) -> None:
        """Wait until every rank of the group is here."""
        if launched_group(process_group).size > 1:
            dist.barrier(process_group)

    def destroy(self, process_group: _Group = None) -> None:
        dist.destroy_process_group(process_group)

    @contextmanager
    def priority_execution(
        self, executor_rank: int = 0, process_group: _Group = None
    ) -> Iterator[None]:
        """Run the block on ``executor_rank`` first, and then on the others."""
        first = launched_group(process_group).rank == executor_rank
        if not first:
            self.block_all(process_group)
        yield
        if first:
            self.block_all(process_group)

    def on_master_only(self, process_group: _Group = None) -> Callable[..., Any]:
        """Return a decorator. On the other ranks, the function does nothing and returns None."""

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def run(*args: Any, **kwargs: Any) -> Any:
                return function(*args, **kwargs) if self.is_master(process_group) else None

            return run

        return decorate
