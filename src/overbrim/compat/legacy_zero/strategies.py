"""Shard strategies. They work in place, and a second call changes nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch.distributed as dist

from overbrim.compat.legacy_zero.tensors import ShardedTensor
from overbrim.distributed.user_group import UserGroup

_Group = dist.ProcessGroup | None


class BaseShardStrategy(ABC):
    @abstractmethod
    def shard(self, tensors: Iterable[ShardedTensor], process_group: _Group = None) -> None: ...

    @abstractmethod
    def gather(self, tensors: Iterable[ShardedTensor], process_group: _Group = None) -> None: ...


class TensorShardStrategy(BaseShardStrategy):
    """One collective for each tensor."""

    def shard(self, tensors: Iterable[ShardedTensor], process_group: _Group = None) -> None:
        for tensor in tensors:
            if not tensor.is_sharded:
                peers = UserGroup(process_group or tensor.process_group)
                tensor.reset_payload(peers.shard(tensor.payload))
                tensor.is_sharded = True

    def gather(self, tensors: Iterable[ShardedTensor], process_group: _Group = None) -> None:
        for tensor in tensors:
            if tensor.is_sharded:
                _gather([tensor], process_group or tensor.process_group)


class BucketTensorShardStrategy(TensorShardStrategy):
    """One collective for each list."""

    def gather(self, tensors: Iterable[ShardedTensor], process_group: _Group = None) -> None:
        buckets: dict[_Group, list[ShardedTensor]] = {}
        for tensor in dict.fromkeys(tensors):
            if tensor.is_sharded:
                buckets.setdefault(process_group or tensor.process_group, []).append(tensor)
        for group, bucket in buckets.items():
            _gather(bucket, group)


def _gather(tensors: Sequence[ShardedTensor], group: _Group) -> None:
    wholes = UserGroup(group).gather([tensor.payload for tensor in tensors])
    for tensor, whole in zip(tensors, wholes, strict=True):
        tensor.reset_payload(whole[: tensor.origin_numel].view(tensor.origin_shape))
        tensor.is_sharded = False
