"""torch's flash attention over packed sequences, with the log-sum-exp in the caller's hands.

The tensors are tokens x heads x size, and the log-sum-exp is heads x tokens.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_aten: Any = torch.ops.aten


def _options(starts: Tensor, longest: int, window: int | None, scale: float) -> dict[str, Any]:
    return {
        "cum_seq_q": starts,
        "cum_seq_k": starts,
        "max_q": longest,
        "max_k": longest,
        "dropout_p": 0.0,
        "is_causal": window is None,
        "scale": scale,
        "window_size_left": -1 if window is None else window - 1,
        "window_size_right": 0,
    }


def forward(query: Tensor, key: Tensor, value: Tensor, *layout: Any) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp. ``layout`` is starts, longest, window and scale."""
    options = _options(*layout)
    return _aten._flash_attention_forward(query, key, value, return_debug_mask=False, **options)[:2]


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, *layout: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, the key and the value."""
    no_dropout = {"rng_state": lse.new_empty(2, dtype=torch.uint64), "unused": lse.new_empty(0)}
    tensors = grad, query, key, value, out, lse
    return _aten._flash_attention_backward(*tensors, **_options(*layout), **no_dropout)
