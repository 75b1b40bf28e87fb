"""A chunk: parameters that move together, and the state of their whole copy on the device."""

from __future__ import annotations

import enum
import weakref

import torch
from torch import Tensor, UntypedStorage, nn

from overbrim.chunks.param_range import ParamRange
from overbrim.chunks.shard import Shard
from overbrim.chunks.storage_format import StorageFormat
from overbrim.distributed.group import Group
from overbrim.errors import Unsupported
from overbrim.memory.arrays import Array, read
from overbrim.placement import Placement, Tier
from overbrim.platform.torch_private import absence, autograd, internals


class Presence(enum.Enum):
    """The state of a chunk's unsharded buffer on the device."""

    ABSENT = enum.auto()  # no buffer
    STALE = enum.auto()  # a buffer, whose values are out of date
    ARRIVING = enum.auto()  # an upload or all-gather into it has been requested
    PRESENT = enum.auto()


_MOVES = {
    Presence.ABSENT: {Presence.STALE},
    Presence.STALE: {Presence.ARRIVING, Presence.PRESENT, Presence.ABSENT},
    Presence.ARRIVING: {Presence.PRESENT, Presence.STALE},
    Presence.PRESENT: {Presence.STALE},
}


class Slot(ParamRange):
    """One parameter and its place in a chunk. Slots compare and hash by identity.

    ``working`` is the tensor that points into the chunk. It is ``param`` itself, unless the slot
    is split: see Note [two tensors for one parameter].
    """

    def __init__(self, name: str, param: nn.Parameter, chunk: Chunk, offset: int) -> None:
        super().__init__(offset, param.shape, chunk.group, chunk.shard_numel)
        self.name, self.param, self.working, self.chunk = name, param, param, chunk
        self.digest = 0  # a checksum of all its blocks, if it is quantized
        self.revision = 0
        self.edit_count = 0  # of this rank's own writes to the master
        self.revised: set[Slot] = set()  # slots revised since the last barrier; one set for a model
        # This rank's edited master, off the device, until the next barrier merges it.
        self.edited: Array | None = None
        self._placeholders: dict[torch.dtype, Tensor] = {}
        # See ``refuse_swaps``.
        self._weak_reference: object = None

    @property
    def is_split(self) -> bool:
        """Whether the working weight is a separate tensor from the user's parameter."""
        return self.working is not self.param

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the user sees."""
        with internals.no_subclasses():
            return self.param.dtype

    @property
    def is_rounded(self) -> bool:
        """Whether the working weight is narrower than the parameter."""
        return self.chunk.dtype.itemsize < self.dtype.itemsize

    @property
    def is_rounded_matrix(self) -> bool:
        """Whether autocast would save a copy of this weight in a graph, which later edits miss."""
        return sum(size > 1 for size in self.shape) > 1 and self.is_rounded

    def revise(self) -> None:
        """Bump ``revision``, so that loans and mirrors see that the master may have changed."""
        self.revision += 1
        self.revised.add(self)

    def placeholder(self, dtype: torch.dtype) -> Tensor:
        """Return a cached tensor of the parameter's shape with no values, for an absent weight."""
        if dtype not in self._placeholders:
            where = self.chunk.shard.tiers.device.where
            self._placeholders[dtype] = absence.placeholder(self.shape, dtype, where)
        return self._placeholders[dtype]

    def _changed(self) -> Tensor | None:
        """Return the parameter or working weight if it got another shape or device, or else None.

        For the working weight, another dtype counts too.
        """
        param, working = self.param, self.working
        place = self.shape, self.chunk.shard.tiers.device.where
        with internals.no_subclasses():
            if (param.shape, param.device) != place:
                return param
            as_planned = (working.shape, working.device) == place
            return None if as_planned and working.dtype == self.chunk.dtype else working

    def is_unchanged(self) -> bool:
        return self._changed() is None

    def check_unchanged(self) -> None:
        """Raise if the user has assigned data that the chunk cannot hold."""
        if (tensor := self._changed()) is not None:
            raise Unsupported(
                f"{self.name} was given data of another shape, dtype or device after prepare: "
                f"{list(tensor.shape)}, {tensor.dtype} on {tensor.device}. Put its earlier data "
                "back. Reshape or move it before prepare, and cast it with module.to(dtype)."
            )

    def packed_range(self) -> ParamRange:
        """Return where a quantized parameter's blocks lie, in words of the stored array."""
        chunk, words = self.chunk, self.chunk.format.stored_numel
        shape = torch.Size([words(self.numel)])
        return ParamRange(words(self.offset), shape, chunk.group, words(chunk.shard_numel))

    def assemble_stored(self, where: torch.device) -> Tensor:
        """Gather the whole master, or a quantized parameter's blocks, on ``where``. Collective."""
        shard = self.chunk.shard
        if self.chunk.quantized:
            place = self.packed_range()
            return place.assemble(read(shard.weights, place.piece), where)
        master = shard.read_master(self.piece, where).to(shard.format.master_dtype)
        return self.assemble(master, where)

    def refuse_swaps(self) -> None:
        """Hold a weak reference, so that ``swap_tensors``, which we could not see, raises."""
        self._weak_reference = weakref.ref(self.param)


