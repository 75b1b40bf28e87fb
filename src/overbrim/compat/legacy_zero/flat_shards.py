"""A tensor's shard: ceil(n / ranks) flat elements, padded with zeros.

Programs read these as ``payload`` and ``.grad``. The engine cuts a whole chunk into shards, so a
rank may hold all of one parameter and none of the next: its pieces cannot serve here.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from overbrim.compat.distributed.user_group import as_bytes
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
