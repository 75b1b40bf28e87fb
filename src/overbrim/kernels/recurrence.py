"""The recurrence of linear attention on a GPU, for contiguous 16-bit tensors.

The two functions equal those of ``recurrence_torch``. Backward computes the states again, so that
nothing but the inputs need be saved.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
from torch import Tensor

from overbrim.kernels import recurrence_triton as kernels
from overbrim.kernels.recurrence_torch import CHUNK, MOST_KEYS

# Test any change to these on Hopper with Triton 3.6. There, pipelined loops gave wrong gradients,
# and so did tiles of 32 columns. So smaller heads get the same tiles, partly masked.
_LAUNCH = {"num_warps": 4, "num_stages": 1}
_TILE = 64


class _Launcher:
    """Computes the factors of each chunk, and launches the kernels that read them."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor,
        scale: float, delta: bool,
    ) -> None:  # fmt: skip
        (rows, length, heads, self.values), self.keys, self.delta = v.shape, k.size(3), delta
        self.row_heads, self.chunks = rows * heads, rows * heads * triton.cdiv(length, CHUNK)
        self.sizes = scale, length, heads, k.size(2), self.keys
        scores = g.new_empty(self.chunks, CHUNK, CHUNK)
        inverses = torch.empty_like(scores) if delta else None
        self.prepared = g.new_empty(self.chunks, 3, CHUNK), scores, inverses
        kernels.prepare[(self.chunks,)](
            q, k, g, beta, positions, *self.prepared, *self.sizes, MOST_KEYS, delta, **_LAUNCH
        )  # fmt: skip

    def along_rows(self, kernel: Any, inputs: Any, outputs: Any, **options: Any) -> None:
        kernel[self.row_heads, triton.cdiv(self.values, _TILE)](
            *inputs, *self.prepared, *outputs, *self.sizes, MOST_KEYS, self.delta,
            self.values, _TILE, **options, **_LAUNCH,
        )  # fmt: skip


def scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor,
    scale: float, delta: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    outputs = torch.empty_like(v), g.new_empty(v.size(0), v.size(2), k.size(3), v.size(3))
    launcher = _Launcher(q, k, v, g, beta, positions, scale, delta)
    launcher.along_rows(kernels.scan, (q, k, v), outputs, FOR_BACKWARD=False)
    return outputs


def scan_backward(
    d_out: Tensor, d_state: Tensor,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor,
    scale: float, delta: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    launcher = _Launcher(q, k, v, g, beta, positions, scale, delta)
    keys, values = launcher.keys, launcher.values
    updates, d_writes, dv = g.new_empty(v.shape), g.new_empty(v.shape), torch.empty_like(v)
    states, d_states = (g.new_empty(launcher.chunks, keys, values) for _ in range(2))
    launcher.along_rows(kernels.scan, (q, k, v), (updates, states), FOR_BACKWARD=True)
    launcher.along_rows(kernels.scan_back, (q, k, d_out, d_state), (d_writes, d_states))
    dq, dk = (q.new_empty(*v.shape[:3], keys) for _ in range(2))
    dg, d_beta = torch.empty_like(g), torch.empty_like(beta)
    kernels.gradients[(launcher.chunks,)](
        q, k, v, g, positions, launcher.prepared[0], updates, states, d_out, d_writes, d_states,
        dq, dk, dv, dg, d_beta, *launcher.sizes, _TILE, delta, values, _TILE, **_LAUNCH,
    )  # fmt: skip
    if dq.shape != q.shape:
        dq, dk = (each.unflatten(2, (q.size(2), -1)).sum(3) for each in (dq, dk))
    return dq, dk, dv, dg, d_beta
