"""Flat shards, and the strategies that make them in place. A second call changes nothing.

A tensor's shard is ceil(n / ranks) flat elements, padded with zeros. Programs read these as
``payload`` and ``.grad``. The engine cuts a whole chunk into shards, so a rank may hold all of one
parameter and none of the next: its pieces cannot serve here.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from overbrim.compat.distributed.groups import UserGroup, as_bytes
from overbrim.compat.legacy_zero.tensors import ShardedTensor
from overbrim.compat.options import later_keywords
from overbrim.distributed.group import Group


def _shard_numel(whole: Tensor, group: Group) -> int:
    return -(-whole.numel() // group.size)


def shard_of(whole: Tensor, group: Group) -> Tensor:
    """Return a copy of this rank's shard."""
    numel = _shard_numel(whole, group)
    mine = whole.detach().reshape(-1)[group.rank * numel : (group.rank + 1) * numel]
    return torch.cat([mine, mine.new_zeros(numel - len(mine))])


def all_gather(shards: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Return each whole tensor, flat and padded, in one collective whatever the dtypes."""
    parts = [as_bytes(shard).to(shards[0].device) for shard in shards]
    rows = group.exchange(parts[0] if len(parts) == 1 else torch.cat(parts))
    wholes = []
    for shard, block in zip(shards, rows.split([len(part) for part in parts], 1), strict=True):
        # Each gets memory of its own, so that it is freed on its own.
        wholes.append(shard.new_empty(group.size * shard.numel()))
        as_bytes(wholes[-1]).view(block.shape).copy_(block)
    return wholes


def reduce_scatter_mean(whole: Tensor, group: Group) -> Tensor:
    """Return this rank's shard of the mean over the ranks, summed in fp32 or wider."""
    dtype = torch.promote_types(whole.dtype, torch.float32)
    padded = whole.new_zeros(group.size * _shard_numel(whole, group), dtype=dtype)
    if not whole.numel():
        return padded
    padded[: whole.numel()] = whole.detach().reshape(-1)
    group.reduce_scatter(padded)
    return group.part(padded) / group.size


_ProcessGroup = dist.ProcessGroup | None


class BaseShardStrategy(ABC):
    """Subclass it to say how ``tensors`` are sharded over ``process_group``, and gathered."""

    @abstractmethod
    @later_keywords(tensor_list="tensors")
    def shard(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        """Replace each whole payload with this rank's shard, and set ``is_sharded``."""

    @abstractmethod
    @later_keywords(tensor_list="tensors")
    def gather(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        """Replace each shard with the whole tensor, and clear ``is_sharded``. Collective."""


class TensorShardStrategy(BaseShardStrategy):
    """Flat shards of ceil(n / ranks) elements, gathered in one collective for each tensor.

    ``process_group`` defaults to each tensor's own.

        strategy = TensorShardStrategy()
        strategy.shard(tensors)
        strategy.gather(tensors)
    """

    @later_keywords(tensor_list="tensors")
    def shard(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        for tensor in tensors:
            if not tensor.is_sharded:
                group = UserGroup(process_group or tensor.process_group)
                tensor.reset_payload(shard_of(tensor.payload, group))
                tensor.is_sharded = True

    @later_keywords(tensor_list="tensors")
    def gather(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        for tensor in tensors:
            if tensor.is_sharded:
                _gather([tensor], process_group or tensor.process_group)


class BucketTensorShardStrategy(TensorShardStrategy):
    """The same shards, gathered in one collective for each list."""

    @later_keywords(tensor_list="tensors")
    def gather(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        buckets: dict[_ProcessGroup, list[ShardedTensor]] = {}
        for tensor in dict.fromkeys(tensors):
            if tensor.is_sharded:
                buckets.setdefault(process_group or tensor.process_group, []).append(tensor)
        for group, bucket in buckets.items():
            _gather(bucket, group)


def _gather(tensors: Sequence[ShardedTensor], group: _ProcessGroup) -> None:
    wholes = all_gather([tensor.payload for tensor in tensors], UserGroup(group))
    for tensor, whole in zip(tensors, wholes, strict=True):
        tensor.reset_payload(whole[: tensor.origin_numel].view(tensor.origin_shape))
        tensor.is_sharded = False
