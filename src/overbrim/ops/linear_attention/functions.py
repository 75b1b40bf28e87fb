"""Equals of the functions that Transformers' gated delta-net and Mamba 2 layers call.

Each takes the tokens' ``positions`` in their sequences, or None for whole rows, and then the stock
function's arguments. It returns None for a call that it does not cover.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from overbrim.kernels.recurrence_torch import MOST_KEYS
from overbrim.ops.linear_attention import operators

_NORM_EPSILON = 1e-6
# With these, a library's kernel restarts at other places than the stock function does.
_BOUNDARIES = ("cu_seqlens", "seq_idx")


def _positions_for(x: Tensor, positions: Tensor | None, options: dict[str, Any]) -> Tensor | None:
    """Return the positions of x, rows x tokens x ..., or None if they are not known."""
    rows, length = x.shape[:2]
    if positions is not None:
        return positions if positions.size(1) == length else None
    if length == 0 or any(options.get(name) is not None for name in _BOUNDARIES):
        return None
    return torch.arange(length, dtype=torch.int32, device=x.device).repeat(rows, 1)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def convolution(
    positions: Tensor | None,
    /,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **options: Any,
) -> Tensor | None:
    """``causal_conv1d_fn``, on rows x channels x tokens."""
    x = hidden_states.transpose(1, 2)
    if positions is not None and positions.size(1) < x.size(1) == weight.size(1):
        # An empty cache pads a row that is shorter than the convolution.
        positions = F.pad(positions, (x.size(1) - positions.size(1), 0))
    positions = _positions_for(x, positions, options)
    if positions is None or activation not in ("silu", "swish") or dilation != 1:
        return None
    bias = weight.new_zeros(weight.size(0)) if bias is None else bias
    return operators.convolve(x.contiguous(), weight.contiguous(), bias, positions).transpose(1, 2)


def delta_rule(
    positions: Tensor | None,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None] | None:
    """``torch_chunk_gated_delta_rule``."""
    positions = _positions_for(value, positions, options)
    if positions is None or initial_state is not None or not use_qk_l2norm_in_kernel:
        return None
    # torch has a fused RMS norm, but no fused L2 norm. A power of two, which rounds nothing, brings
    # its result near unit length. Beta and the last state make up for the rest.
    size, dtype = int(key.size(3)), query.dtype
    factor = 0.5 ** (size.bit_length() // 2)
    squared_length, weight = size * factor**2, key.new_full((size,), factor)
    query, key, value = (
        each.to(dtype).contiguous()
        for each in (
            F.rms_norm(query, (size,), weight, _NORM_EPSILON / size),
            F.rms_norm(key, (size,), weight, _NORM_EPSILON / size),
            value,
        )
    )
    g, beta = _widened(g), _widened(beta) / squared_length
    output, state = operators.scan(query, key, value, g, beta, positions, size**-0.5, True)
    return output, state * math.sqrt(squared_length) if output_final_state else None


def state_space_scan(
    positions: Tensor | None,
    /,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """``mamba2_chunk_scan``."""
    positions = _positions_for(hidden_states, positions, options)
    if positions is None or initial_states is not None or options.get("z") is not None:
        return None
    dt = _widened(dt) if dt_bias is None else _widened(dt) + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(dt_limit[0], dt_limit[1])
    v, states = hidden_states.contiguous(), []
    output: Any = 0 if D is None else _widened(D)[:, None] * v
    # Without the delta rule, each key has its own row of the state. So a large one can be split.
    for q, k in zip(C.split(MOST_KEYS, 3), B.split(MOST_KEYS, 3), strict=True):
        q, k = q.to(v.dtype).contiguous(), k.to(v.dtype).contiguous()
        part, state = operators.scan(q, k, v, A * dt, dt, positions, 1.0, False)
        output = output + _widened(part)
        states.append(state.transpose(2, 3))
    return (output, torch.cat(states, 3)) if return_final_states else output
