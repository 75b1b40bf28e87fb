"""Whole masters for one rank, while the others are anywhere in their programs.

Programs written for DDP save on their first rank alone, so a barrier would never be met.
"""

from __future__ import annotations

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.chunks.storage_format import master_dtype
from overbrim.distributed.agreement import ChunkOp, OpKind
from overbrim.distributed.communicator import CommRequest
from overbrim.engine.engine import Engine
from overbrim.memory.arrays import read
from overbrim.platform.torch_private import internals


class LoneReader:
    """Made on every rank, which then serves its shards for a while after its program ends.

    The thread that runs the model uses it. The other ranks' coordinator threads answer.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._indices = {slot: index for index, slot in enumerate(engine.all_slots())}
        engine.barrier.communicator.needed_later = True

    def master(self, slot: Slot) -> Tensor:
        """Return a new tensor on the host with the master values, and this rank's edits."""
        chunk = slot.chunk
        with internals.plain_torch():
            whole = self._stored(slot)
            if (codec := chunk.format.codec) is not None:
                flat = codec.values(whole, chunk.format.compute_dtype)
                return flat[: slot.numel].view(slot.shape).float()
            whole = whole.to(master_dtype(whole.dtype))
            if chunk.edited is None:
                return whole
            # With several ranks, edits reach the shards only in the next barrier.
            edited = read(chunk.edited, slice(slot.offset, slot.offset + slot.numel))
            edited = edited.view(slot.shape)
            return torch.where(whole.to(edited.dtype) == edited, whole, edited)

    def _stored(self, slot: Slot) -> Tensor:
        engine, call = self._engine, f"state_dict (at {slot.name})"
        if engine.world_size == 1:
            with engine.at_rest(call, [slot]):
                return slot.assemble_stored()
        engine.param_fetcher.collect_edits_of([slot])
        if slot.chunk.held_once:
            return slot.assemble_stored()
        communicator = engine.barrier.communicator
        request = CommRequest(ChunkOp(OpKind.MASTER, self._indices[slot]), call)
        communicator.wait(communicator.post(request))
        return request.buffers.pop()
