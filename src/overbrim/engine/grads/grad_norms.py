"""The L2 norm of each stored gradient, for clipping and for the check that a step is finite."""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.distributed.group import Group
from overbrim.memory import arrays


class GradNorms:
    """Joins the shards' partial norms over the ranks. Its methods run inside a barrier.

    ``values`` has one fp64 norm for each slot, of the gradient as stored: with the loss scale, and
    without pending factors. Whoever changes a stored gradient sets it to None.
    """

    def __init__(self, chunks: Sequence[Chunk], shards: Group, where: torch.device) -> None:
        self._chunks, self._shards, self._where = chunks, shards, where
        self._slots = [slot for chunk in chunks for slot in chunk.slots]
        self.index_of = {slot: index for index, slot in enumerate(self._slots)}
        self.values: Tensor | None = None
        self.ready: dict[Slot, Tensor] = {}  # fp32 and unscaled; each is handed out once

    def measure(self, with_grad: Container[Slot], loss_scale: float) -> None:
        """Fill ``values`` and ``ready``, with one all-reduce. Collective.

        First each shard's sum is completed, and a slot ``with_grad`` that received nothing is
        zeroed.
        """
        for chunk in self._chunks:
            shard = chunk.shard
            wanted = [slot for slot in chunk.slots if slot in with_grad]
            shard.complete_grad()
            if not shard.filled.issuperset(wanted):
                shard.reduced.synchronize()
                shard.fill_grad()
            if wanted and not shard.norms_valid:
                # On the device, or the norm's last bit would depend on where the shard is.
                shard.record_norms(arrays.read(shard.grad).to(self._where))
                shard.norms_valid = True
        empty = torch.empty(0, dtype=torch.float64, device=self._where)
        norms = torch.cat([empty, *(chunk.shard.norms for chunk in self._chunks)])
        if self._shards.size > 1 and self._slots:
            self._shards.all_reduce(norms.square_())
            norms.sqrt_()
        self.values = norms
        # Convert all at once: a kernel for each of clipping's requests would delay the update.
        ready = norms.float().div_(loss_scale).unbind()
        self.ready = dict(zip(self._slots, ready, strict=True))

    def remeasure_overflowed(self, among: Container[Slot] | None = None) -> None:
        """Measure infinite norms again in fp64, since finite squares can overflow fp32.

        Collective. ``among`` limits it to those slots.
        """
        assert self.values is not None
        for number in self.values.isinf().nonzero().flatten().tolist():
            slot, square = self._slots[number], self.values.new_zeros(1)
            if among is not None and slot not in among:
                continue
            slot.chunk.shard.reduced.synchronize()
            for part in arrays.blocks(slot.piece):
                values = arrays.read(slot.chunk.shard.grad, part).abs().double()
                square += values.square_().sum().item()
            self._shards.all_reduce(square)
            self.values[number] = square.sqrt()[0]
            if not square.isfinite():
                return  # The step will be skipped.
