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

# Loops are not pipelined. That saves little, needs more shared memory than consumer GPUs have, and
# with Triton 3.6 on Hopper gives wrong gradients.
_LAUNCH = {"num_warps": 4, "num_stages": 1}
# The elements of a state that one program carries along a row, and the width of a tile in backward.
_STATE_NUMEL, _TILE = 8192, 64


def _block(size: int, most: int = MOST_KEYS) -> int:
    return max(min(triton.next_power_of_2(size), most), 16)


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
            q, k, g, beta, positions, *self.prepared, *self.sizes, _block(self.keys), delta,
            **_LAUNCH,
        )  # fmt: skip

    def along_rows(self, kernel: Any, inputs: Any, outputs: Any, **options: Any) -> None:
        block = _block(self.values, min(_STATE_NUMEL // _block(self.keys), _TILE))
        kernel[self.row_heads, triton.cdiv(self.values, block)](
            *inputs, *self.prepared, *outputs, *self.sizes, _block(self.keys), self.delta,
            self.values, block, **options, **_LAUNCH,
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
    updates, d_writes, dv = (torch.empty_like(v) for _ in range(3))
    states, d_states = (v.new_empty(launcher.chunks, keys, values) for _ in range(2))
    launcher.along_rows(kernels.scan, (q, k, v), (updates, states), FOR_BACKWARD=True)
    launcher.along_rows(kernels.scan_back, (q, k, d_out, d_state), (d_writes, d_states))
    dq, dk = (q.new_empty(*v.shape[:3], keys) for _ in range(2))
    dg, d_beta = torch.empty_like(g), torch.empty_like(beta)
    kernels.gradients[(launcher.chunks,)](
        q, k, v, g, positions, launcher.prepared[0], updates, states, d_out, d_writes, d_states,
        dq, dk, dv, dg, d_beta, *launcher.sizes, _block(keys, _TILE), delta,
        values, _block(values, _TILE), **_LAUNCH,
    )  # fmt: skip
    if dq.shape != q.shape:
        dq, dk = (each.unflatten(2, (q.size(2), -1)).sum(3) for each in (dq, dk))
    return dq, dk, dv, dg, d_beta
