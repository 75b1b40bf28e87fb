"""Find the engine behind a parameter or a storage.

torch calls guards and saved-tensor hooks with nothing but tensors, so the way back needs a
table. It holds engines weakly, and nothing is stuck on the parameters.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from torch import nn

from overbrim.chunks.slot import Slot
from overbrim.errors import OverbrimError

if TYPE_CHECKING:
    from overbrim.engine.weights import Weights

by_param: dict[int, Slot] = {}
by_storage: dict[int, Slot] = {}
keepers: dict[Slot, weakref.ref[Weights]] = {}
# Models on several ranks, with the ids of the parameters that were left rank-local on purpose.
sharded = weakref.WeakKeyDictionary[nn.Module, set[int]]()

_DROPPED = (
    "This parameter's values went away with its prepared model. Keep the model alive, or take "
    "model.state_dict() before dropping it."
)


def slot_of(param: object) -> Slot:
    if (slot := by_param.get(id(param))) is None:
        raise OverbrimError(_DROPPED)
    return slot


def keeper_of(slot: Slot) -> Weights:
    if slot not in keepers or (keeper := keepers[slot]()) is None:
        raise OverbrimError(_DROPPED)
    return keeper
