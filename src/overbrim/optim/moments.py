"""Adam's two moments for one shard: exact, or as 8-bit codes in blocks."""

from __future__ import annotations

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.kernels import codes
from overbrim.memory import arrays
from overbrim.memory.arrays import Array, shifted
from overbrim.optim.updater import STATE_BLOCK_NUMEL, Piece

MOMENTS = ("exp_avg", "exp_avg_sq")
_DTYPES = {"fp32": torch.float32, "int8": torch.uint8}


def moments_itemsize(kind: str) -> int:
    """Return the bytes of both moments for one element. ``kind`` is ``Config.moments``."""
    return len(MOMENTS) * _DTYPES[kind].itemsize


def scale_numel(kind: str, shard_numel: int, slots: int) -> int:
    """Return how many int16 scales a shard's 8-bit moments need, or 0 for fp32 moments.

    A block that two parameters share has a scale for each, as their gradients may differ in size.
    """
    return len(MOMENTS) * (codes.count_blocks(0, shard_numel) + slots) if kind == "int8" else 0


class Moments:
    """Reads and writes one chunk's moments. ``part`` is a range of the shard, within one slot."""

    def __init__(self, chunk: Chunk, kind: str) -> None:
        self._chunk, self._dtype = chunk, _DTYPES[kind]
        self.coded = kind == "int8"
        self._numbers = {slot: number for number, slot in enumerate(chunk.slots)}

    def stored(self) -> list[Array]:
        """Return the shard's two moment arrays, which are allocated on first use."""
        shard, numel = self._chunk.shard, self._chunk.shard_numel
        return [shard.state_array(key, numel, self._dtype) for key in MOMENTS]

    def blocks(self, slot: Slot, part: slice, step: int) -> codes.Blocks | None:
        """Return the scales and positions that the kernel needs for 8-bit moments, or else None."""
        if not self.coded:
            return None
        position = part.start - slot.piece.start + slot.span.start
        return codes.Blocks(self._bases(slot, part), part.start % codes.BLOCK_NUMEL, position, step)

    def _bases(self, slot: Slot, part: slice) -> Tensor:
        """Return a view of the scales of the blocks in ``part``, with a column for each moment."""
        rows = slice(part.start // codes.BLOCK_NUMEL, codes.count_blocks(0, part.stop))
        return self._chunk.shard.scales.view(-1, len(MOMENTS))[shifted(rows, self._numbers[slot])]

    def piece(self, slot: Slot, key: str) -> Piece:
        """Return a reader of one moment of a slot, as fp32. It is valid until the next step."""
        column = MOMENTS.index(key)

        def read(within: slice) -> Tensor:
            part = shifted(within, slot.piece.start)
            values = arrays.read(self.stored()[column], part)
            if not self.coded:
                return values
            bases, lead = self._bases(slot, part)[:, column], part.start % codes.BLOCK_NUMEL
            return codes.decode(values, bases, lead, signed=column == 0)

        return Piece(torch.float32, read)

    def write(self, slot: Slot, key: str, piece: Piece | None) -> None:
        """Replace one moment of a slot with ``piece``, encoded if need be. None writes zeros."""
        column = MOMENTS.index(key)
        array = self.stored()[column]
        if piece is None:
            arrays.zero(array, slot.piece)  # The code 0 is zero over any base.
            return
        for part in arrays.blocks(slot.piece, STATE_BLOCK_NUMEL):
            values = piece.read(shifted(part, -slot.piece.start))
            if self.coded:
                lead = part.start % codes.BLOCK_NUMEL
                values, bases = codes.encode(values, lead, signed=column == 0)
                self._bases(slot, part)[:, column] = bases
            arrays.write(array, part, values)
