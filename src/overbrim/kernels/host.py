"""Numba kernels. They release the GIL, and use no fast-math, so NaN and infinity survive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from overbrim.kernels.codes import (
    BLOCK_NUMEL,
    DROPPED_BITS,
    FIRST_TOP,
    INFINITE_LEVEL,
    INFINITY,
    SECOND_TOP,
    SIGN,
    STRIDE,
    Blocks,
)
from overbrim.kernels.coefficients import AdamCoefficients, AdamPass
from overbrim.kernels.split import QUIET_NAN

# The numpy error model drops the zero-division check that would stop vectorisation.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_NOISE = (np.arange(BLOCK_NUMEL) * STRIDE).astype(np.int32)


def _kernel(function: Any) -> Any:
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No folder is writable, so compile in each process.
        return numba.njit(**_OPTIONS)(function)


@numba.njit(inline="always", **_OPTIONS)
def _update(value: Any, grad: Any, first: Any, second: Any, scalars: Any) -> Any:
    grad_scale, l2, shrink, mix1, beta2, mix2, unbias2, eps, step_size = scalars
    grad = grad * grad_scale
    grad = grad + l2 * value if l2 != 0 else grad
    first = first + mix1 * (grad - first)
    second = beta2 * second + mix2 * grad * grad
    return value * shrink - step_size * first / (np.sqrt(second) * unbias2 + eps), first, second


# Numba compiles a kernel for each type of ``only_masters``, None or not, and drops the branch.


@_kernel
def _adam_whole(
    weights: Any, grads: Any, first: Any, second: Any, scalars: Any, only_masters: Any
) -> None:
    for i in range(weights.size):
        weights[i], new_first, new_second = _update(
            weights[i], grads[i], first[i], second[i], scalars
        )
        if only_masters is None:
            first[i], second[i] = new_first, new_second


def _widened(grad: Any) -> Any:
    """Return a gradient as fp32. One of bf16 comes as its bits."""


@overload(_widened, inline="always")
def _widened_for(grad):  # type: ignore[no-untyped-def]  # Numba compares the signatures.
    if grad == numba.float32:
        return lambda grad: grad
    return lambda grad: np.int32(np.int32(grad) << 16).view(np.float32)


@_kernel
def _adam_split(
    high: Any, low: Any, grads: Any, first: Any, second: Any, scalars: Any, only_masters: Any
) -> None:
    for i in range(high.size):
        top, rest = np.int32(high[i]), np.int32(low[i])
        size = top & 0x7FFF
        stale = (size == 0) | ((size == 0x7F80) & (rest > 0))
        value = np.int32((top << 16) + (0 if stale else rest)).view(np.float32)
        grad = _widened(grads[i])
        value, new_first, new_second = _update(value, grad, first[i], second[i], scalars)
        if only_masters is None:
            first[i], second[i] = new_first, new_second
        bits = np.float32(value).view(np.int32) if value == value else np.int32(QUIET_NAN)
        high[i] = np.int16(np.int32(bits + 0x8000) >> 16)
        low[i] = np.int16(bits)


@_kernel
def _adam_moments(grads: Any, first: Any, second: Any, scalars: Any) -> None:
    for i in range(grads.size):
        grad = _widened(grads[i])
        _, first[i], second[i] = _update(np.float32(0), grad, first[i], second[i], scalars)


# Numba widens every integer result to 64 bits. The casts below keep the vector lanes at 32.


@numba.njit(inline="always", **_OPTIONS)
def _decoded(size: Any, base: Any, top: Any) -> Any:
    level = np.int32(0 if size == 0 else INFINITE_LEVEL if size == top else size + base)
    return np.int32(level << DROPPED_BITS)


@numba.njit(inline="always", **_OPTIONS)
def _level(bits: Any, noise: Any) -> Any:
    size = min(np.int32(bits & 0x7FFFFFFF), np.int32(INFINITY))
    return np.int32(np.int32(size + ((noise & 0xFFFF) << DROPPED_BITS - 16)) >> DROPPED_BITS)


@_kernel
def _unpack(first: Any, second: Any, bases: Any, first_bits: Any, second_bits: Any) -> None:
    first_base, second_base = np.int32(bases[0]), np.int32(bases[1])
    for i in range(first.size):
        code = np.int32(first[i])
        size = _decoded(np.int32(code & FIRST_TOP), first_base, FIRST_TOP)
        first_bits[i] = np.int32(size | np.int32((code & SIGN) << 24))
        second_bits[i] = _decoded(np.int32(second[i]), second_base, SECOND_TOP)


@numba.njit(inline="always", **_OPTIONS)
def _pack(bits: Any, codes: Any, noise: Any, seed: Any, top: Any) -> Any:
    """Return the base. ``bits`` is spent."""
    highest, shift = np.int32(0), 16 if top == SECOND_TOP else 0
    for i in range(codes.size):
        level = _level(bits[i], np.int32(seed + noise[i]) >> shift)
        highest = max(highest, np.int32(0) if level == INFINITE_LEVEL else level)
        bits[i] = np.int32(level << 8 | (bits[i] >> 24) & SIGN)
    base = max(np.int32(highest - (top - 1)), np.int32(0))
    for i in range(codes.size):
        level = np.int32(bits[i] >> 8)
        least = min(level, np.int32(top == SECOND_TOP))
        size = min(max(np.int32(level - base), least), np.int32(top))
        codes[i] = np.uint8(size | bits[i] & (SECOND_TOP - top))
    return base


@_kernel
def _adam_coded(
    weights: Any, low: Any, grads: Any, first: Any, second: Any, blocks: Any, scalars: Any
) -> None:
    """Each block is widened into the cache, stepped as usual, and rounded again."""
    bases, lead, seed, noise = blocks
    first_bits, second_bits = np.empty(BLOCK_NUMEL, np.int32), np.empty(BLOCK_NUMEL, np.int32)
    wide_first, wide_second = first_bits.view(np.float32), second_bits.view(np.float32)
    for block in range((lead + weights.size + BLOCK_NUMEL - 1) // BLOCK_NUMEL):
        start = max(block * BLOCK_NUMEL - lead, 0)
        at = slice(start, min((block + 1) * BLOCK_NUMEL - lead, weights.size))
        _unpack(first[at], second[at], bases[block], first_bits, second_bits)
        if low is None:
            _adam_whole(weights[at], grads[at], wide_first, wide_second, scalars, None)
        if low is not None:
            _adam_split(weights[at], low[at], grads[at], wide_first, wide_second, scalars, None)
        here = np.int32(seed + (start + lead) * STRIDE)
        bases[block, 0] = _pack(first_bits, first[at], noise, here, FIRST_TOP)
        bases[block, 1] = _pack(second_bits, second[at], noise, here, SECOND_TOP)


@_kernel
def _fingerprint(words: Any, start: int) -> Any:
    total = np.uint64(0)
    for i in range(words.size):
        mixed = (np.uint64(words[i]) + (np.uint64(start + i) << np.uint64(32))) * np.uint64(
            0x2545F4914F6CDD1D
        )
        total += (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x5851F42D4C957F2D)
    return np.int64(total)


@_kernel
def dequantize(scales: Any, codes: Any, levels: Any, weights: Any) -> None:
    """Each row of ``codes`` is a block's bytes, of which the scale takes the first four."""
    for row in range(len(weights)):
        scale = scales[row]
        if len(levels) == 16:
            for at in range(weights.shape[1] // 2):
                code = codes[row, 4 + at]
                weights[row, 2 * at] = levels[code >> 4] * scale
                weights[row, 2 * at + 1] = levels[code & 15] * scale
        else:
            for at in range(weights.shape[1]):
                weights[row, at] = levels[codes[row, 4 + at]] * scale


def bound_adam(
    weights: Tensor,
    remainder: Tensor | None,
    grads: Tensor,
    first: Tensor,
    second: Tensor,
    coefficients: AdamCoefficients,
    blocks: Blocks | None = None,
) -> Callable[[slice, AdamPass], None]:
    """Return a call that steps a slice of flat fp32 weights, or bf16 ones with their remainder.

    With ``blocks`` the moments are codes, and a slice is whole blocks, counted from the start of
    the first, and the pass must be ``ALL``. The call holds numpy arrays, since each torch call
    would queue for the GIL.
    """
    kernel, tensors = _adam_whole, [weights, grads]
    if remainder is not None:
        bits = grads if grads.dtype == torch.float32 else grads.view(torch.int16)
        kernel, tensors = _adam_split, [weights.view(torch.int16), remainder, bits]
    arrays = [tensor.numpy() for tensor in (*tensors, first, second)]
    scalars = tuple(map(np.float32, coefficients))

    def exact(part: slice, which: AdamPass) -> None:
        parts = [array[part] for array in arrays]
        if which is AdamPass.MOMENTS:
            _adam_moments(*parts[-3:], scalars)
        else:
            kernel(*parts, scalars, which is AdamPass.MASTERS or None)

    if blocks is None:
        return exact
    blocks = blocks._replace(bases=blocks.bases.numpy())  # type: ignore[arg-type]

    def coded(part: slice, which: AdamPass) -> None:
        assert which is AdamPass.ALL
        own, here = blocks.within(part)
        high, *others = (array[own] for array in arrays)
        low = None if remainder is None else others.pop(0)
        layout = here.bases, here.lead, here.seed(), _NOISE
        _adam_coded(high, low, *others, layout, scalars)

    return coded


def adam(weights: Tensor, *arguments: Any) -> None:
    bound_adam(weights, *arguments)(slice(0, len(weights) + BLOCK_NUMEL), AdamPass.ALL)


def fingerprint(buffer: Tensor, start: int = 0) -> Tensor:
    """Hash a flat buffer's 32-bit words and their positions, from ``start`` on, to one int64.

    The hashes of a buffer's parts add up to that of the whole.
    """
    return torch.tensor(_fingerprint(buffer.view(torch.uint32).numpy(), start), device="cpu")


def fill_nan_if(values: Tensor, flag: Tensor) -> None:
    if flag:
        values.fill_(torch.nan)
