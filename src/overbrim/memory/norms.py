"""The L2 norms of half-precision tensors, summed in a wider dtype without a wide copy of each."""

from __future__ import annotations

import torch
from torch import Tensor

from overbrim.platform.torch_private import internals

_BLOCK_NUMEL = 1 << 18  # In fp32, it stays in a core's cache.
_SMALL_NUMEL = 1 << 15  # For tensors up to this size, a loop in Python would take most of the time.


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Return the norm of each of these flat tensors, computed in ``dtype``.

    On a CPU, torch would first convert each whole tensor. glibc seldom reuses those aligned blocks,
    so the copies of many gradients would stay resident. Here one small buffer serves them all.
    """
    longest = max(map(len, tensors))
    if not tensors[0].is_cpu or tensors[0].dtype == dtype or longest <= _SMALL_NUMEL:
        return internals.norms(tensors, dtype)
    buffer = tensors[0].new_empty(min(longest, _BLOCK_NUMEL), dtype=dtype)

    def norm(tensor: Tensor) -> Tensor:
        widened = (buffer[: len(block)].copy_(block) for block in tensor.split(_BLOCK_NUMEL))
        return torch.linalg.vector_norm(torch.stack(list(map(torch.linalg.vector_norm, widened))))

    return torch.stack(list(map(norm, tensors)))
