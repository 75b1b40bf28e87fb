"""The split master: an fp32 value as its nearest bf16 and an int16 remainder.

Both Adam kernels repeat this arithmetic.
"""

from __future__ import annotations

import torch
from torch import Tensor

# CUDA's own NaN, 0x7FFFFFFF, would round up to -0.0.
QUIET_NAN = 0x7FC00000


def split(master: Tensor) -> tuple[Tensor, Tensor]:
    bits = master.view(torch.int32).masked_fill(master.isnan(), QUIET_NAN)
    low = bits.short()
    return bits.add_(0x8000).bitwise_right_shift_(16).short().view(torch.bfloat16), low


def join(weights: Tensor, remainder: Tensor) -> Tensor:
    high = weights.view(torch.int16)
    # A weight edited to zero or infinity keeps its old remainder, which could make it a NaN.
    size = high & 0x7FFF
    low = remainder.masked_fill((size == 0) | ((size == 0x7F80) & (remainder > 0)), 0)
    return high.int().bitwise_left_shift_(16).add_(low).view(torch.float32)
