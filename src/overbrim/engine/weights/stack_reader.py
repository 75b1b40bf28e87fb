"""Give an operator a frozen stack of experts, a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Presence
from overbrim.chunks.pieces import Piece
from overbrim.engine.weights.param_fetcher import ParamFetcher
from overbrim.memory.arrays import in_memory
from overbrim.memory.buffer_pool import BufferPool
from overbrim.ops.experts import stacks
from overbrim.platform.torch_private import internals


class StackReader:
    """Reads one stack, which has a chunk to itself. The engine keeps it alive.

    The user's thread calls it in forward and autograd's in backward, on the compute stream. It pins
    one piece while the caller launches kernels on it, and nothing between calls.
    """

    def __init__(self, pieces: list[Piece], fetcher: ParamFetcher, buffer_pool: BufferPool) -> None:
        self._pieces, self._chunk, self._slot = pieces, pieces[0].whole, pieces[0].whole.slots[0]
        self._fetcher, self._buffer_pool = fetcher, buffer_pool
        self.name, self._revision = self._slot.name, self._slot.revision
        stacks.register(self._slot.param, self)

    @property
    def dtype(self) -> torch.dtype:
        return self._chunk.dtype

    @property
    def quantized(self) -> bool:
        return self._chunk.quantized

    def is_frozen(self) -> bool:
        with internals.no_subclasses():
            return not (self._chunk.format.trainable or self._slot.param.requires_grad)

    def version(self) -> int:
        """Store pending edits first. Those of a split slot's master bump no version."""
        slot = self._slot
        self._fetcher.edits.store_master(slot)
        with internals.no_subclasses():
            return internals.version(slot.working) + slot.edit_count

    def pieces(self) -> Iterator[tuple[int, Tensor]]:
        """Yield runs of experts in the working dtype, each with its first one's number."""
        chunk, slot = self._chunk, self._slot
        with ExitStack() as held:
            # The whole working weight may have edits that the shards lack.
            edited = chunk.edited is not None or slot.edited is not None
            present = chunk.presence is Presence.PRESENT and not chunk.quantized
            if edited or present or chunk.resident or chunk.format.trainable:
                self._pin(chunk, held)
                with internals.no_subclasses():
                    whole = slot.working.detach()
                yield 0, whole
                return
            if self._revision != slot.revision:  # An edit was stored after pieces were fetched.
                with internals.plain_torch():
                    self._fetcher.invalidate(self._pieces)
                self._revision = slot.revision
            expanded = self._borrow_expanded(held)
            for piece in self._pieces:
                with ExitStack() as pinned:
                    for first, stored in self._stored_runs(piece, pinned):
                        yield first, self._values(stored, len(piece.experts), expanded)

    def _pin(self, chunk: Chunk, until: ExitStack) -> None:
        self._fetcher.pin(chunk)
        until.callback(self._fetcher.unpin, chunk)

    def _borrow_expanded(self, until: ExitStack) -> Tensor | None:
        """Return room for one dequantized run, which all the runs use in turn."""
        chunk, numel = self._chunk, self._pieces[0].expanded_numel
        if not chunk.quantized:
            return None
        with internals.plain_torch():
            buffer = self._buffer_pool.borrow(numel, chunk.dtype, chunk)
        until.callback(self._buffer_pool.tiers.give_back, buffer)
        return buffer

    def _stored_runs(self, piece: Piece, until: ExitStack) -> list[tuple[int, Tensor]]:
        """Return each rank's part of a piece on the device, as it is stored."""
        if self._chunk.placement.resident:  # The whole quantized stack is there already.
            piece.shard.wait_for_weights()
            return [(piece.experts.start, in_memory(piece.shard.weights))]
        self._pin(piece, until)
        assert piece.buffer is not None
        in_a_shard = self._slot.shape[0] // piece.group.size
        parts = enumerate(piece.buffer.chunk(piece.group.size))
        return [(rank * in_a_shard + piece.experts.start, part) for rank, part in parts]

    def _values(self, stored: Tensor, count: int, expanded: Tensor | None) -> Tensor:
        shape, codec = torch.Size([count, *self._slot.shape[1:]]), self._chunk.format.codec
        if codec is not None and expanded is not None:
            stored = codec.dequantize(stored, expanded[: shape.numel()])
        return stored.view(shape)
