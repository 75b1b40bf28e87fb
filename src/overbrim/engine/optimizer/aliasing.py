"""Refuse a step whose result depends on the order in which it writes to shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.engine.grads.sharded_grad import is_in_shards, values_of
from overbrim.engine.weights.overlap import overlapping_pairs
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import absence, internals


def refuse_aliased_inputs(slots: Sequence[Slot], state: Mapping[str, Tensor]) -> None:
    """Raise if an assigned gradient or a ``state`` tensor shares memory with what a step writes.

    ``state`` has the tensors that the user holds, by name. The step works on copies of them, so it
    could not reproduce the sharing. Two gradients may share, since they are only read.
    ``refuse_overlap`` checks pairs of weights.
    """
    grads = {
        f"{slot.name}.grad": values_of(grad)
        for slot in slots
        if (grad := slot.param.grad) is not None and not is_in_shards(grad)
    }
    if not (grads or state):
        return
    weights = {slot.name: slot.param for slot in slots if not absence.is_absent(slot.param)}
    dense = {
        name: tensor
        for name, tensor in {**weights, **state, **grads}.items()
        if tensor.layout == torch.strided and internals.storage_id_of(tensor) is not None
    }
    for first, second in overlapping_pairs(dense, internals.storage_id_of):
        if not any(first in each and second in each for each in (grads, weights)):
            raise Unsupported(
                f"{first} and {second} are on the same memory, which the step would change while "
                "it reads it. Assign a clone."
            )
