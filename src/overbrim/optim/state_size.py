"""How much state an optimizer keeps, worked out before any of it exists."""

from __future__ import annotations

from typing import NamedTuple

from torch.optim import Optimizer

from overbrim.chunks.storage_format import StorageFormat
from overbrim.optim.moments import MOMENTS, moments_itemsize
from overbrim.optim.stock import StockRule
from overbrim.optim.support import UpdatePath, has_fused_kernel, update_path

# A generic optimizer gets no trial step, since its code may have any side effect. Its state is
# estimated, as a number of tensors shaped like the parameter, and measured after each step.
_USUAL_ARRAYS = 2
_ARRAYS_BY_NAME = {"Adafactor": 0, "Lion": 1, "SGDScheduleFree": 1, "AdEMAMix": 3, "Prodigy": 4}
# Whole tensors that one operation has on the device, such as addcdiv's three and its result.
_OPERANDS = 4


class StateSize(NamedTuple):
    itemsize: int  # bytes for each element, over all arrays
    arrays: int
    fused: bool  # each array spans a whole shard; otherwise each parameter has its own
    update_itemsize: int = 0  # bytes on the device for each element of the parameter being updated


def state_size(optimizer: Optimizer, format: StorageFormat, moments: str = "fp32") -> StateSize:
    """Return how much state an optimizer keeps for each element stored in ``format``."""
    if has_fused_kernel(optimizer, format.compute_dtype):
        return StateSize(moments_itemsize(moments), len(MOMENTS), fused=True)
    path = update_path(optimizer)
    if path is UpdatePath.GENERIC:
        names = (kind.__name__ for kind in type(optimizer).__mro__)
        count = next((_ARRAYS_BY_NAME[n] for n in names if n in _ARRAYS_BY_NAME), _USUAL_ARRAYS)
    else:
        count = max(map(StockRule(optimizer).state_count, optimizer.param_groups))
    operands = 0 if path is UpdatePath.ELEMENTWISE else _OPERANDS
    return StateSize(format.master_bytes(count), count, False, format.master_bytes(operands))
