"""The bookkeeping behind every ``.grad`` of one model, whose values live in the shards.

Scaling and zeroing a gradient are only recorded here. The update applies them, or
``GradReconciler`` does before the next backward.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.config import format_size
from overbrim.engine.barrier import Barrier
from overbrim.engine.grads.grad_norms import GradNorms
from overbrim.engine.grads.own_grads import OwnGrads
from overbrim.engine.grads.sharded_grad import GradSource, ShardedGrad, has_left_shards, values_of
from overbrim.engine.grads.weak_tensor import WeakTensor
from overbrim.errors import DoesNotFit, RankFailure, Unsupported
from overbrim.memory import arrays
from overbrim.placement import TERMS_IN_A_SUM, Tier
from overbrim.platform.torch_private import internals

_READ = "clip_grad_norm_ (or another use of .grad)"


@dataclass(eq=False)
class _Entry:
    """One parameter's gradient, from its first arrival until it is cleared."""

    sharded_grad: ShardedGrad
    used: bool = False  # this rank computed it; once settled, any rank did
    zeroed: bool = False
    has_graph: bool = False
    factors: list[Any] = field(default_factory=list)


@functools.cache
def _meta_tensor(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    with internals.plain_torch():
        return torch.empty(shape, dtype=dtype, device="meta")


def _refuse_drifting_sum(missing_bytes: int) -> None:
    """Raise if a long half-precision sum lacked ``missing_bytes`` to continue in fp32."""
    if missing_bytes:
        raise DoesNotFit(
            f"A half-precision sum of more than {TERMS_IN_A_SUM} micro-batches drifts, and neither "
            "the host nor the device has room to continue it in fp32. These gradients cannot be "
            "used, and the weights are unchanged. Raise host_memory by "
            f"{format_size(missing_bytes)}; or set gradients='fp32', which takes half as much and "
            "is part of the plan; or accept the drift with gradients='working'."
        )


class GradStore:
    """Receives gradients from backward, and serves what each ``ShardedGrad`` is asked.

    Autograd's thread calls it in backward, and the user's at other times. A gradient's true value
    is the stored one times its entry's ``factors``, divided by ``loss_scale``; or zero if it is
    ``zeroed``. Stored gradients are read and written only inside a barrier. While ``own.shown``,
    the user's reads and edits go to this rank's buckets instead, and none is collective.
    """

    def __init__(self, chunks: Sequence[Chunk], barrier: Barrier) -> None:
        self._grad_reducer, self._barrier = barrier.grad_reducer, barrier
        self._mesh, self._device = barrier.mesh, barrier.device
        self.follow_chunks(chunks)
        self.entries: dict[Slot, _Entry] = {}
        self.own = OwnGrads(self._grad_reducer)
        self._last_assigned: Slot | None = None
        self.loss_scale = 1.0  # the scale that the stored values carry
        self._ran_backward = False  # on this rank, since the ranks last shared their use
        # In fp16, a backward from a loss that we did not scale has added to the stored values.
        self.lacks_our_scale = False
        self.met_grad_scaler = False  # one has unscaled gradients since the last backward

    def follow_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Keep gradients for the trainable ones among ``chunks``.

        Call it again after unfreezing.
        """
        self.chunks = [chunk for chunk in chunks if chunk.shard.trainable]
        self.slots = [slot for chunk in self.chunks for slot in chunk.slots]
        self.norms = GradNorms(self.chunks, self._mesh.shards, self._device.where)
        self.use_is_shared = False  # True once the ranks have exchanged which gradients they got
        self.may_be_edited = True  # the user may have touched ``.grad`` since the last reconcile

    # --- Backward ---

    def begin_backward(self, *, lacks_our_scale: bool) -> None:
        self._ran_backward, self.met_grad_scaler = True, False
        self.lacks_our_scale |= lacks_our_scale

    def receive(self, slot: Slot, grad: Tensor) -> None:
        """Hand a new local gradient to the reducer, and set ``.grad`` to the ``ShardedGrad``."""
        entry = self.entries.get(slot) or self._open(slot)
        entry.used, self.norms.values, self.use_is_shared = True, None, False
        entry.has_graph |= grad.requires_grad
        slot.param.grad = entry.sharded_grad  # Set first, so that zero_grad works after an error.
        self._grad_reducer.add(slot, grad.to_dense() if grad.layout != torch.strided else grad)
        self.own.count(slot)

    def restore_sharded_grad(self, slot: Slot) -> None:
        """Put the ``ShardedGrad`` back in ``.grad``, if the slot has a stored gradient."""
        if slot in self.entries:
            slot.param.grad = self.entries[slot].sharded_grad

    def check_sums(self) -> None:
        """Raise if a long sum on this rank had no room to continue in fp32."""
        _refuse_drifting_sum(self._missing_carry_bytes())

    def _missing_carry_bytes(self) -> int:
        """Return the memory that this rank's long sums lacked to continue in fp32."""
        return sum(chunk.shard.carry.missing_bytes for chunk in self.chunks)

    def expect_all(self) -> None:
        """Give every parameter that requires grad a ``ShardedGrad``, used by this rank or not.

        Another rank may use it, and clipping must then count it here too.
        """
        self.norms.values, self.use_is_shared = None, False
        for slot in self.slots:
            if slot not in self.entries and slot.param.requires_grad:
                slot.param.grad = self._open(slot).sharded_grad
        self.own.begin_backward()

    def _open(self, slot: Slot) -> _Entry:
        """Create and return the entry for a slot's gradient."""
        slot.check_unchanged()
        self.entries[slot] = _Entry(self._new_sharded_grad(slot))
        self.own.start([slot])
        return self.entries[slot]

    def _new_sharded_grad(self, slot: Slot) -> ShardedGrad:
        like = _meta_tensor(slot.shape, slot.dtype)
        return ShardedGrad(GradSource(self, slot), like, self._device.where)

    # --- Gradients that become plain tensors ---

    def assign(self, slot: Slot, grad: Tensor) -> None:
        """Make ``grad``, whose values have left the shards, the parameter's ``.grad``.

        The previous such gradient is re-sharded if the user has dropped it, so that a loop over all
        gradients holds few unsharded ones.
        """
        with internals.plain_torch():
            if self._last_assigned is not None and self._last_assigned is not slot:
                self._return_to_shards(self._last_assigned)
            self.set_grad(slot, grad)
            self._last_assigned = slot

    def retype(self, slot: Slot) -> None:
        """Give ``.grad`` the dtype that its parameter has just been cast to."""
        grad, entry = slot.param.grad, self.entries.get(slot)
        if entry is not None and grad is entry.sharded_grad:
            slot.param.grad = entry.sharded_grad = self._new_sharded_grad(slot)
        elif grad is not None:
            slot.param.grad = values_of(grad).to(slot.dtype)

    def set_grad(self, slot: Slot, grad: Tensor) -> None:
        """Set ``.grad`` to the user's tensor, and give the entry a fresh ``ShardedGrad``."""
        slot.param.grad, self.may_be_edited = grad, True
        if slot in self.entries:  # The old one may keep the user's tensor alive.
            self.entries[slot].sharded_grad = self._new_sharded_grad(slot)

    def _return_to_shards(self, slot: Slot) -> None:
        """Re-shard an unsharded gradient if ``.grad`` is the only reference to it. Collective.

        To find out, it clears ``.grad`` and sees whether weak references to the tensor survive.
        """
        grad: Any = slot.param.grad
        if slot not in self.entries or not (has_left_shards(grad) and slot.is_unchanged()):
            return
        itself, weak = weakref.ref(grad), WeakTensor(values_of(grad))
        values = values_of(grad).clone(memory_format=torch.contiguous_format)
        slot.param.grad = grad = None
        slot.param.grad = weak() if itself() is None else itself()
        if slot.param.grad is None:
            slot.param.grad = self.entries[slot].sharded_grad
            self.write(slot, values)

    def writable(self, slot: Slot) -> arrays.Array:
        """In a barrier, return the shard's gradient array, ready for an edit.

        Its norms are reset.
        """
        shard = slot.chunk.shard
        if shard.tier is not Tier.DEVICE:
            shard.reduced.synchronize()
            shard.wait_for_update()
        shard.carry.drop_residue()
        shard.norms_valid, self.norms.values = False, None
        return shard.grad

    # --- Settled: all reduces are done, and the ranks know each gradient's use and norm ---

    def settle_in_barrier(self) -> None:
        """Agree with the other ranks on which gradients exist, and measure their norms."""
        self._agree_on_use()
        self.own.end()
        if self.norms.values is None or self._mesh.size > 1:
            self.norms.measure(self.entries, self.loss_scale)

    def _agree_on_use(self) -> None:
        """In a barrier, keep the stored gradients from being discarded, and agree on which exist.

        All ranks raise if any rank's long sum had no room to continue in fp32.
        """
        self._barrier.communicator.claim_gradients()
        self.may_be_edited = True
        if self._mesh.size == 1:
            self.check_sums()
            return
        # Exchange a flag first, or a loop over the gradients would send the whole list each time.
        mine = torch.tensor([self.use_is_shared, self._missing_carry_bytes()], device="cpu")
        use_is_shared, missing_bytes = self._mesh.world.exchange(mine).unbind(1)
        _refuse_drifting_sum(int(missing_bytes.max()))
        if not use_is_shared.all():
            self._share_use()

    def _share_use(self) -> None:
        """Exchange which gradients each rank computed. Set ``.grad`` to None where no rank did.

        A rank that ran no backward also learns the loss scale that the others' gradients carry.
        """
        self.use_is_shared = True
        mine = [slot in self.entries and self.entries[slot].used for slot in self.slots]
        row = [self.loss_scale * self._ran_backward, *mine]
        rows = self._mesh.world.exchange(torch.tensor(row, dtype=torch.float64, device="cpu"))
        loss_scale, *used = rows.amax(0).tolist()
        self.loss_scale, self._ran_backward = loss_scale or self.loss_scale, False
        for slot, anywhere in zip(self.slots, used, strict=True):
            entry = self.entries.get(slot)
            if anywhere and entry is None:
                entry = self._open(slot)
                slot.param.grad = entry.sharded_grad
            if entry is not None and anywhere:
                entry.used = True
            elif entry is not None and slot.param.grad is self.entries.pop(slot).sharded_grad:
                slot.param.grad = None  # If clipping holds the ShardedGrad, it reads as zeros.

    def agreed_factors(self, slots: Sequence[Slot]) -> dict[Slot, float]:
        """Return the product of each gradient's pending factors. Collective; syncs with the device.

        The least over the ranks is taken. Ranks that differ raise, unless rank-local parameters
        explain it.
        """
        # Clipping gives all gradients the same tensor.
        tensors = {f for s in slots for f in self.entries[s].factors if isinstance(f, Tensor)}
        values: dict[int, float] = {}
        for where in {tensor.device for tensor in tensors}:
            there = [tensor for tensor in tensors if tensor.device == where]
            values |= zip(map(id, there), torch.stack(there).tolist(), strict=True)
        mine = [math.prod(values.get(id(f), f) for f in self.entries[s].factors) for s in slots]
        rows = self._mesh.world.exchange(torch.tensor(mine, dtype=torch.float64, device="cpu"))
        least = rows.amin(0)
        agree = torch.isclose(rows, least, rtol=1e-5, atol=0) | ~least.isfinite()
        if not (self._barrier.has_local_parameters or agree.all()):
            raise RankFailure(
                f"The ranks scaled the gradient of {slots[int(agree.all(0).int().argmin())].name} "
                "differently. It is their shared mean, so clip or scale it alike on every rank; "
                "to weight ranks differently, scale their losses."
            )
        return dict(zip(slots, least.tolist(), strict=True))

    def for_update(self, slots: Sequence[Slot]) -> tuple[dict[Slot, float], list[Slot]]:
        """Once settled, return each gradient's scale, and the slots that are not finite.

        Collective.

        Stored value times scale is the true gradient. Slots without a gradient are left out.
        """
        assert self.norms.values is not None
        slots = [slot for slot in slots if slot in self.entries]
        norms = self.norms.values.tolist()
        if math.inf in norms:
            self.norms.remeasure_overflowed(set(slots))
            norms = self.norms.values.tolist()
        factors = self.agreed_factors(slots)
        broken = [slot for slot in slots if not math.isfinite(norms[self.norms.index_of[slot]])]
        broken = broken or [slot for slot in slots if not math.isfinite(factors[slot])]
        return {slot: factors[slot] / self.loss_scale for slot in slots}, broken

    def overwrite(self, slot: Slot, piece: Tensor) -> float:
        """In a step's barrier, replace this rank's piece of a gradient. Return its new scale."""
        self.entries[slot].factors = []
        arrays.write(self.writable(slot), slot.piece, piece * self.loss_scale)
        return 1 / self.loss_scale

    # --- What a ShardedGrad asks for ---

    def settle(self) -> None:
        """Finish all reduces and measure the norms in a barrier, unless that is done.

        Collective.
        """
        if self.norms.values is None:
            with internals.plain_torch(), self._barrier.enter(_READ):
                self.settle_in_barrier()

    def norm(self, slot: Slot) -> Tensor:
        """Return the L2 norm of a true gradient, from the stored norms.

        Collective unless settled.
        """
        if self.own.shown:
            return torch.linalg.vector_norm(self._read_own(slot, slot.chunk.format.master_dtype))
        self.settle()
        norms, index = self.norms.values, self.norms.index_of[slot]
        assert norms is not None
        dtype, entry = slot.chunk.format.master_dtype, self.entries.get(slot)
        as_stored = entry is not None and not (entry.zeroed or entry.factors)
        if as_stored and dtype == torch.float32 and slot in self.norms.ready:
            return self.norms.ready.pop(slot)
        with internals.plain_torch():
            if entry is not None and entry.factors and norms[index].isinf():
                with self._barrier.enter(_READ):
                    self.norms.remeasure_overflowed()
            return self._true_values(slot, norms[index].clone(), magnitude=True).to(dtype.to_real())

    def _true_values(self, slot: Slot, stored: Tensor, *, magnitude: bool = False) -> Tensor:
        """Apply pending zeroing, factors and unscaling to ``stored``, in place.

        ``magnitude`` drops the factors' signs, for a norm.
        """
        entry = self.entries.get(slot)
        if entry is None or entry.zeroed:
            return stored.zero_()
        for factor in entry.factors:
            stored.mul_(abs(factor) if magnitude else factor)
        return stored if self.loss_scale == 1 else stored.div_(self.loss_scale)

    def zero(self, slot: Slot) -> None:
        """Record that a gradient is zero. The stored values are cleared later."""
        if self.own.holds(slot):
            self._edit_own(slot, Tensor.zero_)
        elif (entry := self.entries.get(slot)) is not None:
            entry.zeroed, entry.factors, self.may_be_edited = True, [], True

    def scale_by(self, slot: Slot, factor: Any) -> None:
        """Record that a gradient is multiplied by ``factor``, which nobody may edit afterwards."""
        if self.own.shown:
            self._edit_own(slot, lambda stored: stored.mul_(factor))
        elif (entry := self.entries.get(slot)) is not None and not entry.zeroed:
            entry.factors.append(factor)
            self.may_be_edited = True

    def unscale(self, slots: Sequence[Slot], factor: float, overflowed: bool) -> bool:
        """For ``GradScaler``, multiply gradients by ``factor``. Collective.

        Return whether one of them is not finite, or any rank passed ``overflowed``.
        """
        with internals.plain_torch(), self._barrier.enter("GradScaler.unscale_"):
            self.settle_in_barrier()
            if self.loss_scale != 1:
                raise Unsupported(
                    "The loss was scaled twice: by a GradScaler, and by optimizer.backward or "
                    "accelerator.backward. Call scaler.scale(loss).backward(), or drop the scaler."
                )
            slots = [s for s in slots if s in self.entries and not self.entries[s].zeroed]
            overflowed |= bool(self.for_update(slots)[1])
            for slot in slots:
                self.scale_by(slot, factor)
            self.met_grad_scaler = True
            return any(self._mesh.world.exchange_objects(overflowed))

    def read(self, slot: Slot) -> Tensor:
        """Return an unsharded copy of a true gradient, in the parameter's dtype. Collective."""
        if slot in self.entries and self.entries[slot].has_graph:
            raise Unsupported(
                f"The gradient of {slot.name} came from backward(create_graph=True), and its "
                "graph is not kept. To differentiate gradients, use torch.autograd.grad."
            )
        if self.own.shown:
            return self._read_own(slot, slot.dtype)
        with internals.plain_torch(), self._barrier.enter(f"a use of {slot.name}.grad"):
            self._agree_on_use()
            shard = slot.chunk.shard
            shard.complete_grad()
            shard.reduced.synchronize()
            if slot not in shard.filled:
                shard.fill_grad()
            whole = slot.assemble(arrays.read(shard.grad, slot.piece), self._device.where)
            whole = whole.to(torch.promote_types(whole.dtype, slot.dtype))
            return self._true_values(slot, whole).to(slot.dtype)

    def write(self, slot: Slot, whole: Tensor) -> None:
        """Replace a stored gradient with rank 0's ``whole``, and drop pending factors.

        Collective.
        """
        if self.own.shown:
            self._write_own(slot, whole)
            return
        with internals.plain_torch(), self._barrier.enter(f"an edit of {slot.name}.grad"):
            if (entry := self.entries.get(slot)) is not None:
                entry.zeroed, entry.factors = False, []
                self._mesh.world.broadcast(whole)  # Replicas must not drift apart.
                shard = slot.chunk.shard
                shard.complete_grad()
                stored, piece = self.writable(slot), slot.cut(whole)
                if slot not in shard.filled:
                    shard.fill_grad()
                piece = piece.to(torch.promote_types(piece.dtype, slot.chunk.grad_dtype))
                arrays.write(stored, slot.piece, piece * self.loss_scale)

    # --- This rank's own gradients, under no_sync ---

    def _read_own(self, slot: Slot, dtype: torch.dtype) -> Tensor:
        with internals.plain_torch():
            if (stored := self.own.stored(slot)) is None:
                return torch.zeros(slot.shape, dtype=dtype, device=self._device.where)
            return (stored.to(torch.promote_types(stored.dtype, dtype)) / self.loss_scale).to(dtype)

    def _edit_own(self, slot: Slot, edit: Callable[[Tensor], object]) -> None:
        with internals.plain_torch():
            if (stored := self.own.stored(slot)) is not None:
                edit(stored)

    def _write_own(self, slot: Slot, whole: Tensor) -> None:
        with internals.plain_torch():
            scaled = whole.to(torch.promote_types(whole.dtype, torch.float32)) * self.loss_scale
            if (stored := self.own.stored(slot)) is not None:
                stored.copy_(scaled)
            elif scaled.any():  # Zeros leave it unused, so that the optimizer may skip it.
                self.receive(slot, scaled)
