"""Triton kernels. Adam has the arithmetic of its twin in ``host``."""

# Triton reads annotations as its own types, so kernels carry none but ``constexpr``.
# mypy: disable-error-code="no-untyped-def"

import threading

import torch
import triton
import triton.language as tl
from torch import Tensor

from overbrim.kernels import codes
from overbrim.kernels.coefficients import AdamCoefficients
from overbrim.kernels.gpu_dequantize import dequantize as dequantize
from overbrim.kernels.launcher import Launcher
from overbrim.kernels.split import QUIET_NAN

_ADAM_BLOCK, _HASH_BLOCK, _FILL_BLOCK, _LOSS_BLOCK = 1024, 8192, 16384, 8192
_QUIET_NAN = tl.constexpr(QUIET_NAN)
_INFINITY, _INFINITE_LEVEL = tl.constexpr(codes.INFINITY), tl.constexpr(codes.INFINITE_LEVEL)
_DROPPED_BITS, _SIGN = tl.constexpr(codes.DROPPED_BITS), tl.constexpr(codes.SIGN)
_FIRST_TOP, _SECOND_TOP = tl.constexpr(codes.FIRST_TOP), tl.constexpr(codes.SECOND_TOP)
_STRIDE = tl.constexpr(codes.STRIDE)
# Several threads launch these kernels, and Triton compiles and loads without a lock.
_launching = threading.Lock()


