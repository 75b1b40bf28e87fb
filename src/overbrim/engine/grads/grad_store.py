"""Keep the stored gradients in step with what the program does to ``.grad``.

``zero_grad`` of a model or an optimizer only sets attributes, so clearing is found afterwards:
by the next backward or step. Scaling is noted, and applied inside the update.
"""

from __future__ import annotations

import math
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.config import format_size
from overbrim.engine.barrier import Barrier
from overbrim.engine.grads.grad_reducer import GradReducer
from overbrim.engine.grads.sharded_grad import GradSource, ShardedGrad, values_of
from overbrim.engine.grads.weak_tensor import WeakTensor
from overbrim.errors import DoesNotFit, RankFailure, Unsupported
from overbrim.memory import arrays
from overbrim.placement import TERMS_IN_A_SUM, Tier
from overbrim.platform.torch_private import internals

_READ = "clip_grad_norm_ (or another use of .grad)"


@dataclass(eq=False)
class _Entry:
    sharded_grad: ShardedGrad
    used: bool = False  # by this rank; after a settle, by any
    zeroed: bool = False
    has_graph: bool = False
    factors: list[Any] = field(default_factory=list)


def _has_left_shards(grad: Tensor) -> bool:
    return isinstance(grad, ShardedGrad) and grad.source.values is not None


def _refuse_drifting_sum(missing_bytes: int) -> None:
    if missing_bytes:
        raise DoesNotFit(
            f"A half-precision sum of more than {TERMS_IN_A_SUM} micro-batches drifts, and neither "
            "the host nor the device has room to continue it in fp32. These gradients cannot be "
            "used, and the weights are unchanged. Raise host_memory by "
            f"{format_size(missing_bytes)}; or set gradients='fp32', which takes half as much and "
            "is part of the plan; or accept the drift with gradients='working'."
        )


