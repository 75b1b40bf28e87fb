"""A Triton kernel that turns rows of logits into their loss and, in place, its gradient."""

# Triton reads annotations as its own types, so kernels carry none but ``constexpr``.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192


@triton.jit
def _rows(logits, targets, losses, width, ignore_index, GRAD: tl.constexpr, BLOCK: tl.constexpr):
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
        _rows[(len(logits),)](*arguments, GRAD=with_grad, BLOCK=_BLOCK, num_warps=16)
    return losses.sum()
