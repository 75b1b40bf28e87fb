"""This rank's stored part of a chunk: weights, what completes their master, and gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from overbrim.kernels.split import join, split
from overbrim.memory import arrays
from overbrim.memory.arrays import Array, blocks, editing, in_memory, read, shifted, write
from overbrim.memory.thread_pool import await_result
from overbrim.memory.tiers import Tiers
from overbrim.placement import Placement, Tier
from overbrim.platform.devices import Event
from overbrim.platform.torch_private import internals

if TYPE_CHECKING:
    from overbrim.chunks.chunk import Chunk
    from overbrim.chunks.slot import Slot

_REST_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _REST_DTYPES else dtype


def rest_itemsize(dtype: torch.dtype) -> int:
    return _REST_DTYPES[dtype].itemsize if dtype in _REST_DTYPES else 0


def _scale_tier(tier: Tier) -> Tier:
    return Tier.HOST if tier is Tier.DISK else tier


class Shard:
    def __init__(self, chunk: Chunk, tiers: Tiers, placement: Placement, *, trainable: bool):
        numel, dtype = chunk.shard_numel, chunk.dtype
        self.tiers, self.trainable = tiers, trainable
        # Of the optimizer's state, and of the weights and gradient. They differ only for a disk.
        self.tier, self.working_tier = placement.tier, placement.working_tier
        self.weights = tiers.zeros(self.working_tier, numel, dtype, travels=True)
        # bf16: the low half of the fp32 master. fp16: the master itself.
        self.rest: Array | None = None
        if trainable and dtype in _REST_DTYPES:
            self.rest = tiers.zeros(self.tier, numel, _REST_DTYPES[dtype])
        self.grad = tiers.zeros(self.working_tier, numel * trainable, dtype, travels=True)
        # Optimizer state is charged from the start, but made at first need.
        self.optimizer_state: dict[Hashable, Array] = {}
        self._optimizer_bytes = 0
        self.reserve_scales(0)
        # The slots whose piece of ``grad`` counts. Forgetting a gradient writes nothing.
        self.filled: set[Slot] = set()
        self.landed = Event()
        self.updates: list[Future[None]] = []

        self._slots = chunk.slots
        self._kept = [i for i, slot in enumerate(chunk.slots) if slot.piece_numel]
        self.norms = torch.zeros(len(chunk.slots), dtype=torch.float64, device=tiers.device.where)
        self.measured = False

    @property
    def where(self) -> torch.device:
        """The device that values are read to, and updated on."""
        return self.tiers.device.where if self.tier is Tier.DEVICE else torch.device("cpu")

    def reserve_optimizer_state(self, nbytes: int) -> None:
        self.tiers.ledger(self.tier).charge(nbytes)
        self._optimizer_bytes += nbytes

    def reserve_scales(self, numel: int) -> None:
        """Those of 8-bit moments. They are too few to be worth a trip to the disk."""
        tier = _scale_tier(self.tier)
        self.scales = in_memory(self.tiers.zeros(tier, numel, torch.int16, travels=True))

    def state_array(self, key: Hashable, numel: int, dtype: torch.dtype) -> Array:
        if key not in self.optimizer_state:
            self.optimizer_state[key] = self.tiers.unbilled_zeros(self.tier, numel, dtype)
        return self.optimizer_state[key]

    def unmade_device_bytes(self) -> int:
        made = sum(array.nbytes for array in self.optimizer_state.values())
        return max(0, self._optimizer_bytes - made) if self.tier is Tier.DEVICE else 0

    def _charges(self) -> Counter[Tier]:
        charges = Counter({self.working_tier: self.weights.nbytes + self.grad.nbytes})
        charges[self.tier] += self._optimizer_bytes + (0 if self.rest is None else self.rest.nbytes)
        charges[_scale_tier(self.tier)] += self.scales.nbytes
        return charges

    def move(self, placement: Placement, *, spare_weights: bool) -> None:
        """``spare_weights``: the old weights stay, as the chunk's whole copy. No transfer runs."""
        self.wait_for_update()
        tiers, tier, working = self.tiers, placement.tier, placement.working_tier

        def moved(array: Array, to: Tier, travels: bool = False) -> Array:
            fresh = tiers.unbilled_zeros(to, len(array), array.dtype, travels=travels)
            arrays.copy(fresh, array)
            return fresh

        # Nothing is replaced until all is allocated, in case memory runs out.
        weights, grad, rest = self.weights, self.grad, self.rest
        state, scales = self.optimizer_state, self.scales
        if working is not self.working_tier or spare_weights:
            weights = moved(weights, working, travels=True)
        if working is not self.working_tier:
            if self.filled:  # Transfers add whole shards, so no old values may be left in it.
                self.fill_grad()
            grad = moved(grad, working, travels=True)
        if tier is not self.tier:
            rest = None if rest is None else moved(rest, tier)
            state = {key: moved(array, tier) for key, array in state.items()}
            scales = in_memory(moved(scales, _scale_tier(tier), travels=True))

        before = self._charges()
        before[self.working_tier] -= weights.nbytes * spare_weights
        self.weights, self.grad, self.rest = weights, grad, rest
        self.optimizer_state, self.scales = state, scales
        self.tier, self.working_tier = tier, working
        for each, nbytes in before.items():
            tiers.ledger(each).refund(nbytes)
        for each, nbytes in self._charges().items():
            tiers.ledger(each).charge(nbytes, overdraw=True)

    def updated(self) -> bool:
        return all(update.done() for update in self.updates)

    def wait_for_update(self) -> None:
        """Every reader and writer calls this first. A failed update raises each time."""
        for update in self.updates:
            await_result(update)
        self.updates = []

    def spoil(self, error: Exception) -> None:
        """Refuse every later use, as after an update that failed."""
        self.updates.insert(0, failed := Future[None]())
        failed.set_exception(error)

    def read_master(self, part: slice) -> Tensor:
        """Return master values. They may be the stored memory itself."""
        self.wait_for_update()
        if self.rest is None:
            return read(self.weights, part)
        if self.rest.dtype == torch.float32:
            return read(self.rest, part)
        master = torch.empty(part.stop - part.start, dtype=torch.float32, device=self.where)
        for block in blocks(slice(0, len(master))):
            at = shifted(block, part.start)
            master[block] = join(read(self.weights, at), read(self.rest, at))
        return master

    def write_master(self, part: slice, values: Tensor) -> None:
        self.wait_for_update()
        for block in blocks(slice(0, len(values))):
            at = shifted(block, part.start)
            if self.rest is None:
                write(self.weights, at, values[block].to(self.weights.dtype))
                continue
            master = values[block].float()
            is_split = self.rest.dtype == torch.int16
            high, rest = split(master) if is_split else (master.to(self.weights.dtype), master)
            write(self.weights, at, high)
            write(self.rest, at, rest)

    def differs(self, weights: Tensor) -> Tensor:
        """Return which elements differ in any bit from the stored working weights."""
        self.wait_for_update()
        bits = _BITS[min(weights.itemsize, 8)]
        unequal = weights.view(bits) != read(self.weights).view(bits)
        return unequal.view(len(weights), -1).any(1)

    def take_edits(self, weights: Tensor, changed: Tensor) -> None:
        """Adopt the changed elements; the others keep their whole master."""
        with editing(self.weights) as stored:
            torch.where(changed, weights, stored, out=stored)
        if self.rest is None:
            return
        with editing(self.rest) as rest:
            if rest.dtype == torch.int16:
                rest.masked_fill_(changed, 0)
            else:
                torch.where(changed, weights.float(), rest, out=rest)

    def fill_grad(self) -> None:
        """Make all of ``grad`` count, with zeros where there was no gradient."""
        self.wait_for_update()
        for slot in self._slots:
            if slot not in self.filled:
                arrays.zero(self.grad, slot.piece)
        self.filled, self.measured = set(self._slots), False

    def measure(self, grad: Tensor) -> None:
        """Record the norm of each slot's piece of ``grad``, without a host sync."""
        if self._kept:
            pieces = [grad[self._slots[index].piece] for index in self._kept]
            found = internals.norms(pieces, master_dtype(grad.dtype))
            self.norms[self._kept[0] : self._kept[-1] + 1] = found
