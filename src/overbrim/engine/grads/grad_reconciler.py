"""Bring the stored gradients in line with what the user has done to ``.grad``.

``zero_grad`` and ``p.grad = x`` only set attributes, and call nothing of ours. So they are found
afterwards, at the start of the next backward or step.
"""

from __future__ import annotations

import zlib
from collections import Counter

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.engine.barrier import Barrier
from overbrim.engine.grads.grad_store import GradStore
from overbrim.engine.grads.sharded_grad import ShardedGrad, has_left_shards, is_in_shards, values_of
from overbrim.engine.grads.weak_tensor import WeakTensor
from overbrim.errors import Unsupported
from overbrim.memory import arrays
from overbrim.platform.torch_private import internals


class GradReconciler:
    """Compares each ``.grad`` with the ``GradStore``'s entry, and applies the differences.

    Autograd's thread calls it in backward, and the user's thread in ``step``.
    """

    def __init__(self, store: GradStore, barrier: Barrier) -> None:
        self._store, self._barrier = store, barrier
        # Tensors that the user assigned to ``.grad`` and still holds, with their versions. Their
        # values are in the shards for one backward or step, until ``return_borrowed``.
        self._borrowed: dict[Slot, tuple[Tensor, int]] = {}

    def reconcile(self, loss_scale: float | None = None) -> None:
        """Apply the user's clearing and assignments of ``.grad`` to the shards.

        Before a backward, pass its ``loss_scale``: pending factors and a change of scale are then
        applied too, so that new gradients can be added. Backward refuses a tensor that is the
        ``.grad`` of two parameters.
        """
        assigned = self._apply_changes(loss_scale)
        if not assigned:
            return
        for slot, weak in assigned.items():
            if (tensor := weak()) is not None and tensor.layout == torch.strided:
                self._borrowed[slot] = tensor, internals.version(tensor)
        places = Counter(
            t.data_ptr() for t, _ in self._borrowed.values() if not isinstance(t, ShardedGrad)
        )
        for slot, (tensor, _) in self._borrowed.items() if loss_scale is not None else ():
            repeated = not isinstance(tensor, ShardedGrad) and places[tensor.data_ptr()] > 1
            if repeated or is_in_shards(tensor):
                self.return_borrowed(changed=False)
                raise Unsupported(
                    f"{slot.name}.grad is also another parameter's gradient, and backward cannot "
                    "add both into one tensor. Assign a clone."
                )

    def return_borrowed(self, *, changed: bool = True) -> None:
        """Make the tensors that the user assigned ``.grad`` again.

        With ``changed``, first copy the stored sum into them, which is collective.
        """
        store = self._store
        while self._borrowed:
            slot = next(iter(self._borrowed))
            tensor, entry = self._borrowed[slot][0], store.entries.get(slot)
            if entry is not None and slot.param.grad is entry.sharded_grad:
                if changed:
                    values_of(tensor).copy_(store.read(slot))
                    entry.sharded_grad.source.values = values_of(tensor)
                store.set_grad(slot, tensor)
            del self._borrowed[slot]

    def _apply_changes(self, loss_scale: float | None) -> dict[Slot, WeakTensor]:
        """Drop cleared gradients, rescale if a backward follows, and shard the assigned ones.

        Return weak references to the assigned tensors, which tell whether the user still holds
        them.
        """
        store = self._store
        # Borrowed tensors are left only if a backward failed.
        for slot, (tensor, version) in list(self._borrowed.items()):
            entry = store.entries.get(slot)
            if entry is None or slot.param.grad is not entry.sharded_grad:
                del self._borrowed[slot]
            elif internals.version(tensor) != version:
                slot.param.grad = self._borrowed.pop(slot)[0]
        found = {slot: slot.param.grad for slot in store.slots}
        for slot, entry in store.entries.items():
            grad, source = found[slot], entry.sharded_grad.source
            if isinstance(grad, ShardedGrad) and grad.is_whole and grad.source is source:
                entry.sharded_grad = grad
        dropped = {s for s, e in store.entries.items() if found[s] is not e.sharded_grad}
        given = {
            slot: grad
            for slot, grad in found.items()
            if grad is not None and (slot in dropped or slot not in store.entries)
        }
        assigned = {slot: values_of(grad) for slot, grad in given.items()}
        cleared = {*dropped, *(s for s, e in store.entries.items() if e.zeroed)}
        ratio = 1.0 if loss_scale is None else loss_scale / store.loss_scale
        scaled = {
            slot
            for slot, entry in store.entries.items()
            if loss_scale is not None and slot not in cleared and (entry.factors or ratio != 1)
        }
        if cleared and len(cleared) == len(store.entries):
            self._barrier.grad_reducer.discard()
            store.lacks_our_scale = False
        elif cleared or scaled:
            self._rewrite(cleared, scaled, ratio)

        store.own.start(cleared)
        for slot in cleared | scaled:
            store.entries[slot].zeroed, store.norms.values = False, None
        for slot in dropped:
            store.entries.pop(slot).sharded_grad.source.live = store.use_is_shared = False
        store.loss_scale = loss_scale or store.loss_scale
        for slot, grad in assigned.items():
            store.receive(slot, grad * store.loss_scale)
        store.may_be_edited = loss_scale is None
        return {
            slot: WeakTensor(assigned[slot] if has_left_shards(grad) else grad)
            for slot, grad in given.items()
        }

    def _rewrite(self, cleared: set[Slot], scaled: set[Slot], ratio: float) -> None:
        """In a barrier, zero the ``cleared`` stored gradients and multiply the ``scaled`` ones.

        The multiplier is the pending factors times ``ratio``, the new loss scale over the old.
        """
        store = self._store
        # Put a checksum of both sets in the barrier's name, so that ranks which differ raise.
        flags = bytes((slot in cleared) + 2 * (slot in scaled) for slot in store.slots)
        call = f"backward or step after clearing {len(cleared)} and scaling {len(scaled)} gradients"
        with self._barrier.enter(f"{call} (#{zlib.crc32(flags):x})"):
            factors = store.agreed_factors([s for s in store.slots if s in scaled])
            for chunk in store.chunks:
                shard = chunk.shard
                if not any(s in store.entries and s not in cleared for s in chunk.slots):
                    shard.forget_grad()
                if (cleared | scaled).intersection(chunk.slots):
                    shard.complete_grad()
                for slot in shard.filled & (cleared | scaled):
                    stored = store.writable(slot)
                    if slot in cleared:
                        arrays.zero(stored, slot.piece)
                        continue
                    with arrays.editing(stored, slot.piece) as piece:
                        piece.mul_(factors[slot] * ratio)
        for slot in cleared | scaled:
            store.entries[slot].factors = []
