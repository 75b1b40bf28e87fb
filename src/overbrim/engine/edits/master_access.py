"""Read and write unsharded masters on one rank, while the other ranks run on."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.chunks.quantized import edit_refused
from overbrim.distributed.agreement import ChunkOp, OpKind
from overbrim.distributed.communicator import CommRequest
from overbrim.engine.edits.edit_tracker import agreed_edit, fingerprint
from overbrim.engine.phase import Phase
from overbrim.engine.weights.working_weights import link
from overbrim.errors import Unsupported
from overbrim.memory import arrays
from overbrim.platform.torch_private import internals

HOST = torch.device("cpu")


class MasterAccess:
    """The thread that runs the model uses it. The other ranks' coordinator threads serve reads.

    On several ranks, a write waits in ``slot.edited`` until the next barrier merges all ranks'
    edits. If it went to the shards at once, a slower rank would read the edit and then repeat it.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.proxy(engine)
        self._indices = {slot: index for index, slot in enumerate(engine.all_slots())}

    def read(self, slot: Slot, where: torch.device = HOST, dtype: Any = None) -> Tensor:
        """Return a new tensor with a master and this rank's unmerged edits of it.

        It is on ``where``, and in ``dtype`` or else the parameter's dtype. One rank may call it
        alone.
        """
        chunk = slot.chunk
        with internals.plain_torch():
            self._engine.edits.collect_slot(slot)
            if slot.edited is None:
                whole = self.stored(slot, where)
            else:
                whole = arrays.read(slot.edited).view(slot.shape).to(where, copy=True)
            if chunk.edited is not None:
                working = arrays.read(chunk.edited, slot.in_chunk).view(slot.shape).to(where)
                unedited = chunk.shard.format.from_master(whole)[0] == working
                whole = torch.where(unedited, whole, working)
            return whole.to(dtype or slot.param.dtype)

    def stored(self, slot: Slot, where: torch.device) -> Tensor:
        """Gather a master from the shards into a new tensor, ignoring unmerged edits.

        Inside a barrier this is collective; outside, the coordinators serve it. A quantized weight
        is dequantized.
        """
        engine, chunk = self._engine, slot.chunk
        if chunk.group.size == 1 or engine.phases.current in (Phase.AT_REST, Phase.STEP):
            whole = slot.assemble_stored(where)
        else:
            communicator, call = engine.barrier.communicator, f"a read of {slot.name}"
            request = CommRequest(ChunkOp(OpKind.MASTER, self._indices[slot]), call)
            communicator.wait(communicator.post(request))
            whole = request.buffers.pop().to(where)
        if (codec := chunk.format.codec) is None:
            return whole
        return codec.values(whole, chunk.dtype)[: slot.numel].view(slot.shape)

    def check_phase(self, slot: Slot) -> None:
        """Raise if a step is running, since a master cannot be lent inside its barrier."""
        if self._engine.phases.current is Phase.STEP:
            raise Unsupported(
                f"The optimizer used {slot.name} through set_, TorchScript or torch.tensor, which "
                "cannot reach its master in a step. Use copy_, or pass a clone."
            )

    def write(self, slot: Slot, values: Tensor, *, undoable: bool = True) -> None:
        """Store this rank's edit of a master, so that the next use of its working weight sees it.

        A single process writes the shard in a barrier. Several ranks keep the values in
        ``slot.edited`` for ``merge``. If ``values`` are narrower than the master, see
        ``Shard.edit_master``.
        """
        engine, chunk = self._engine, slot.chunk
        fetcher, edits = engine.param_fetcher, engine.edits
        if chunk.quantized:
            raise edit_refused(slot.name)
        edits.collect_before_writing([slot])
        edits.preserve_saved_values(slot)
        if engine.world_size == 1:
            with engine.barrier_for("an edit of a weight", [slot]):
                chunk.shard.edit_master(slot.piece, values.reshape(-1), undoable=undoable)
                fetcher.invalidate([chunk])
        elif chunk.held_once:  # The chunk is frozen, and each rank has its own copy.
            chunk.shard.edit_master(slot.piece, values.reshape(-1), undoable=undoable)
        else:
            purpose = f"an edit of {slot.name}"
            edited = engine.tiers.unplanned_zeros(slot.numel, values.dtype, purpose)
            arrays.write(edited, arrays.ALL, values.reshape(-1))
            self._forget_edit(slot)
            slot.edited = edited
            if chunk.edited is not None:  # An upload may be reading what ``show_edit`` writes.
                fetcher.finish_arrival(chunk)
            edits.show_edit(slot)
        if slot.is_rounded_matrix:  # Bump the version, for graphs that hold the working weight.
            link(slot, edited=True)
            edits.retrack(chunk)  # Or the new version would look like another edit.
        slot.edit_count += 1
        slot.revise()

    def _forget_edit(self, slot: Slot) -> None:
        """Free a slot's unmerged edit, if it has one."""
        if slot.edited is not None:
            self._engine.tiers.release_unplanned(slot.edited)
            slot.edited = None

    def merge(self, chunks: Sequence[Chunk], *, undoable: bool) -> list[Chunk]:
        """In a barrier, store all ranks' ``slot.edited`` in the shards. Collective.

        Return the chunks that changed. ``agreed_edit`` decides between ranks that disagree.
        """
        engine = self._engine
        if engine.world_size == 1 or not chunks:
            return []
        world = engine.mesh.world
        edits = {s: s.edited for chunk in chunks for s in chunk.slots if s.edited is not None}
        if not world.exchange(torch.tensor([bool(edits)], device=HOST)).any():
            return []
        mine = {self._indices[s]: (fingerprint(arrays.read(x)), x.dtype) for s, x in edits.items()}
        marks, slots = world.exchange_objects(mine), engine.all_slots()
        engine.device.synchronize()
        edited = [slots[index] for index in sorted(set().union(*marks))]
        for slot in edited:
            row = [each.get(self._indices[slot]) for each in marks]
            master = slot.chunk.shard.read_master(slot.piece)
            result = agreed_edit(world, row, slot.edited, slot.numel, slot.span, master)
            slot.chunk.shard.edit_master(slot.piece, result, undoable=undoable)
            self._forget_edit(slot)
            slot.revise()
        return list(dict.fromkeys(slot.chunk for slot in edited))
