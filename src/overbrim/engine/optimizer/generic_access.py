"""How a generic optimizer's own code reaches the masters and gradients in the shards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.engine.engine import Engine
from overbrim.engine.grads.sharded_grad import is_in_shards
from overbrim.engine.weights.working_weights import link
from overbrim.memory import arrays
from overbrim.optim.paging.page import Backing
from overbrim.platform.torch_private import absence


class GradAccess(NamedTuple):
    """How the optimizer's code reads and replaces the gradients of sharded parameters."""

    # Gives a gradient's place in the shards, the plain tensor that the user assigned, or None.
    find: Callable[[Slot], Backing | Tensor | None]
    # Writes a whole gradient into the shards, if it lives there, and returns whether it did.
    store: Callable[[Slot, Tensor], bool]


@contextmanager
def masters_at_rest(engine: Engine, slots: list[Slot]) -> Iterator[list[Slot]]:
    """Enter a barrier to use these masters, and invalidate those added to the yielded list."""
    written: list[Slot] = []
    with engine.at_rest("a use of the optimizer's tensors", slots):
        try:
            yield written
        finally:
            engine.weights_changed(list(dict.fromkeys(written)))


def grads_between_steps(engine: Engine) -> GradAccess:
    """Return access to the gradients in which each read or write is a barrier of its own."""
    grad_store = engine.grad_store

    def find(slot: Slot) -> Backing | Tensor | None:
        """Return a backing for a sharded gradient, or else ``.grad`` as it is."""
        if not is_in_shards(slot.param.grad):
            return slot.param.grad
        return Backing(
            lambda: grad_store.read(slot).view(-1).to(slot.chunk.format.master_dtype),
            functools.partial(grad_store.write, slot),
        )

    def store(slot: Slot, grad: Tensor) -> bool:
        """Write ``grad`` to the shards if the gradient lives there, and say if so."""
        if in_shards := is_in_shards(slot.param.grad):
            grad_store.write(slot, grad.contiguous())
        return in_shards

    return GradAccess(find, store)


def grads_in_step(engine: Engine) -> GradAccess:
    """Return access to the true gradients for use inside the step's barrier. Collective."""
    scales, _ = engine.grad_store.for_update(engine.trainable_slots())

    def read(slot: Slot) -> Tensor:
        """Gather the true gradient, flat and in the master's dtype."""
        whole = slot.assemble(arrays.read(slot.chunk.shard.grad, slot.piece), engine.where)
        return whole.view(-1).to(slot.chunk.format.master_dtype).mul_(scales[slot])

    def store(slot: Slot, grad: Tensor) -> bool:
        """Overwrite the stored gradient if the slot has one, and say if so."""
        if slot in scales:
            scales[slot] = engine.grad_store.overwrite(slot, slot.cut(grad))
        return slot in scales

    def find(slot: Slot) -> Backing | None:
        """Return a backing for the slot's stored gradient, or None if it has none."""
        # In fp16, keep an edited gradient out of the shards: under the loss scale it could
        # overflow or underflow.
        write = None if engine.scale else functools.partial(store, slot)
        return Backing(functools.partial(read, slot), write) if slot in scales else None

    return GradAccess(find, store)


@contextmanager
def typed_as_masters(engine: Engine) -> Iterator[None]:
    """For the block, point trainable parameters at placeholders in their master's dtype.

    torch groups tensors by dtype in C++, where ``MasterMode`` cannot substitute the master.
    """
    trained = engine.trainable_slots()
    before = {s: s.param.data for s in trained if s.dtype != s.chunk.format.master_dtype}
    try:
        for slot in before:
            absence.set_data(slot.param, slot.placeholder(slot.chunk.format.master_dtype))
        yield
    finally:
        for slot, values in before.items():
            absence.set_data(slot.param, values)
            if slot.is_split:
                link(slot)
