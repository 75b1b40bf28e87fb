"""Shard strategies. They work in place, and a second call changes nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch.distributed as dist

from overbrim.compat.distributed.user_group import UserGroup
from overbrim.compat.legacy_zero import flat_shards
from overbrim.compat.legacy_zero.tensors import ShardedTensor

_ProcessGroup = dist.ProcessGroup | None


class BaseShardStrategy(ABC):
    """Subclass it to say how ``tensors`` are sharded over ``process_group``, and gathered."""

    @abstractmethod
    def shard(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        """Replace each whole payload with this rank's shard, and set ``is_sharded``."""

    @abstractmethod
    def gather(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        """Replace each shard with the whole tensor, and clear ``is_sharded``. Collective."""


class TensorShardStrategy(BaseShardStrategy):
    """Flat shards of ceil(n / ranks) elements, gathered in one collective for each tensor.

    ``process_group`` defaults to each tensor's own.

        strategy = TensorShardStrategy()
        strategy.shard(tensors)
        strategy.gather(tensors)
    """

    def shard(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        for tensor in tensors:
            if not tensor.is_sharded:
                group = UserGroup(process_group or tensor.process_group)
                tensor.reset_payload(flat_shards.shard_of(tensor.payload, group))
                tensor.is_sharded = True

    def gather(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        for tensor in tensors:
            if tensor.is_sharded:
                _gather([tensor], process_group or tensor.process_group)


class BucketTensorShardStrategy(TensorShardStrategy):
    """The same shards, gathered in one collective for each list."""

    def gather(self, tensors: Iterable[ShardedTensor], process_group: _ProcessGroup = None) -> None:
        buckets: dict[_ProcessGroup, list[ShardedTensor]] = {}
        for tensor in dict.fromkeys(tensors):
            if tensor.is_sharded:
                buckets.setdefault(process_group or tensor.process_group, []).append(tensor)
        for group, bucket in buckets.items():
            _gather(bucket, group)


def _gather(tensors: Sequence[ShardedTensor], group: _ProcessGroup) -> None:
    wholes = flat_shards.all_gather([tensor.payload for tensor in tensors], UserGroup(group))
    for tensor, whole in zip(tensors, wholes, strict=True):
        tensor.reset_payload(whole[: tensor.origin_numel].view(tensor.origin_shape))
        tensor.is_sharded = False
