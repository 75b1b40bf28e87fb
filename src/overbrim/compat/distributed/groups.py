"""The user's own process groups: ``Group``'s collectives on one, and ``ProcessGroup``'s grid."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from overbrim.distributed.group import Group
from overbrim.distributed.launch import count_ranks
from overbrim.errors import InvalidInput


class UserGroup(Group):
    """A ``Group`` for collectives that must keep their order with the user's own.

    ``None`` is the default group, or this process alone if there is none. It owns no connection,
    and no state that changes. Collectives run on the caller's thread and stream.
    """

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group, self._backends = process_group, ""
        if dist.is_initialized():
            super().__init__(dist.get_rank(process_group), dist.get_world_size(process_group))
            self._backends = dist.get_backend_config(process_group)
        else:
            super().__init__()

    def __reduce__(self) -> tuple[type[UserGroup], tuple[dist.ProcessGroup | None]]:
        """Programs pickle the models that hold one, and ``Group`` holds a lambda."""
        return UserGroup, (self.process_group,)

    def collective_device(self, tensor: Tensor) -> torch.device:
        """Return the device on which the group's back ends can send this tensor."""
        if self.size == 1 or f"{tensor.device.type}:" in self._backends:
            return tensor.device
        return torch.device("cpu" if "cpu:" in self._backends else "cuda")

    def all_gather(self, whole: Tensor) -> None:
        if self.size > 1:
            with self._staged(as_bytes(whole)) as staged:
                parts = list(staged.view(self.size, -1))
                dist.all_gather(parts, self.part(staged).clone(), self.process_group)

    def all_reduce(self, tensor: Tensor) -> None:
        if self.size > 1:
            with self._staged(tensor) as staged:
                dist.all_reduce(staged, group=self.process_group)

    def reduce_scatter(self, whole: Tensor) -> None:
        on_gpu = self.collective_device(whole).type == "cuda"
        if self.size > 1 and on_gpu and "cuda:nccl" in self._backends:
            parts = list(whole.to(self.collective_device(whole)).view(self.size, -1))
            dist.reduce_scatter(mine := torch.empty_like(parts[0]), parts, group=self.process_group)
            self.part(whole).copy_(mine)
        else:
            self.all_reduce(whole)

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        if self.size > 1 and tensor.numel():
            with self._staged(as_bytes(tensor)) as staged:
                dist.broadcast(staged, group=self.process_group, group_src=root)

    def any(self, flag: bool) -> bool:
        """Return whether the flag is set on any rank. Collective."""
        self.all_reduce(count := torch.tensor([int(flag)], device="cpu"))
        return bool(count)

    @contextmanager
    def _staged(self, tensor: Tensor) -> Iterator[Tensor]:
        staged = tensor.to(self.collective_device(tensor))
        yield staged
        if staged is not tensor:
            tensor.copy_(staged)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes, flat. They are a view if it is contiguous."""
    flat = tensor.detach().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def launched_group(process_group: dist.ProcessGroup | None = None) -> UserGroup:
    """Before a launcher's ranks have joined, each would take itself for the only one."""
    if not dist.is_initialized() and count_ranks() > 1:
        raise InvalidInput("The ranks have not joined. Call colossalai.launch_from_torch() first.")
    return UserGroup(process_group)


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
