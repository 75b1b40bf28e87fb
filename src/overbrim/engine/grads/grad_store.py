"""Keep the stored gradients in step with what the program does to ``.grad``.

``zero_grad`` of a model or an optimizer only sets attributes, so clearing is found afterwards:
by the next backward or step. Scaling is noted, and applied inside the update.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.engine.barrier import Barrier
from overbrim.engine.grads.grad_reducer import GradReducer
from overbrim.engine.grads.sharded_grad import GradSource, ShardedGrad
from overbrim.errors import RankFailure, Unsupported
from overbrim.memory import arrays
from overbrim.placement import Tier
from overbrim.platform.torch_private import internals

_READ = "clip_grad_norm_ (or another use of .grad)"


@dataclass(eq=False)
class _Entry:
    sharded_grad: ShardedGrad
    used: bool = False  # by this rank; after a settle, by any
    zeroed: bool = False
    has_graph: bool = False
    factors: list[Any] = field(default_factory=list)


class GradStore:
    """The bookkeeping behind every ``.grad`` of one model.

    Autograd's thread calls it in backward, and the user's at other times. A gradient's true value
    is the stored one times its entry's ``factors``, over ``loss_scale``; or zero if it is
    ``zeroed``. Stored gradients are read and written only inside a barrier.
    """

    def __init__(
        self, chunks: Sequence[Chunk], grad_reducer: GradReducer, barrier: Barrier
    ) -> None:
        self._chunks = [chunk for chunk in chunks if chunk.shard.trainable]
        self.slots = [slot for chunk in self._chunks for slot in chunk.slots]
        self._numbers = {slot: number for number, slot in enumerate(self.slots)}
        self._grad_reducer, self._barrier = grad_reducer, barrier
        self._mesh, self._device = barrier.mesh, barrier.device
        self._entries: dict[Slot, _Entry] = {}
        self._norms: Tensor | None = None  # of the stored values, while they are settled
        self._ready_norms: dict[Slot, Tensor] = {}
        self._last_factor: tuple[Any, int, bool, Tensor] | None = None
        self.loss_scale = 1.0  # that of the stored values
        self.may_be_edited = True  # the program may have touched ``.grad`` since ``reconcile``

    # --- Backward ---

    def receive(self, slot: Slot, grad: Tensor) -> None:
        entry = self._entries.get(slot) or self._open(slot)
        entry.used, self._norms = True, None
        entry.has_graph |= grad.requires_grad
        slot.param.grad = entry.sharded_grad  # First: after an error, zero_grad must find it.
        self._grad_reducer.add(slot, grad.to_dense() if grad.layout != torch.strided else grad)

    def restore_sharded_grad(self, slot: Slot) -> None:
        if slot in self._entries:
            slot.param.grad = self._entries[slot].sharded_grad

    def expect_all(self) -> None:
        """Another rank may use what this one does not, and clipping must count that too."""
        self._norms = None
        for slot in self.slots:
            if slot not in self._entries and slot.param.requires_grad:
                slot.param.grad = self._open(slot).sharded_grad

    def _open(self, slot: Slot) -> _Entry:
        like = torch.empty(slot.shape, dtype=slot.chunk.dtype, device="meta")
        self._entries[slot] = _Entry(ShardedGrad(GradSource(self, slot), like, self._device.where))
        return self._entries[slot]

    # --- Catching up with the program ---

    def reconcile(self, loss_scale: float | None = None) -> None:
        """Apply clearing and assignment. Before a backward, which names its scale, all else too."""
        found = {slot: slot.param.grad for slot in self.slots}
        dropped = [s for s, e in self._entries.items() if found[s] is not e.sharded_grad]
        assigned = {
            slot: grad
            for slot, grad in found.items()
            if grad is not None and (slot in dropped or slot not in self._entries)
        }
        for slot, grad in assigned.items():
            if (
                loss_scale is not None
                and not isinstance(grad, ShardedGrad)
                and internals.is_view(grad)
            ):
                raise Unsupported(
                    f"{slot.name}.grad was set to a view of another tensor, which backward cannot "
                    "add into: gradients live in their shards. Leave .grad to Overbrim."
                )
            if isinstance(grad, ShardedGrad):
                whole = grad.source.grad_store().read(grad.source.slot)
                assigned[slot] = whole.as_strided(grad.shape, grad.stride(), grad.storage_offset())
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
            self._entries.pop(slot).sharded_grad.source.live = False
        self.loss_scale = loss_scale or self.loss_scale
        for slot, grad in assigned.items():
            self.receive(slot, grad * self.loss_scale)
        self.may_be_edited = loss_scale is None

    def _rewrite(self, cleared: set[Slot], scaled: set[Slot], ratio: float) -> None:
        # The ranks' lists must be the same, so they are part of the barrier's name.
        flags = bytes((slot in cleared) + 2 * (slot in scaled) for slot in self.slots)
        call = f"backward or step after clearing {len(cleared)} and scaling {len(scaled)} gradients"
        with self._barrier.enter(f"{call} (#{zlib.crc32(flags):x})"):
            factors = self._agreed_factors([s for s in self.slots if s in scaled])
            for chunk in self._chunks:
                shard = chunk.shard
                if not any(s in self._entries and s not in cleared for s in chunk.slots):
                    shard.filled = set()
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
        shard.norms_valid, self._norms = False, None
        return shard.grad

    # --- Settled: all reduces are done, and the ranks know each gradient's use and norm ---

    @contextmanager
    def settled(self, call: str) -> Iterator[None]:
        with self._barrier.enter(call):
            self.settle_in_barrier()
            yield

    def settle_in_barrier(self) -> None:
        self._barrier.communicator.claim_gradients()
        self._share_use()
        self._measure()
        self.may_be_edited = True

    def _share_use(self) -> None:
        if self._mesh.size == 1:
            return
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

    def _agreed_factors(self, slots: Sequence[Slot]) -> dict[Slot, float]:
        """Return the pending scale of each gradient. Collective; waits for the device."""
        tensors = {
            id(factor): factor
            for slot in slots
            for factor in self._entries[slot].factors
            if isinstance(factor, Tensor)
        }
        values = {key: tensor.item() for key, tensor in tensors.items()}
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
        factors = self._agreed_factors(slots)
        broken = [slot for slot in slots if not math.isfinite(norms[self._numbers[slot]])]
        broken = broken or [slot for slot in slots if not math.isfinite(factors[slot])]
        return {slot: factors[slot] / self.loss_scale for slot in slots}, broken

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
            norm = self._norms[self._numbers[slot]].to(dtype.to_real(), copy=True)
            return self._true_values(slot, norm, magnitude=True)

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
        if invert or isinstance(factor, Tensor):
            # One private copy for all the gradients that clipping multiplies by it.
            version = internals.version(factor) if isinstance(factor, Tensor) else 0
            last = self._last_factor
            if last is None or last[0] is not factor or last[1:3] != (version, invert):
                kept = torch.as_tensor(factor, dtype=torch.float64).detach()
                last = factor, version, invert, kept.reciprocal() if invert else kept.clone()
            self._last_factor, factor = last, last[3]
        entry.factors.append(factor)
        self.may_be_edited = True

    def read(self, slot: Slot) -> Tensor:
        """Return a whole copy of a gradient. Collective."""
        if slot in self._entries and self._entries[slot].has_graph:
            raise Unsupported(
                f"The gradient of {slot.name} came from backward(create_graph=True), and its "
                "graph is not kept. To differentiate gradients, use torch.autograd.grad."
            )
        with internals.plain_torch(), self.settled(f"a use of {slot.name}.grad"):
            shard = slot.chunk.shard
            shard.reduced.synchronize()
            whole = slot.assemble(arrays.read(shard.grad, slot.piece), self._device.where)
            return self._true_values(slot, whole)

    def write(self, slot: Slot, whole: Tensor) -> None:
        with internals.plain_torch(), self._barrier.enter(f"an edit of {slot.name}.grad"):
            if (entry := self._entries.get(slot)) is not None:
                entry.zeroed, entry.factors = False, []
                self._mesh.world.broadcast(whole)  # Replicas must not drift apart.
                arrays.write(self._writable(slot), slot.piece, slot.cut(whole) * self.loss_scale)