@triton.jit
def _step(
    weights, remainder, grads, at, inside, first, second,
    grad_scale, l2, shrink, mix1, beta2, mix2, unbias2, eps, step_size,
    SPLIT: tl.constexpr,
):  # fmt: skip
    """Update the weights, and return the new moments."""
    if SPLIT:
        top = tl.load(weights + at, inside).to(tl.int32)
        rest = tl.load(remainder + at, inside).to(tl.int32)
        size = top & 0x7FFF
        rest = tl.where((size == 0) | ((size == 0x7F80) & (rest > 0)), 0, rest)
        value = ((top << 16) + rest).to(tl.float32, bitcast=True)
    else:
        value = tl.load(weights + at, inside)

    grad = tl.load(grads + at, inside).to(tl.float32) * grad_scale
    grad = tl.where(l2 != 0, grad + l2 * value, grad)
    first += mix1 * (grad - first)
    second = beta2 * second + mix2 * grad * grad
    value = value * shrink - tl.div_rn(step_size * first, tl.sqrt_rn(second) * unbias2 + eps)

    if SPLIT:
        bits = tl.where(value == value, value.to(tl.int32, bitcast=True), _QUIET_NAN)
        tl.store(weights + at, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(remainder + at, bits.to(tl.int16), inside)
    else:
        tl.store(weights + at, value, inside)
    return first, second


@triton.jit
def _adam(
    weights, remainder, grads, firsts, seconds, numel,
    grad_scale, l2, shrink, mix1, beta2, mix2, unbias2, eps, step_size,
    SPLIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < numel
    first, second = _step(
        weights, remainder, grads, at, inside,
        tl.load(firsts + at, inside), tl.load(seconds + at, inside),
        grad_scale, l2, shrink, mix1, beta2, mix2, unbias2, eps, step_size, SPLIT,
    )  # fmt: skip
    tl.store(firsts + at, first, inside)
    tl.store(seconds + at, second, inside)


@triton.jit
def _unpack(pointers, inside, bases, wanted, TOP: tl.constexpr):
    code = tl.load(pointers, inside, other=0).to(tl.int32)
    size = code & TOP
    level = size + tl.load(bases, wanted, other=0).to(tl.int32)[:, None]
    level = tl.where(size == 0, 0, tl.where(size == TOP, _INFINITE_LEVEL, level))
    return ((level << _DROPPED_BITS) | ((code - size) << 24)).to(tl.float32, bitcast=True)


@triton.jit
def _pack(value, noise, pointers, inside, bases, wanted, TOP: tl.constexpr):
    bits = value.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, _INFINITY)
    level = (size + ((noise & 0xFFFF) << (_DROPPED_BITS - 16)).to(tl.int32)) >> _DROPPED_BITS
    infinite = level == _INFINITE_LEVEL
    base = tl.maximum(tl.max(tl.where(inside & ~infinite, level, 0), 1) - (TOP - 1), 0)
    if TOP == _SECOND_TOP:
        code = tl.where(infinite, TOP, tl.maximum(level - base[:, None], tl.minimum(level, 1)))
    else:
        code = tl.where(infinite, TOP, tl.maximum(level - base[:, None], 0)) | (bits >> 24) & _SIGN
    tl.store(pointers, code.to(tl.uint8), inside)
    tl.store(bases, base.to(tl.int16), wanted)


# The seed changes at each step, which must not call for another kernel.
@triton.jit(do_not_specialize=["seed"])
def _adam_coded(
    weights, remainder, grads, firsts, seconds, numel, bases, lead, seed,
    grad_scale, l2, shrink, mix1, beta2, mix2, unbias2, eps, step_size,
    SPLIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    place = rows[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    at = place - lead
    inside, wanted = (at >= 0) & (at < numel), rows * BLOCK - lead < numel
    bases += 2 * rows
    first, second = _step(
        weights, remainder, grads, at, inside,
        _unpack(firsts + at, inside, bases, wanted, _FIRST_TOP),
        _unpack(seconds + at, inside, bases + 1, wanted, _SECOND_TOP),
        grad_scale, l2, shrink, mix1, beta2, mix2, unbias2, eps, step_size, SPLIT,
    )  # fmt: skip
    tl.debug_barrier()  # Other warps may have yet to read the bases that this one replaces.
    noise = place.to(tl.uint32) * _STRIDE + seed.to(tl.uint32)
    _pack(first, noise, firsts + at, inside, bases, wanted, _FIRST_TOP)
    _pack(second, noise >> 16, seconds + at, inside, bases + 1, wanted, _SECOND_TOP)


@Launcher
@triton.jit(do_not_specialize=["start"])
def _fingerprint(words, total, numel, start, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(words + at, at < numel, other=0).to(tl.int64)
    mixed = (word + ((start + at) << 32)) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D
    tl.atomic_add(total, tl.sum(tl.where(at < numel, mixed, 0)), sem="relaxed")


def adam(
    weights: Tensor,
    remainder: Tensor | None,
    grads: Tensor,
    first: Tensor,
    second: Tensor,
    coefficients: AdamCoefficients,
    blocks: codes.Blocks | None = None,
) -> None:
    """Step flat fp32 weights, or bf16 weights with their remainder, in place."""
    split = remainder is not None
    stored = weights.view(torch.int16) if split else weights
    tensors = stored, remainder if split else stored, grads, first, second
    # Unfused, it rounds as the host kernel does, so no result depends on the placement.
    options, numel = {"SPLIT": split, "enable_fp_fusion": False}, weights.numel()
    with _launching, torch.cuda.device_of(weights):
        if blocks is None:
            grid = (triton.cdiv(numel, _ADAM_BLOCK),)
            _adam[grid](*tensors, numel, *coefficients, BLOCK=_ADAM_BLOCK, **options)
            return
        grid = (triton.cdiv(blocks.lead + numel, _ADAM_BLOCK),)
        layout = blocks.bases, blocks.lead, blocks.seed()
        tile = {"ROWS": _ADAM_BLOCK // codes.BLOCK_NUMEL, "BLOCK": codes.BLOCK_NUMEL}
        _adam_coded[grid](*tensors, numel, *layout, *coefficients, **tile, **options)


def fingerprint(buffer: Tensor, start: int = 0) -> Tensor:
    """As ``host.fingerprint``, with other values and without a host sync."""
    words = buffer.view(torch.int32)
    total = torch.zeros((), dtype=torch.int64, device=buffer.device)
    grid, options = (-(-words.numel() // _HASH_BLOCK), 1, 1), {"BLOCK": _HASH_BLOCK, "num_warps": 8}
    with _launching:
        _fingerprint(grid, (words, total), (words.numel(), start), options)
    return total


@triton.jit(do_not_specialize=["numel"])
def _fill_nan(values, flag, numel, BLOCK: tl.constexpr):
    if tl.load(flag):
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(values + at, tl.full([BLOCK], float("nan"), tl.float32), at < numel)


def fill_nan_if(values: Tensor, flag: Tensor) -> None:
    """Make contiguous ``values`` NaN if the bool is set. If not, their memory is not touched."""
    grid = (-(-values.numel() // _FILL_BLOCK),)
    with _launching, torch.cuda.device_of(values):
        _fill_nan[grid](values, flag, values.numel(), BLOCK=_FILL_BLOCK, num_warps=8)


@triton.jit
def _loss(logits, targets, losses, width, ignore_index, GRAD: tl.constexpr, BLOCK: tl.constexpr):
    """Store the cross entropy of one row of logits. With ``GRAD``, its gradient replaces them."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    target = tl.load(targets + row)
    counts = target != ignore_index
    # Each lane keeps its own running maximum, so the loop has no reduction in it.
    tops, sums = tl.full([BLOCK], -3.0e38, tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at, at < width, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(tops, x)
        sums, tops = sums * tl.exp(tops - higher) + tl.exp(x - higher), higher
    top = tl.max(tops)
    total = top + tl.log(tl.sum(sums * tl.exp(tops - top)))
    chosen = tl.load(logits + target, counts & (target >= 0) & (target < width), other=0.0)
    tl.store(losses + row, tl.where(counts, total - chosen.to(tl.float32), 0.0))
    if GRAD:
        tl.debug_barrier()  # Every warp must have read the target's logit.
        for start in range(0, width, BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = tl.load(logits + at, at < width, other=0.0).to(tl.float32)
            grad = tl.exp(x - total) - tl.where(at == target, 1.0, 0.0)
            tl.store(logits + at, tl.where(counts, grad, 0.0), at < width)


def cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int, with_grad: bool) -> Tensor:
    """Return the summed loss of contiguous rows. ``with_grad`` leaves its gradient in them."""
    losses = torch.empty(len(logits), dtype=torch.float32, device=logits.device)
    with torch.cuda.device_of(logits):
        arguments = logits, targets, losses, logits.size(1), ignore_index
        _loss[(len(logits),)](*arguments, GRAD=with_grad, BLOCK=_LOSS_BLOCK, num_warps=16)
    return losses.sum()
