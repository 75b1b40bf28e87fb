"""Describe an operator of the meta run to the cost model: its FLOPs and its memory traffic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from overbrim.planner.profile.costs import Kernel, KernelKind, attention
from overbrim.platform.torch_private import meta_ops

# torch vectorises its loads only when the operands have one dense layout.
_STRIDED_EFFICIENCY = 0.6
# Attention's backward computes the scores again, and two gradients for each of forward's matmuls.
_ATTENTION_BACKWARD_RATIO = 2.5

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These operators read no more of an input than they write.
_PICKS = {"embedding", "gather", "index", "index_select", "nll_loss_forward", "nll_loss_backward"}
_PICKS |= {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


def kernel_of(
    op: meta_ops.OpOverload,
    args: Any,
    kwargs: Any,
    result: Any,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> Kernel | None:
    """Return the kernel that a GPU would launch for this call, or None for a bare allocation."""
    name = meta_ops.traits(op).name
    if name in _ALLOCATIONS:
        return None
    if name.startswith(meta_ops.FUSED_ATTENTION):
        return _attention_kernel(name, args)
    written = sum(map(_distinct_bytes, outputs))
    most = written if name in _PICKS else math.inf
    traffic_bytes = written + sum(min(_distinct_bytes(each), most) for each in inputs)
    if name == "addmm_":
        flops = 2 * args[1].numel() * args[2].size(1)
    elif "grouped_mm" in name:  # Its rows are routed already, so each meets one expert.
        flops = 2 * args[0].numel() * args[1].size(-1) * (2 if name.endswith("_backward") else 1)
    else:
        flops = meta_ops.counted_flops(op, args, kwargs, result)
    if flops:
        return Kernel(KernelKind.MATMUL, flops, traffic_bytes, inputs[0].itemsize)
    efficiency = _STRIDED_EFFICIENCY if _is_strided(inputs) else 1
    return Kernel(KernelKind.POINTWISE, 0, traffic_bytes / efficiency, 0)


def _attention_kernel(name: str, args: Any) -> Kernel:
    backward = name.endswith("_backward")
    query, key, value = args[backward : backward + 3]
    causal_at = {"flash": (4, 11), "efficient": (6, 11)}[name.split("_")[4]][backward]
    causal = len(args) > causal_at and args[causal_at]
    batch, heads, length, head_dim = query.shape
    width = heads * (head_dim + value.size(3)) // 2
    kernel = attention(batch * length, key.size(2), width, query.itemsize, causal=causal)
    return kernel._replace(flops=kernel.flops * _ATTENTION_BACKWARD_RATIO) if backward else kernel


def _distinct_bytes(tensor: Tensor) -> int:
    """Return a tensor's bytes without its broadcast dimensions."""
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sizes) * tensor.itemsize


def _is_strided(inputs: Sequence[Tensor]) -> bool:
    """Is any floating-point operand broadcast, or not contiguous?"""
    operands = [each for each in inputs if each.dim() and each.is_floating_point()]
    return any(not each.is_contiguous() or each.shape != operands[0].shape for each in operands)
