"""``ProcessGroup``: a grid of data parallel by tensor parallel ranks."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from overbrim.errors import InvalidInput

# Programs make the same grid many times, and each torch group costs connections. A rank outside
# a group holds a placeholder for it.
_made = weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], Any]]()


def own_group(rank_lists: Sequence[Sequence[int]]) -> dist.ProcessGroup | None:
    """Make a torch group of each list of ranks, and return this rank's. Collective."""
    world, me = dist.group.WORLD, dist.get_rank()
    assert world is not None
    made = _made.setdefault(world, {})
    # Ranks outside a partial grid do not make this call, so nobody may wait for them.
    partial = sum(map(len, rank_lists)) < world.size()
    found = None
    for ranks in (tuple(sorted(ranks)) for ranks in rank_lists):
        if len(ranks) == world.size():
            return world
        if ranks not in made and (me in ranks or not partial):
            made[ranks] = dist.new_group(ranks, use_local_synchronization=partial)
        if me in ranks:
            found = made[ranks]
    return found


class ProcessGroup:
    """A grid of ``ranks`` (all by default), in which neighbours are tensor parallel. Collective.

    With no degree given, all are data parallel. Degrees that do not fill the grid, or a ``rank``
    that is not the caller's, raise ``InvalidInput``. On a rank outside the grid, so does asking for
    its position or its groups.

        grid = ProcessGroup()
        dist.all_reduce(loss, group=grid.dp_process_group())
    """

    def __init__(
        self,
        rank: int | None = None,
        ranks: Sequence[int] | None = None,
        tp_degree: int | None = None,
        dp_degree: int | None = None,
    ) -> None:
        started = dist.is_initialized()
        me, world = (dist.get_rank(), dist.get_world_size()) if started else (0, 1)
        if rank not in (None, me):
            raise InvalidInput(f"ProcessGroup(rank={rank}) was called on rank {me}. Leave it out.")
        self._rank, self._ranks = me, sorted(range(world) if ranks is None else ranks)
        size = len(self._ranks)
        self._tp = tp_degree or (size // dp_degree if dp_degree else 1)
        self._dp = dp_degree or size // self._tp
        if self._tp * self._dp != size:
            raise InvalidInput(
                f"tp_degree={tp_degree} and dp_degree={dp_degree} do not make a grid of {size} "
                "ranks. Their product must be that number."
            )
        rows = [self._ranks[start : start + self._tp] for start in range(0, size, self._tp)]
        columns = [self._ranks[start :: self._tp] for start in range(self._tp)]
        self._tp_group = own_group(rows) if started else None
        self._dp_group = own_group(columns) if started else None

    def rank(self) -> int:
        """Return this process's global rank."""
        return self._rank

    def world_size(self) -> int:
        """Return the number of ranks in the grid."""
        return len(self._ranks)

    def dp_world_size(self) -> int:
        """Return the data parallel degree."""
        return self._dp

    def tp_world_size(self) -> int:
        """Return the tensor parallel degree."""
        return self._tp

    def dp_local_rank(self) -> int:
        """Return this rank's position in its data parallel group."""
        return self._position() // self._tp

    def tp_local_rank(self) -> int:
        """Return this rank's position in its tensor parallel group."""
        return self._position() % self._tp

    def dp_process_group(self) -> dist.ProcessGroup | None:
        """Return torch's group of this rank's data parallel ranks, or None before ``launch``."""
        self._position()
        return self._dp_group

    def tp_process_group(self) -> dist.ProcessGroup | None:
        """Return torch's group of this rank's tensor parallel ranks, or None before ``launch``."""
        self._position()
        return self._tp_group

    def _position(self) -> int:
        if self._rank not in self._ranks:
            raise InvalidInput(f"Rank {self._rank} is not among this group's ranks {self._ranks}.")
        return self._ranks.index(self._rank)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessGroup) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={self._ranks}, tp_degree={self._tp}, dp_degree={self._dp})"
