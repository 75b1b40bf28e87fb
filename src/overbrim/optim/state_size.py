"""How much state an optimizer keeps, worked out before any of it exists."""

from __future__ import annotations

from typing import NamedTuple

from torch.optim import Optimizer

from overbrim.chunks.storage_format import StorageFormat
from overbrim.optim.moments import MOMENTS, moments_itemsize
from overbrim.optim.stock import StockRule
from overbrim.optim.support import has_fused_kernel


class StateSize(NamedTuple):
    itemsize: int  # bytes for each element, over all arrays
    arrays: int
    fused: bool  # each array spans a whole shard; otherwise each parameter has its own


def state_size(optimizer: Optimizer, format: StorageFormat, moments: str = "fp32") -> StateSize:
    if has_fused_kernel(optimizer, format.compute_dtype):
        return StateSize(moments_itemsize(moments), len(MOMENTS), fused=True)
    count = max(map(StockRule(optimizer).state_count, optimizer.param_groups))
    return StateSize(format.master_bytes(count), count, fused=False)
