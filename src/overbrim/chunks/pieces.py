"""Cut the chunk of a frozen stack of experts into pieces, which are fetched one at a time.

A piece is the same run of experts from every rank's shard, so an ordinary all-gather fetches it. It
travels and waits on the device as it is stored: a quantized one is expanded only for its matmul.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from overbrim.chunks.chunk import Chunk
from overbrim.chunks.storage_format import StorageFormat
from overbrim.memory.arrays import Array, view


class Piece(Chunk):
    """A streamed chunk with no parameters, whose shard is a range of the shard of ``whole``.

    ``experts`` numbers them within each rank's shard.
    """

    def __init__(self, index: int, whole: Chunk, experts: range) -> None:
        per_expert = whole.format.stored_numel(whole.slots[0].shape[1:].numel())
        format = StorageFormat.dense(whole.format.stored_dtype, trainable=False)
        numel = len(experts) * per_expert * whole.group.size
        super().__init__(index, numel, format, whole.group, resident=False)
        self.whole, self.experts = whole, experts
        shard: Any = _ShardRange(whole, experts.start * per_expert, experts.stop * per_expert)
        self.shard = shard
        # Room for its largest run of dequantized experts.
        quantized_numel = whole.slots[0].shape[1:].numel() * whole.quantized
        self.expanded_numel = len(experts) * quantized_numel

    def __str__(self) -> str:
        return f"a piece of {self.whole}"

    @property
    def held_once(self) -> bool:
        return False


class _ShardRange:
    """What a fetch needs of a shard. It follows the whole shard from tier to tier."""

    def __init__(self, whole: Chunk, start: int, stop: int) -> None:
        self._whole, self._part = whole, slice(start, stop)

    @property
    def weights(self) -> Array:
        return view(self._whole.shard.weights, self._part)

    @property
    def updates(self) -> Any:
        return self._whole.shard.updates

    def updated(self) -> bool:
        return self._whole.shard.updated()

    def wait_for_weights(self) -> None:
        self._whole.shard.wait_for_weights()


def cut_stacks(chunks: Sequence[Chunk], piece_experts: Sequence[int]) -> dict[Chunk, list[Piece]]:
    """Cut each chunk whose ``piece_experts`` is not 0. Pieces are numbered after the chunks."""
    pieces, indices = {}, itertools.count(len(chunks))
    for chunk, count in zip(chunks, piece_experts, strict=True):
        if count:
            mine = range(chunk.slots[0].shape[0] // chunk.group.size)
            step = count // chunk.group.size
            pieces[chunk] = [
                Piece(next(indices), chunk, mine[at : at + step]) for at in mine[::step]
            ]
    return pieces
