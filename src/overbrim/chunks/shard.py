"""This rank's stored part of a chunk: weights, master remainder, gradient and optimizer state."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

import torch
from torch import Tensor

from overbrim.chunks.carry import Carry
from overbrim.chunks.param_range import ParamRange
from overbrim.chunks.prefetched import PrefetchedState
from overbrim.chunks.quantized import read_values
from overbrim.chunks.storage_format import StorageFormat
from overbrim.memory import arrays
from overbrim.memory.arrays import Array, blocks, editing, in_memory, read, shifted, write
from overbrim.memory.norms import norms
from overbrim.memory.thread_pool import await_result
from overbrim.memory.tiers import Tiers
from overbrim.placement import Placement, Tier
from overbrim.platform import signals
from overbrim.platform.devices import Event

_Slot = TypeVar("_Slot", bound=ParamRange)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _scale_tier(tier: Tier) -> Tier:
    """Return the tier for the scales of 8-bit moments, which are never put on disk."""
    return Tier.HOST if tier is Tier.DISK else tier


_POLL_SECONDS = 0.1


def differing(a: Tensor, b: Tensor) -> Tensor:
    """Return which elements of two flat tensors differ in any bit."""
    bits, words = _BITS[min(a.itemsize, 8)], max(1, a.itemsize // 8)
    return (a.view(bits) != b.view(bits)).view(len(a), words).any(1)


def is_exact_in(values: Tensor, dtype: torch.dtype) -> bool:
    """Return whether bf16 or fp16 holds the flat ``values`` exactly. Other dtypes give True."""
    if values.dtype == dtype or dtype not in (torch.bfloat16, torch.float16):
        return True
    parts = (values[part] for part in blocks(slice(0, len(values))))
    return all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts)


class Shard(Generic[_Slot]):
    """Flat arrays of one length, in the tiers that the chunk's placement names.

    Three parties use them. The update threads own all arrays from ``step()`` until ``updates`` and
    ``deferred`` are done, so everyone else calls ``wait_for_update`` first; ``weights`` may be read
    after ``updates`` alone. Side streams read ``weights`` and write ``grad`` and ``norms``, the
    latter two until ``reduced`` is reached. The thread that runs the model may touch anything, but
    only at a barrier or while it holds ``Transfers.lock``.
    """

    def __init__(
        self,
        format: StorageFormat,
        numel: int,
        slots: Sequence[_Slot],
        tiers: Tiers,
        placement: Placement,
    ) -> None:
        self.format, self.tiers, self.trainable = format, tiers, format.trainable
        # ``tier`` holds the optimizer state, and ``working_tier`` the weights and gradient. They
        # differ only for a shard on disk.
        self.tier, self.working_tier = placement.tier, placement.working_tier
        length = format.stored_numel(numel)
        self.weights = tiers.zeros(self.working_tier, length, format.stored_dtype, pinned=True)
        # The remainder completes the master. A frozen shard gets one, off the device, only when it
        # is given values that its dtype would round.
        self.remainder: Array | None = None
        if format.remainder_dtype is not None:
            self.remainder = tiers.zeros(self.tier, numel, format.remainder_dtype)
        grad_numel, grad_dtype = numel * format.trainable, format.grad_dtype or format.compute_dtype
        self.grad = tiers.zeros(self.working_tier, grad_numel, grad_dtype, pinned=True)
        # Optimizer state is charged from the start, but made at first need.
        self.optimizer_state: dict[Hashable, Array] = {}
        self._optimizer_bytes = 0
        self.scales = self._new_scales(0)
        # The slots whose piece of ``grad`` counts. Forgetting a gradient writes nothing.
        self.filled: set[_Slot] = set()
        self.reduced = Event()
        self._before_edits: Array | None = None
        self.carry = Carry(tiers, numel, enabled=format.carries)
        self.updates: list[Future[None]] = []
        self.deferred: Future[None] | None = None  # See Note [the deferred pass].
        self.prefetched: PrefetchedState | None = None

        self._slots = slots
        self._kept = [i for i, slot in enumerate(slots) if slot.piece_numel]
        self.norms = torch.zeros(len(slots), dtype=torch.float64, device=tiers.device.where)
        self.norms_valid = False

    @property
    def where(self) -> torch.device:
        """The device that values are read to, and updated on."""
        return self.tiers.device.where if self.tier is Tier.DEVICE else torch.device("cpu")

    def drop_optimizer_state(self) -> None:
        """Free the optimizer's arrays and scales. The caller releases their reserve."""
        self.wait_for_update()
        self.optimizer_state = {}
        self.tiers.ledger(_scale_tier(self.tier)).release(self.scales.nbytes)
        self.scales = self._new_scales(0)

    def reserve_optimizer_state(self, more_bytes: int, scale_numel: int = 0) -> None:
        """Charge the ledger for optimizer state that the plan has room for, or release if negative.

        The first call with a ``scale_numel`` allocates the scales of 8-bit moments.
        """
        self.tiers.ledger(self.tier).charge(more_bytes, overdraw=True)
        self._optimizer_bytes += more_bytes
        if scale_numel and not len(self.scales):
            self.scales = self._new_scales(scale_numel)

    def _new_scales(self, numel: int) -> Tensor:
        """Allocate the scales of 8-bit moments in memory: they are too few to put on disk."""
        return in_memory(self.tiers.zeros(_scale_tier(self.tier), numel, torch.int16, pinned=True))

    def state_array(self, key: Hashable, numel: int, dtype: torch.dtype) -> Array:
        """Return the optimizer's array for ``key``. A new one is zeros, from the reserve."""
        if key not in self.optimizer_state:
            self.optimizer_state[key] = self.tiers.uncharged_zeros(self.tier, numel, dtype)
        return self.optimizer_state[key]

    def unallocated_bytes(self, tier: Tier) -> int:
        """Return the optimizer state that is reserved in ``tier`` but not yet allocated."""
        made = sum(array.nbytes for array in self.optimizer_state.values())
        return max(0, self._optimizer_bytes - made) if self.tier is tier else 0

    def charges(self) -> Counter[Tier]:
        """Return this shard's bytes on each tier's ledger, without a frozen remainder."""
        charges = Counter({self.working_tier: self.weights.nbytes + self.grad.nbytes})
        charges[self.tier] += self._optimizer_bytes
        if self.trainable and self.remainder is not None:
            charges[self.tier] += self.remainder.nbytes
        charges[_scale_tier(self.tier)] += self.scales.nbytes
        return charges

    def move(self, placement: Placement, *, spare_weights: bool, recycle: bool = False) -> None:
        """Copy the arrays to the tiers of ``placement``, and move their charges.

        No transfer may run.

        With ``spare_weights``, the old weights stay allocated and charged, as the chunk's buffer.
        With ``recycle``, host arrays come from the runtime's spare buffers, and go back there.
        """
        self.wait_for_update()
        tiers, tier, working = self.tiers, placement.tier, placement.working_tier

        def moved(array: Array, to: Tier, pinned: bool = False) -> Array:
            fresh: Array
            if recycle and to is Tier.HOST:
                fresh = tiers.runtime.spare.take(len(array), array.dtype, tiers.on_host)
            else:
                fresh = tiers.uncharged_zeros(to, len(array), array.dtype, pinned=pinned)
            arrays.copy(fresh, array)
            return fresh

        # Nothing is replaced until all is allocated, in case memory runs out.
        weights, grad, remainder = self.weights, self.grad, self.remainder
        state, scales = self.optimizer_state, self.scales
        if working is not self.working_tier or spare_weights:
            weights = moved(weights, working, pinned=True)
        if working is Tier.DEVICE and working is not self.working_tier and not self.filled:
            grad = tiers.uncharged_zeros(working, len(grad), grad.dtype)
        elif working is not self.working_tier:
            if self.filled:  # Transfers add whole shards, so no old values may be left in it.
                self.fill_grad()
            grad = moved(grad, working, pinned=True)
        if tier is not self.tier:
            if self.trainable and remainder is not None:
                remainder = moved(remainder, tier)
            state = {key: moved(array, tier) for key, array in state.items()}
            scales = in_memory(moved(scales, _scale_tier(tier), pinned=True))

        before, old = self.charges(), self._on_host()
        before[self.working_tier] -= weights.nbytes * spare_weights
        self.weights, self.grad, self.remainder = weights, grad, remainder
        self.optimizer_state, self.scales = state, scales
        self.tier, self.working_tier = tier, working
        for each, nbytes in before.items():
            tiers.ledger(each).release(nbytes)
        for each, nbytes in self.charges().items():
            tiers.ledger(each).charge(nbytes, overdraw=True)
        for key in old.keys() - self._on_host().keys() if recycle else ():
            tiers.runtime.spare.keep(old[key], tiers.on_host)

    def _on_host(self) -> dict[int, Tensor]:
        """Return the arrays that ``move`` could take off the host, by their ids."""
        state = [self.remainder, *self.optimizer_state.values()] * (self.tier is Tier.HOST)
        working = [self.weights, self.grad] * (self.working_tier is Tier.HOST)
        return {id(array): array for array in (*state, *working) if isinstance(array, Tensor)}

    def updated(self) -> bool:
        """Return whether the stored weights have their last update, without blocking."""
        return all(update.done() for update in self.updates)

    def is_idle(self) -> bool:
        """Return whether all of the last update has finished, without blocking."""
        return self.updated() and (self.deferred is None or self.deferred.done())

    def wait_for_update(self, *, keep_prefetched: bool = False) -> None:
        """Block until the optimizer update has finished. A failed update raises on every call.

        The caller may go on to write the arrays, so any prefetched copy of them is disowned.
        """
        if not keep_prefetched:
            self.prefetched = None
        self.wait_for_weights()
        if (deferred := self.deferred) is not None:
            await_result(deferred)
            self.deferred = None

    def wait_for_weights(self) -> None:
        """Block until the stored weights may be read."""
        started = time.monotonic()
        for update in self.updates:
            while not (update.done() or wait([update], _POLL_SECONDS).done):
                signals.deliver_if_stuck(started)  # One on disk may take minutes.
            await_result(update)
        self.updates = []

    def fail_with(self, error: Exception) -> None:
        """Make every later ``wait_for_update`` raise ``error``, as after a failed update."""
        self.updates.insert(0, failed := Future[None]())
        failed.set_exception(error)

    def read_master(self, part: slice, where: torch.device | None = None) -> Tensor:
        """Return master values. They may be the stored memory itself.

        ``where`` is the device on which the two halves of a split master are joined.
        """
        self.wait_for_update()
        if self.format.codec is not None:
            return read_values(self.format.codec, self.weights, part, self.format.compute_dtype)
        if self.remainder is None:
            return read(self.weights, part)
        if self.format.has_separate_master:
            return read(self.remainder, part)
        numel, dtype = part.stop - part.start, self.format.master_dtype
        master = torch.empty(numel, dtype=dtype, device=where or self.where)
        for block in blocks(slice(0, numel)):
            halves = (read(x, shifted(block, part.start)) for x in (self.weights, self.remainder))
            master[block] = self.format.to_master(*(half.to(master.device) for half in halves))
        return master

    def write_master(self, part: slice, values: Tensor, spare_tier: Tier | None = None) -> None:
        """Store ``values`` as the masters of a range: rounded weights, and their remainder.

        A frozen shard gets a remainder if the values need one, in ``spare_tier`` if the plan has
        room there.
        """
        assert self.format.codec is None, "quantized weights are never written"
        self.wait_for_update()
        if self.remainder is None and not is_exact_in(values, self.format.stored_dtype):
            self._add_remainder(spare_tier)
        for block in blocks(slice(0, len(values))):
            at = shifted(block, part.start)
            stored, remainder = self.format.from_master(values[block])
            write(self.weights, at, stored)
            if self.remainder is not None and remainder is not None:
                write(self.remainder, at, remainder)

    def _add_remainder(self, tier: Tier | None) -> None:
        """Allocate a frozen shard's remainder in ``tier``, or with None, wherever there is room."""
        format, numel = self.format.with_remainder(), len(self.weights)
        if (dtype := format.remainder_dtype) is None:
            return
        if tier is None:
            purpose = "the exact values of frozen weights"
            self.remainder = self.tiers.unplanned_zeros(numel, dtype, purpose)
        else:
            self.remainder = self.tiers.zeros(tier, numel, dtype)
        self.format = format
        for part in blocks(slice(0, numel)) if format.has_separate_master else ():
            write(self.remainder, part, read(self.weights, part))

    def edit_master(self, part: slice, values: Tensor, *, undoable: bool) -> None:
        """Store the user's edit of masters that the user sees in the dtype of ``values``.

        If that is narrower, elements that the user left alone, or changed back, keep their exact
        master.
        """
        dtype = self.format.master_dtype
        if values.itemsize >= dtype.itemsize or not self.trainable:
            return self.write_master(part, values)
        if undoable:
            self.keep_for_undo(values.dtype)
        for block in blocks(slice(0, len(values))):
            at, edited = shifted(block, part.start), values[block]
            result = edited.to(dtype)
            earlier = [] if self._before_edits is None else [read(self._before_edits, at)]
            for master in (each.to(edited.device) for each in (self.read_master(at), *earlier)):
                result = torch.where(differing(master.to(edited.dtype), edited), result, master)
            self.write_master(at, result)

    def differs(self, weights: Tensor) -> Tensor:
        """Return which elements differ in any bit from the stored working weights."""
        self.wait_for_update()
        return differing(weights, read(self.weights).to(self.format.compute_dtype))

    def keep_for_undo(self, seen_as: torch.dtype) -> None:
        """Copy the masters until the next step, if an edit in ``seen_as`` would lose bits.

        The user may swap an EMA in, save it, and swap the weights back.
        """
        parts = blocks(slice(0, len(self.weights)))
        if self._before_edits is not None or self.format.master_dtype == seen_as:
            return
        if all(is_exact_in(self.read_master(part), seen_as) for part in parts):
            return
        purpose = "the masters of edited half-precision weights until the next step"
        masters = self.tiers.unplanned_zeros(len(self.weights), self.format.master_dtype, purpose)
        for part in parts:
            write(masters, part, self.read_master(part))
        self._before_edits = masters

    def forget_undo(self) -> None:
        """Free the copy that ``keep_for_undo`` made."""
        if self._before_edits is not None:
            self.tiers.release_unplanned(self._before_edits)
            self._before_edits = None

    def take_edits(self, weights: Tensor, changed: Tensor) -> None:
        """Store the ``changed`` elements of edited working ``weights`` as the new masters.

        The other elements, and those that were changed back, keep their exact master.
        """
        if self.remainder is None:
            with editing(self.weights) as stored:
                torch.where(changed, weights, stored, out=stored)
            return
        for part in blocks(slice(0, len(weights))):
            master = self.read_master(part).to(weights.device)
            master = torch.where(changed[part], weights[part], master)
            if self._before_edits is not None:
                earlier = read(self._before_edits, part).to(weights.device)
                undone = self.format.from_master(earlier)[0] == weights[part]
                master = torch.where(undone, earlier, master)
            self.write_master(part, master)

    def fill_grad(self) -> None:
        """Zero the pieces of ``grad`` that hold no gradient, so that the whole array is valid."""
        self.wait_for_update()
        for slot in self._slots:
            if slot not in self.filled:
                arrays.zero(self.grad, slot.piece)
        self.filled, self.norms_valid = set(self._slots), False

    def forget_grad(self) -> None:
        """Mark all of ``grad`` as holding no gradient, without writing to it."""
        self.filled = set()
        self.carry.clear()

    def before_adding(self, key: Hashable, terms: int = 1) -> None:
        """Count ``terms`` more additions to ``grad``, and move a long sum to the fp32 carry first.

        ``key`` is the slot that they go to, or None for the whole shard.
        """
        if self.carry.is_due(key, terms):
            self.reduced.synchronize()
            self.fill_grad()
            self.carry.take(self.grad, key, terms)
            self.filled = set()

    def complete_grad(self) -> None:
        """In a barrier, add the fp32 carry back, so that ``grad`` is the whole sum."""
        if self.carry.in_use:
            self.reduced.synchronize()
            self.fill_grad()
            self.carry.join(self.grad)

    def record_norms(self, grad: Tensor) -> None:
        """Record the norm of each slot's piece of ``grad``, without a host sync."""
        if self._kept:
            pieces = [grad[self._slots[index].piece] for index in self._kept]
            found = norms(pieces, self.format.master_dtype)
            self.norms[self._kept[0] : self._kept[-1] + 1] = found
