"""The little that the command's ranks must settle among themselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from overbrim.distributed.launch import choose_device, join_launched_ranks
from overbrim.errors import OverbrimError

Result = TypeVar("Result")


class _StillWorking:
    pass


class Ranks:
    def __init__(self, timeout_seconds: float) -> None:
        self.device = choose_device(nn.Module())
        join_launched_ranks(self.device, timeout_seconds)
        self.index = dist.get_rank() if dist.is_initialized() else 0
        self.count = dist.get_world_size() if dist.is_initialized() else 1

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.count > 1:
            dist.all_reduce(totals)
        return totals.tolist()

    def on_first_rank(self, function: Callable[[], Result]) -> Result:
        """Run ``function`` on rank 0, and give every rank its result or its refusal."""
        answer: list[Any] = [None]
        if self.index == 0:
            try:
                answer = [function()]
            except OverbrimError as error:
                answer = [error]
        self._broadcast(answer)
        while isinstance(answer[0], _StillWorking):
            self._broadcast(answer)
        if isinstance(answer[0], OverbrimError):
            raise answer[0]
        return answer[0]

    def keep_waiting(self) -> None:
        """Called inside ``on_first_rank``, so that long work does not time the other ranks out."""
        self._broadcast([_StillWorking()])

    def scatter(self, function: Callable[[], list[Result]]) -> Result:
        """Run ``function`` on rank 0, and give each rank its own item of the result."""
        if self.count == 1:
            return function()[0]
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, function() if self.index == 0 else None, src=0)
        return mine[0]

    def _broadcast(self, box: list[Any]) -> None:
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
