"""torch's variable-length attention. Importing it loads Dynamo, which takes seconds."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters
MOST_HEAD_SIZE = 256


def takes(query: Tensor, value: Tensor) -> bool:
    """Return whether flash attention supports the tensors' dtype and head size."""
    size = query.size(-1)
    return query.itemsize == 2 and size == value.size(-1) <= MOST_HEAD_SIZE and size % 8 == 0


def ungrouped(query: Tensor, shared: Tensor) -> Tensor:
    """Repeat keys or values for each head of the query. Heads are the last dimension but one."""
    repeats = query.size(-2) // shared.size(-2)
    return shared.unsqueeze(-2).expand(*shared.shape[:-1], repeats, -1).flatten(-3, -2)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    starts: Tensor,
    longest: int,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """Causal attention within each sequence. The tensors are tokens x heads x size."""
    groups: dict[str, Any] = {"enable_gqa": True} if _TAKES_GROUPS else {}
    if not _TAKES_GROUPS:
        key, value = ungrouped(query, key), ungrouped(query, value)
    sizes, sides = (starts, starts, longest, longest), (-1 if window is None else window - 1, 0)
    result: Any = varlen_attn(query, key, value, *sizes, scale=scale, window_size=sides, **groups)
    return result