class Chunk:
    """Parameters in one flat buffer, which is the unit of every transfer and collective.

    ``shard`` is this rank's stored part, and ``buffer`` the unsharded working weights on the
    device. Only the thread that runs the model changes a chunk; the coordinator reads its sizes and
    its shard. Between calls, the working weights point into ``buffer`` exactly if it is
    ``PRESENT``. A quantized chunk is never ``resident``, even if its quantized blocks stay on the
    device.
    """

    shard: Shard[Slot]

    def __init__(
        self, index: int, numel: int, format: StorageFormat, group: Group, *, resident: bool
    ) -> None:
        self.index, self.numel, self.format, self.group = index, numel, format, group
        self.quantized = format.codec is not None
        self.resident = resident and not self.quantized
        # Of the whole working weights.
        self.dtype, self.nbytes = format.compute_dtype, format.buffer_bytes(numel)
        self.buffer_numel = self.nbytes // self.dtype.itemsize
        self.grad_nbytes = format.grad_bytes(numel)
        self.shard_numel = numel // group.size
        self.slots: list[Slot] = []
        self.presence = Presence.ABSENT
        self.buffer: Tensor | None = None
        # Each parameter gets its own storage object over the buffer. So it looks unshared to torch,
        # and the storage's use count tells whether anything else still points at the weight.
        self.storages: dict[Slot, UntypedStorage] = {}
        # This rank's edited weights, off the device, until the next barrier merges them.
        self.edited: Array | None = None
        # Tensors assigned as ``p.data = x`` that the user still holds. They are the parameters'
        # memory, and the buffer is kept equal to them.
        self.adopted: dict[Slot, Tensor] = {}

    def __str__(self) -> str:
        names = [slot.name for slot in self.slots]
        return names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"

    @property
    def grad_dtype(self) -> torch.dtype:
        assert self.format.grad_dtype is not None, f"{self} is frozen"
        return self.format.grad_dtype

    @property
    def held_once(self) -> bool:
        """Whether the buffer is the stored weights too, and so is never fetched or written back."""
        return self.buffer is self.shard.weights

    @property
    def is_updated_in_place(self) -> bool:
        """Whether this step wrote the new weights to the buffer, which so needs no fetch."""
        state = self.shard.prefetched if self.resident else None
        return self.held_once or (state is not None and state.applied)

    @property
    def placement(self) -> Placement:
        """Where the chunk is now, in the planner's terms."""
        whole = self.quantized and self.shard.tier is Tier.DEVICE and self.group.size == 1
        on_disk = self.shard.working_tier is Tier.DISK
        return Placement(self.shard.tier, self.resident or whole, on_disk)

    def stored_part(self) -> Tensor:
        """Return the part of the buffer that a fetch fills: all, or a quantized chunk's end."""
        assert self.buffer is not None
        if not self.quantized:
            return self.buffer
        behind = self.buffer[self.numel :].view(self.format.stored_dtype)
        return behind[: self.format.stored_numel(self.numel)]

    def dequantize(self) -> None:
        """Expand any quantized blocks in ``stored_part`` into the working weights."""
        if self.format.codec is not None and self.buffer is not None:
            self.format.codec.dequantize(self.stored_part(), self.buffer[: self.numel])

    def unfreeze(self, format: StorageFormat, group: Group, placement: Placement) -> None:
        """Replace the frozen shard with a trainable one over ``group``. Any buffer is kept."""
        old, tiers = self.shard, self.shard.tiers
        weights = old.read_master(slice(0, self.shard_numel))
        weights = weights if group.size == self.group.size else group.part(weights)
        if old.remainder is not None:
            tiers.release_unplanned(old.remainder)
        if not self.held_once:
            tiers.ledger(old.working_tier).release(old.weights.nbytes)
        self.format, self.group, self.grad_nbytes = format, group, format.grad_bytes(self.numel)
        self.shard_numel = len(weights)
        for slot in self.slots:
            slot.shard_over(group, self.shard_numel)
        # The plan has room for the shard, but other chunks may not have moved out yet.
        with tiers.overdrawing():
            self.shard = Shard(format, self.shard_numel, self.slots, tiers, placement)
        self.shard.write_master(slice(0, self.shard_numel), weights)

    def move_to(self, presence: Presence) -> None:
        """Change ``presence``, and assert that the transition is legal."""
        assert presence in _MOVES[self.presence], f"{self}: {self.presence} -> {presence}"
        self.presence = presence

    def attach(self, buffer: Tensor) -> None:
        """Take ``buffer`` as the chunk's, and make a storage object for each slot's part of it."""
        self.buffer, self.storages = buffer, {}
        whole, nbytes = buffer.untyped_storage(), self.format.working_bytes
        for slot in self.slots:
            self.storages[slot] = whole[nbytes(slot.offset) : nbytes(slot.offset + slot.numel)]

    def values(self, slot: Slot) -> Tensor:
        """Return a slot's part of the buffer, on the slot's own storage object."""
        assert self.buffer is not None
        return self.buffer.new_empty(0).set_(self.storages[slot]).view(slot.shape)

    def bind(self) -> None:
        """Point the working weights at the buffer, whose values must be current.

        An adopted tensor stays its parameter's memory, and receives a copy of the values.
        """
        for slot in self.storages:
            values = self.values(slot)
            if slot in self.adopted:
                values = self.adopted[slot].copy_(values)
            absence.set_data(slot.working, values)

    def unbind(self) -> None:
        """Point the working weights at placeholders."""
        for slot in self.slots:
            absence.set_data(slot.working, slot.placeholder(self.dtype))

    def detach(self) -> None:
        self.buffer, self.storages = None, {}

    def free(self) -> None:
        """Drop all memory now, since slots and chunks form reference cycles that may linger."""
        for slot in self.slots:
            slot.revised.clear()
            # Break the cycle through autograd's hooks, which the garbage collector cannot see.
            slot.edited, slot.working = None, slot.param
        self.slots, self.buffer, self.storages, self.edited = [], None, {}, None
        self.adopted = {}
        vars(self.shard).clear()

    def is_bound(self, slot: Slot) -> bool:
        """Return whether a weight still points where ``bind`` put it, and not at new data."""
        param = slot.working
        if slot in self.adopted:
            return param.dtype == self.dtype and param.is_set_to(self.adopted[slot])
        assert self.buffer is not None
        address = self.buffer.data_ptr() + self.format.working_bytes(slot.offset)
        if self.storages[slot].data_ptr() != address:
            raise Unsupported(
                f"The memory of {slot.name} was moved, as share_memory_ does, and a prepared model "
                "cannot follow it. Share a clone instead, and build the model again."
            )
        same_storage = internals.storage_id_of(param) == internals.storage_id(self.storages[slot])
        same_layout = param.shape == slot.shape and param.is_contiguous()
        return same_storage and same_layout and param.dtype == self.dtype

    def is_aliased(self, slot: Slot) -> bool:
        """Return whether any tensor but the working weight views the slot's part of the buffer."""
        storage = self.storages[slot]
        own = internals.storage_id_of(slot.working) == internals.storage_id(storage)
        return internals.storage_users(storage) > own

    def in_a_graph(self) -> bool:
        """Return whether autograd saved a working weight itself, as it does without our hooks."""
        return any(autograd.is_saved(slot.working) for slot in self.slots)

    def has_aliases(self) -> bool:
        """Return whether the user holds a view of the chunk's weights, or an adopted tensor."""
        return bool(self.adopted) or any(map(self.is_aliased, self.storages))
