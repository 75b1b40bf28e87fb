"""Find the engine behind a parameter or a storage.

torch calls guards and saved-tensor hooks with nothing but tensors, so the way back needs a
table. It holds engines weakly, and nothing is stuck on the parameters.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from torch import nn

from overbrim.chunks.chunk import Slot
from overbrim.errors import OverbrimError

if TYPE_CHECKING:
    from overbrim.engine.params.param_fetcher import ParamFetcher

by_param: dict[int, Slot] = {}
by_storage: dict[int, Slot] = {}
fetchers: dict[Slot, weakref.ref[ParamFetcher]] = {}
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


def fetcher_of(slot: Slot) -> ParamFetcher:
    if slot not in fetchers or (fetcher := fetchers[slot]()) is None:
        raise OverbrimError(_DROPPED)
    return fetcher
