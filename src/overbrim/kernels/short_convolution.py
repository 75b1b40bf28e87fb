"""Triton kernels for the short convolution of linear attention, with channels last.

The two functions equal those of ``recurrence_torch``. Rows are laid end to end, since
``positions`` keeps each tap within its sequence.
"""

# Triton reads annotations as its own types, so kernels carry none but ``constexpr``.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS, _BLOCK = 32, 64
_jit = triton.jit(do_not_specialize=["count"])


@triton.jit
def _tile(count, CHANNELS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr):
    """Return this program's tokens and channels, their offsets, and which of those exist."""
    index, across = tl.program_id(0).to(tl.int64), tl.cdiv(CHANNELS, BLOCK)
    tokens = (index // across * TOKENS + tl.arange(0, TOKENS))[:, None]
    channels = (index % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    return tokens, channels, tokens * CHANNELS + channels, (tokens < count) & (channels < CHANNELS)


@triton.jit
def _row(matrix, row, channels, CHANNELS: tl.constexpr):
    return tl.load(matrix + row * CHANNELS + channels, channels < CHANNELS, 0.0).to(tl.float32)


@_jit
def _convolve(
    x, by_lag, bias, positions, out, d_out, sums, count,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Store the result. Given ``d_out``, store the gradient before SiLU in its place.

    ``sums`` then gets this tile's part of the gradients of each tap's weights and of the bias.
    """
    tokens, channels, at, inside = _tile(count, CHANNELS, TOKENS, BLOCK)
    position = tl.load(positions + tokens, tokens < count, 0)
    total = tl.zeros((TOKENS, BLOCK), tl.float32) + _row(bias, 0, channels, CHANNELS)
    for lag in tl.static_range(TAPS):
        tap = tl.load(x + at - lag * CHANNELS, inside & (position >= lag), 0.0)
        total += tap * _row(by_lag, lag, channels, CHANNELS)
    gate = tl.sigmoid(total)
    if d_out is None:
        tl.store(out + at, total * gate, inside)
    else:
        d_total = tl.load(d_out + at, inside, 0.0) * gate * (1 + total * (1 - gate))
        tl.store(out + at, d_total, inside)
        tile = tl.program_id(0).to(tl.int64) // tl.cdiv(CHANNELS, BLOCK)
        own = sums + tile * (TAPS + 1) * CHANNELS + channels
        tl.store(own + TAPS * CHANNELS, tl.sum(d_total, 0, keep_dims=True), channels < CHANNELS)
        for lag in tl.static_range(TAPS):
            tap = tl.load(x + at - lag * CHANNELS, inside & (position >= lag), 0.0)
            part = tl.sum(d_total * tap, 0, keep_dims=True)
            tl.store(own + (TAPS - 1 - lag) * CHANNELS, part, channels < CHANNELS)


@_jit
def _convolve_back(
    d_total, by_lag, positions, dx, count,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens, channels, at, inside = _tile(count, CHANNELS, TOKENS, BLOCK)
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for lag in tl.static_range(TAPS):
        reads = tl.load(positions + tokens + lag, tokens + lag < count, -1) >= lag
        later = tl.load(d_total + at + lag * CHANNELS, inside & reads, 0.0)
        total += later * _row(by_lag, lag, channels, CHANNELS)
    tl.store(dx + at, total, inside)


def _launch(kernel, weight: Tensor, count: int, *tensors: Tensor | None) -> None:
    tiles = triton.cdiv(count, _TOKENS) * triton.cdiv(weight.size(0), _BLOCK)
    kernel[(tiles,)](*tensors, count, *weight.shape, _TOKENS, _BLOCK, num_warps=2)


def _by_lag(weight: Tensor) -> Tensor:
    return weight.flip(1).T.contiguous()


def convolve(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    out, count = torch.empty_like(x), positions.numel()
    _launch(_convolve, weight, count, x, _by_lag(weight), bias, positions, out, None, None)
    return out


def convolve_backward(
    d_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (channels, taps), count, by_lag = weight.shape, positions.numel(), _by_lag(weight)
    d_total, dx = torch.empty_like(x), torch.empty_like(x)
    sums = x.new_empty(triton.cdiv(count, _TOKENS), taps + 1, channels, dtype=torch.float32)
    _launch(_convolve, weight, count, x, by_lag, bias, positions, d_total, d_out, sums)
    _launch(_convolve_back, weight, count, d_total, by_lag, positions, dx)
    totals = sums.sum(0)
    return dx, torch.empty_like(weight).copy_(totals[:-1].T), totals[-1].to(bias.dtype, copy=True)
