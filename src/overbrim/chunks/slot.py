"""One parameter's place in its chunk."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from overbrim.distributed.group import Group
from overbrim.memory.arrays import shifted

if TYPE_CHECKING:
    from overbrim.chunks.chunk import Chunk


@dataclass(eq=False, repr=False)
class Slot:
    name: str
    param: nn.Parameter
    chunk: Chunk
    offset: int
    shape: torch.Size
    original_dtype: torch.dtype

    def __post_init__(self) -> None:
        self.numel = math.prod(self.shape)
        # The elements that this rank keeps: within the flat parameter, and within the shard.
        self.span = self.span_of(self.chunk.group.rank)
        start = max(0, self.offset - self.chunk.group.rank * self.chunk.shard_numel)
        self.piece_numel = self.span.stop - self.span.start
        self.piece = slice(start, start + self.piece_numel)

    def span_of(self, rank: int) -> slice:
        first = rank * self.chunk.shard_numel - self.offset
        return slice(*(min(max(n, 0), self.numel) for n in (first, first + self.chunk.shard_numel)))

    def in_shard(self, part: slice) -> slice:
        """Return where a range of the flat parameter, within this rank's span, is stored."""
        return shifted(part, self.piece.start - self.span.start)

    def within(self, whole_chunk: Tensor) -> Tensor:
        return whole_chunk[self.offset : self.offset + self.numel].view(self.shape)

    def cut(self, whole: Tensor) -> Tensor:
        """Return this rank's piece of a tensor shaped like the parameter."""
        return whole.reshape(-1)[self.span]

    def assemble(self, piece: Tensor, where: torch.device) -> Tensor:
        """Join every rank's piece into a new tensor shaped like the parameter. Collective."""
        group: Group = self.chunk.group
        whole = torch.empty(self.numel, dtype=piece.dtype, device=where)
        whole[self.span] = piece
        for rank in range(group.size):
            group.broadcast(whole[self.span_of(rank)], rank)
        return whole.view(self.shape)