class GradStore:
    """The bookkeeping behind every ``.grad`` of one model.

    Autograd's thread calls it in backward, and the user's at other times. A gradient's true value
    is the stored one times its entry's ``factors``, over ``loss_scale``; or zero if it is
    ``zeroed``. Stored gradients are read and written only inside a barrier.
    """

    def __init__(
        self, chunks: Sequence[Chunk], grad_reducer: GradReducer, barrier: Barrier
    ) -> None:
        self._norms: Tensor | None = None  # of the stored values, while they are settled
        self.keep_for(chunks)
        self._grad_reducer, self._barrier = grad_reducer, barrier
        self._mesh, self._device = barrier.mesh, barrier.device
        self._entries: dict[Slot, _Entry] = {}
        self._ready_norms: dict[Slot, Tensor] = {}
        # Tensors that the program assigned and still has, with their versions. They are taken into
        # the shards for one backward or step.
        self._borrowed: dict[Slot, tuple[Tensor, int]] = {}
        self._last_assigned: Slot | None = None
        self._use_is_shared = False
        self.loss_scale = 1.0  # that of the stored values
        self.may_be_edited = True  # the program may have touched ``.grad`` since ``reconcile``

    def keep_for(self, chunks: Sequence[Chunk]) -> None:
        """Keep the gradients of those chunks that are trainable. More may become so."""
        self._chunks = [chunk for chunk in chunks if chunk.shard.trainable]
        self.slots = [slot for chunk in self._chunks for slot in chunk.slots]
        self._numbers = {slot: number for number, slot in enumerate(self.slots)}
        self._norms, self._use_is_shared, self.may_be_edited = None, False, True

    # --- Backward ---

    def receive(self, slot: Slot, grad: Tensor) -> None:
        entry = self._entries.get(slot) or self._open(slot)
        entry.used, self._norms, self._use_is_shared = True, None, False
        entry.has_graph |= grad.requires_grad
        slot.param.grad = entry.sharded_grad  # First: after an error, zero_grad must find it.
        self._grad_reducer.add(slot, grad.to_dense() if grad.layout != torch.strided else grad)

    def restore_sharded_grad(self, slot: Slot) -> None:
        if slot in self._entries:
            slot.param.grad = self._entries[slot].sharded_grad

    def check_sums(self) -> None:
        """Raise if a long sum on this rank had no room to continue in fp32."""
        _refuse_drifting_sum(self._missing_carry_bytes())

    def _missing_carry_bytes(self) -> int:
        return sum(chunk.shard.carry.missing_bytes for chunk in self._chunks)

    def expect_all(self) -> None:
        """Another rank may use what this one does not, and clipping must count that too."""
        self._norms, self._use_is_shared = None, False
        for slot in self.slots:
            if slot not in self._entries and slot.param.requires_grad:
                slot.param.grad = self._open(slot).sharded_grad

    def _open(self, slot: Slot) -> _Entry:
        slot.check_unchanged()
        self._entries[slot] = _Entry(self._new_sharded_grad(slot))
        return self._entries[slot]

    def _new_sharded_grad(self, slot: Slot) -> ShardedGrad:
        like = torch.empty(slot.shape, dtype=slot.dtype, device="meta")
        return ShardedGrad(GradSource(self, slot), like, self._device.where)

    # --- Catching up with the program ---

    def reconcile(self, loss_scale: float | None = None) -> None:
        """Apply clearing and assignment. Before a backward, which names its scale, all else too."""
        assigned = self._take_in(loss_scale)
        if not assigned:
            return
        for slot, weak in assigned.items():
            if (tensor := weak()) is not None and tensor.layout == torch.strided:
                self._borrowed[slot] = tensor, internals.version(tensor)
        places = Counter(
            id(t) if isinstance(t, ShardedGrad) else t.data_ptr()
            for t, _ in self._borrowed.values()
        )
        for slot, (tensor, _) in self._borrowed.items() if loss_scale is not None else ():
            in_shards = isinstance(tensor, ShardedGrad) and tensor.source.values is None
            if in_shards or (not isinstance(tensor, ShardedGrad) and places[tensor.data_ptr()] > 1):
                self.return_borrowed(changed=False)
                raise Unsupported(
                    f"{slot.name}.grad is also another parameter's gradient, and backward cannot "
                    "add both into one tensor. Assign a clone."
                )

    def return_borrowed(self, *, changed: bool = True) -> None:
        """Make the program's own tensors ``.grad`` again, with what backward has added."""
        while self._borrowed:
            slot = next(iter(self._borrowed))
            tensor, entry = self._borrowed[slot][0], self._entries.get(slot)
            if entry is not None and slot.param.grad is entry.sharded_grad:
                if changed:
                    values_of(tensor).copy_(self.read(slot))
                    entry.sharded_grad.source.values = values_of(tensor)
                self._renew(slot, tensor)
            del self._borrowed[slot]

    def assign(self, slot: Slot, grad: Tensor) -> None:
        """``grad`` has left its shards. The one that did so before returns, if it is unused."""
        with internals.plain_torch():
            if self._last_assigned is not None and self._last_assigned is not slot:
                self._return_to_shards(self._last_assigned)
            self._renew(slot, grad)
            self._last_assigned = slot

    def retype(self, slot: Slot) -> None:
        """The parameter has been cast, and its ``.grad`` follows."""
        grad, entry = slot.param.grad, self._entries.get(slot)
        if entry is not None and grad is entry.sharded_grad:
            slot.param.grad = entry.sharded_grad = self._new_sharded_grad(slot)
        elif grad is not None:
            slot.param.grad = values_of(grad).to(slot.dtype)

    def _renew(self, slot: Slot, grad: Tensor) -> None:
        slot.param.grad, self.may_be_edited = grad, True
        if slot in self._entries:  # The old one may refer to the program's tensor.
            self._entries[slot].sharded_grad = self._new_sharded_grad(slot)

    def _return_to_shards(self, slot: Slot) -> None:
        grad: Any = slot.param.grad
        if slot not in self._entries or not (_has_left_shards(grad) and slot.is_unchanged()):
            return
        itself, weak = weakref.ref(grad), WeakTensor(values_of(grad))
        values = values_of(grad).clone(memory_format=torch.contiguous_format)
        slot.param.grad = grad = None
        slot.param.grad = weak() if itself() is None else itself()
        if slot.param.grad is None:
            slot.param.grad = self._entries[slot].sharded_grad
            self.write(slot, values)

    def _take_in(self, loss_scale: float | None) -> dict[Slot, WeakTensor]:
        """Return the tensors that were assigned, which are all in the shards afterwards."""
        for slot, (tensor, version) in list(self._borrowed.items()):  # A backward has failed.
            entry = self._entries.get(slot)
            if entry is None or slot.param.grad is not entry.sharded_grad:
                del self._borrowed[slot]
            elif internals.version(tensor) != version:
                slot.param.grad = self._borrowed.pop(slot)[0]
        found = {slot: slot.param.grad for slot in self.slots}
        for slot, entry in self._entries.items():
            grad, source = found[slot], entry.sharded_grad.source
            if isinstance(grad, ShardedGrad) and grad.is_whole and grad.source is source:
                entry.sharded_grad = grad
        dropped = {s for s, e in self._entries.items() if found[s] is not e.sharded_grad}
        given = {
            slot: grad
            for slot, grad in found.items()
            if grad is not None and (slot in dropped or slot not in self._entries)
        }
        assigned = {slot: values_of(grad) for slot, grad in given.items()}
        cleared = {*dropped, *(s for s, e in self._entries.items() if e.zeroed)}
        ratio = 1.0 if loss_scale is None else loss_scale / self.loss_scale
        scaled = {
            slot
            for slot, entry in self._entries.items()
            if loss_scale is not None and slot not in cleared and (entry.factors or ratio != 1)
        }
        if cleared and len(cleared) == len(self._entries):
            self._grad_reducer.discard()
        elif cleared or scaled:
            self._rewrite(cleared, scaled, ratio)

        for slot in cleared | scaled:
            self._entries[slot].zeroed, self._norms = False, None
        for slot in dropped:
            self._entries.pop(slot).sharded_grad.source.live = self._use_is_shared = False
        self.loss_scale = loss_scale or self.loss_scale
        for slot, grad in assigned.items():
            self.receive(slot, grad * self.loss_scale)
        self.may_be_edited = loss_scale is None
        return {
            slot: WeakTensor(assigned[slot] if _has_left_shards(grad) else grad)
            for slot, grad in given.items()
        }

    def _rewrite(self, cleared: set[Slot], scaled: set[Slot], ratio: float) -> None:
        # The ranks' lists must be the same, so they are part of the barrier's name.
        flags = bytes((slot in cleared) + 2 * (slot in scaled) for slot in self.slots)
        call = f"backward or step after clearing {len(cleared)} and scaling {len(scaled)} gradients"
        with self._barrier.enter(f"{call} (#{zlib.crc32(flags):x})"):
            factors = self._agreed_factors([s for s in self.slots if s in scaled])
            for chunk in self._chunks:
                shard = chunk.shard
                if not any(s in self._entries and s not in cleared for s in chunk.slots):
                    shard.forget_grad()
                if (cleared | scaled).intersection(chunk.slots):
                    shard.complete_grad()
                for slot in shard.filled & (cleared | scaled):
                    stored = self._writable(slot)
                    if slot in cleared:
                        arrays.zero(stored, slot.piece)
                        continue
                    with arrays.editing(stored, slot.piece) as piece:
                        piece.mul_(factors[slot] * ratio)
        for slot in cleared | scaled:
            self._entries[slot].factors = []

    def _writable(self, slot: Slot) -> arrays.Array:
        shard = slot.chunk.shard
        if shard.tier is not Tier.DEVICE:
            shard.reduced.synchronize()
            shard.wait_for_update()
        shard.carry.drop_residue()
        shard.norms_valid, self._norms = False, None
        return shard.grad

    # --- Settled: all reduces are done, and the ranks know each gradient's use and norm ---

    @contextmanager
    def settled(self, call: str) -> Iterator[None]:
        with self._barrier.enter(call):
            self.settle_in_barrier()
            yield

    def settle_in_barrier(self) -> None:
        self._claim()
        self._measure()

    def _claim(self) -> None:
        self._barrier.communicator.claim_gradients()
        self.may_be_edited = True
        if self._mesh.size == 1:
            self.check_sums()
            return
        # Two numbers first, or a loop over the gradients would send the list of uses for each.
        mine = torch.tensor([self._use_is_shared, self._missing_carry_bytes()], device="cpu")
        use_is_shared, missing_bytes = self._mesh.world.exchange(mine).unbind(1)
        _refuse_drifting_sum(int(missing_bytes.max()))
        if not use_is_shared.all():
            self._share_use()

    def _share_use(self) -> None:
        self._use_is_shared = True
        mine = [slot in self._entries and self._entries[slot].used for slot in self.slots]
        used = self._mesh.world.exchange(torch.tensor(mine, device="cpu")).any(0).tolist()
        for slot, anywhere in zip(self.slots, used, strict=True):
            entry = self._entries.get(slot)
            if anywhere and entry is None:
                entry = self._open(slot)
                slot.param.grad = entry.sharded_grad
            if entry is not None and anywhere:
                entry.used = True
            elif entry is not None and slot.param.grad is self._entries.pop(slot).sharded_grad:
                slot.param.grad = None  # The ShardedGrad, which clipping may hold, reads as zeros.

    def _measure(self) -> None:
        if self._norms is not None and self._mesh.size == 1:
            return
        for chunk in self._chunks:
            shard = chunk.shard
            wanted = [slot for slot in chunk.slots if slot in self._entries]
            shard.complete_grad()
            if not shard.filled.issuperset(wanted):
                shard.reduced.synchronize()
                shard.fill_grad()
            if wanted and not shard.norms_valid:
                shard.record_norms(arrays.read(shard.grad))
                shard.norms_valid = True
        empty = torch.empty(0, dtype=torch.float64, device=self._device.where)
        norms = torch.cat([empty, *(chunk.shard.norms for chunk in self._chunks)])
        if self._mesh.shards.size > 1 and self.slots:
            self._mesh.shards.all_reduce(norms.square_())
            norms.sqrt_()
        self._norms = norms
        # Clipping asks for each once, and a kernel for each would keep the update waiting.
        ready = norms.float().div_(self.loss_scale).unbind()
        self._ready_norms = dict(zip(self.slots, ready, strict=True))

    def _measure_widely(self) -> None:
        """The squares of a finite gradient can overflow fp32. Take such norms again, in fp64."""
        assert self._norms is not None
        for number in self._norms.isinf().nonzero().flatten().tolist():
            slot, square = self.slots[number], self._norms.new_zeros(1)
            slot.chunk.shard.reduced.synchronize()
            for part in arrays.blocks(slot.piece):
                values = arrays.read(slot.chunk.shard.grad, part).abs().double()
                square += values.square_().sum().item()
            self._mesh.shards.all_reduce(square)
            self._norms[number] = square.sqrt()[0]
            if not square.isfinite():
                return  # The step will be skipped.

    def _agreed_factors(self, slots: Sequence[Slot]) -> dict[Slot, float]:
        """Return the pending scale of each gradient. Collective; waits for the device."""
        tensors = [f for s in slots for f in self._entries[s].factors if isinstance(f, Tensor)]
        values: dict[int, float] = {}
        for where in {tensor.device for tensor in tensors}:
            there = [tensor for tensor in tensors if tensor.device == where]
            values |= zip(map(id, there), torch.stack(there).tolist(), strict=True)
        mine = [math.prod(values.get(id(f), f) for f in self._entries[s].factors) for s in slots]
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
        """While settled: return each gradient's true scale, and those that are not finite."""
        assert self._norms is not None
        slots = [slot for slot in slots if slot in self._entries]
        norms = self._norms.tolist()
        if math.inf in norms:
            self._measure_widely()
            norms = self._norms.tolist()
        factors = self._agreed_factors(slots)
        broken = [slot for slot in slots if not math.isfinite(norms[self._numbers[slot]])]
        broken = broken or [slot for slot in slots if not math.isfinite(factors[slot])]
        return {slot: factors[slot] / self.loss_scale for slot in slots}, broken

    def overwrite(self, slot: Slot, piece: Tensor) -> float:
        """Within a step's barrier: store this rank's piece of a gradient, and return its scale."""
        self._entries[slot].factors = []
        arrays.write(self._writable(slot), slot.piece, piece * self.loss_scale)
        return 1 / self.loss_scale

    # --- What a ShardedGrad asks for ---

    def settle(self) -> None:
        if self._norms is None:
            with internals.plain_torch(), self.settled(_READ):
                pass

    def norm(self, slot: Slot) -> Tensor:
        self.settle()
        assert self._norms is not None
        dtype, entry = slot.chunk.format.master_dtype, self._entries.get(slot)
        as_stored = entry is not None and not (entry.zeroed or entry.factors)
        if as_stored and dtype == torch.float32 and slot in self._ready_norms:
            return self._ready_norms.pop(slot)
        with internals.plain_torch():
            if entry is not None and entry.factors and self._norms[self._numbers[slot]].isinf():
                with self._barrier.enter(_READ):
                    self._measure_widely()
            norm = self._norms[self._numbers[slot]].clone()
            return self._true_values(slot, norm, magnitude=True).to(dtype.to_real())

    def _true_values(self, slot: Slot, stored: Tensor, *, magnitude: bool = False) -> Tensor:
        entry = self._entries.get(slot)
        if entry is None or entry.zeroed:
            return stored.zero_()
        for factor in entry.factors:
            stored.mul_(abs(factor) if magnitude else factor)
        return stored if self.loss_scale == 1 else stored.div_(self.loss_scale)

    def zero(self, slot: Slot) -> None:
        if (entry := self._entries.get(slot)) is not None:
            entry.zeroed, entry.factors, self.may_be_edited = True, [], True

    def scale_by(self, slot: Slot, factor: Any, *, invert: bool) -> None:
        if (entry := self._entries.get(slot)) is None or entry.zeroed:
            return
        if isinstance(factor, Tensor):  # A copy: its owner may edit it before the step.
            factor = factor.detach().to(torch.float64, copy=True)
        if invert:
            factor = torch.as_tensor(factor, dtype=torch.float64).reciprocal()
        entry.factors.append(factor)
        self.may_be_edited = True

    def read(self, slot: Slot) -> Tensor:
        """Return a whole copy of a gradient. Collective."""
        if slot in self._entries and self._entries[slot].has_graph:
            raise Unsupported(
                f"The gradient of {slot.name} came from backward(create_graph=True), and its "
                "graph is not kept. To differentiate gradients, use torch.autograd.grad."
            )
        with internals.plain_torch(), self._barrier.enter(f"a use of {slot.name}.grad"):
            self._claim()
            shard = slot.chunk.shard
            shard.complete_grad()
            shard.reduced.synchronize()
            if slot not in shard.filled:
                shard.fill_grad()
            whole = slot.assemble(arrays.read(shard.grad, slot.piece), self._device.where)
            whole = whole.to(torch.promote_types(whole.dtype, slot.dtype))
            return self._true_values(slot, whole).to(slot.dtype)

    def write(self, slot: Slot, whole: Tensor) -> None:
        with internals.plain_torch(), self._barrier.enter(f"an edit of {slot.name}.grad"):
            if (entry := self._entries.get(slot)) is not None:
                entry.zeroed, entry.factors = False, []
                self._mesh.world.broadcast(whole)  # Replicas must not drift apart.
                shard = slot.chunk.shard
                shard.complete_grad()
                stored, piece = self._writable(slot), slot.cut(whole)
                if slot not in shard.filled:
                    shard.fill_grad()
                piece = piece.to(torch.promote_types(piece.dtype, slot.chunk.grad_dtype))
                arrays.write(stored, slot.piece, piece * self.loss_scale)
