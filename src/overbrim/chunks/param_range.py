"""Where one parameter lies in a flat, sharded chunk."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from overbrim.distributed.group import Group
from overbrim.memory.arrays import shifted


class ParamRange:
    """A parameter's elements in a chunk that ``group`` cuts into equal shards."""

    def __init__(self, offset: int, shape: torch.Size, group: Group, shard_numel: int) -> None:
        self.offset, self.shape, self.numel = offset, shape, math.prod(shape)
        self.in_chunk = slice(offset, offset + self.numel)
        self.shard_over(group, shard_numel)

    def shard_over(self, group: Group, shard_numel: int) -> None:
        """Work out this rank's elements. It is called again only when a whole chunk is unfrozen."""
        self._group, self._shard_numel = group, shard_numel
        # The elements that this rank keeps: ``span`` in the flat parameter, ``piece`` in the shard.
        self.span = self.span_of(group.rank)
        start = max(0, self.offset - group.rank * shard_numel)
        self.piece_numel = self.span.stop - self.span.start
        self.piece = slice(start, start + self.piece_numel)

    def span_of(self, rank: int) -> slice:
        """Return the range of the flat parameter that ``rank`` stores, which may be empty."""
        first = rank * self._shard_numel - self.offset
        return slice(*(min(max(n, 0), self.numel) for n in (first, first + self._shard_numel)))

    def in_shard(self, part: slice) -> slice:
        """Return where a range of the flat parameter, within this rank's span, is stored."""
        return shifted(part, self.piece.start - self.span.start)

    def within(self, whole_chunk: Tensor) -> Tensor:
        """Return the parameter's view of a flat, unsharded chunk."""
        return whole_chunk[self.in_chunk].view(self.shape)

    def cut(self, whole: Tensor) -> Tensor:
        """Return this rank's piece of a tensor shaped like the parameter."""
        return whole.reshape(-1)[self.span]

    def assemble(self, piece: Tensor, where: torch.device) -> Tensor:
        """Join every rank's piece into a new tensor shaped like the parameter. Collective."""
        group = self._group
        whole = torch.empty(self.numel, dtype=piece.dtype, device=where)
        whole[self.span] = piece
        for rank in range(group.size):
            group.broadcast(whole[self.span_of(rank)], rank)
        return whole.view(self.shape)
