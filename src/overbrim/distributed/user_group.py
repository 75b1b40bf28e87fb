"""Flat shards of single tensors, on one of the user's own process groups."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class UserGroup:
    """``None`` is the default group, or this process alone if there is none."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, started = group, dist.is_initialized()
        self.rank, self.size = (
            (dist.get_rank(group), dist.get_world_size(group)) if started else (0, 1)
        )
        self._backends = dist.get_backend_config(group) if started else ""

    def carrier(self, tensor: Tensor) -> torch.device:
        """Return the device on which the group can send this tensor."""
        if self.size == 1 or f"{tensor.device.type}:" in self._backends:
            return tensor.device
        return torch.device("cpu" if "cpu:" in self._backends else "cuda")

    def shard(self, whole: Tensor) -> Tensor:
        """Return a copy of this rank's ceil(n / ranks) elements, padded with zeros."""
        numel = -(-whole.numel() // self.size)
        mine = whole.detach().reshape(-1)[self.rank * numel : (self.rank + 1) * numel]
        return torch.cat([mine, mine.new_zeros(numel - len(mine))])

    def gather(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """Join each tensor with the other ranks', flat, in one collective whatever the dtypes."""
        if not shards:
            return []
        where = self.carrier(shards[0])
        parts = [_bytes(shard).to(where) for shard in shards]
        mine = parts[0] if len(parts) == 1 else torch.cat(parts)
        rows = mine.expand(self.size, len(mine)).clone(memory_format=torch.contiguous_format)
        if self.size > 1 and len(mine):
            dist.all_gather(list(rows), mine, self.group)
        wholes = []
        for shard, block in zip(shards, rows.split([len(part) for part in parts], 1), strict=True):
            # Each gets memory of its own, so that it is freed on its own.
            wholes.append(shard.new_empty(self.size * shard.numel()))
            _bytes(wholes[-1]).view(block.shape).copy_(block)
        return wholes

    def mean_shard(self, whole: Tensor, dtype: torch.dtype) -> Tensor:
        """Return this rank's shard of the mean over the ranks, summed in ``dtype``."""
        numel, where = -(-whole.numel() // self.size), self.carrier(whole)
        rows = torch.zeros(self.size, numel, dtype=dtype, device=where)
        rows.view(-1)[: whole.numel()] = whole.detach().reshape(-1)
        if self.size > 1 and rows.is_cuda and "cuda:nccl" in self._backends:
            mine = torch.empty_like(rows[0])
            dist.reduce_scatter(mine, list(rows), group=self.group)
        else:
            mine = self.total(rows)[self.rank]
        return (mine / self.size).to(whole.device)

    def total(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks. ``tensor`` may be overwritten."""
        if self.size == 1:
            return tensor
        dist.all_reduce(sent := tensor.to(self.carrier(tensor)), group=self.group)
        return sent.to(tensor.device)

    def any(self, flag: bool) -> bool:
        return bool(self.total(torch.tensor([int(flag)], device="cpu")))

    def first(self, tensor: Tensor) -> Tensor:
        """Return a copy of the first rank's tensor."""
        sent = tensor.detach().to(
            self.carrier(tensor), copy=True, memory_format=torch.contiguous_format
        )
        if self.size > 1 and sent.numel():
            dist.broadcast(_bytes(sent), group=self.group, group_src=0)
        return sent.to(tensor.device)


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)
