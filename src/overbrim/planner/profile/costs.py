"""How long one operator takes on a GPU: by its arithmetic, its memory traffic or its launch."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from overbrim.planner.rates import Rates
from overbrim.platform.torch_private import meta_ops

# Fused attention interleaves its products with a softmax, and so falls short of a pure product.
# Each tile of queries also has a fixed cost, as of this many keys. Both are fitted on an H100.
_ATTENTION_EFFICIENCY, _OVERHEAD_KEYS = 0.73, 450
# torch vectorises its loads only when the operands have one dense layout.
_STRIDED_EFFICIENCY = 0.6

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These read no more of an input than they write.
_PICKS = {"embedding", "gather", "index", "index_select", "nll_loss_forward", "nll_loss_backward"}
_PICKS |= {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sizes) * tensor.itemsize


def _attention_flops(name: str, args: Any) -> float:
    backward = name.endswith("_backward")
    query, key, value = args[backward : backward + 3]
    pairs = math.prod(query.shape[:3]) * (key.size(2) + _OVERHEAD_KEYS)
    causal_at = {"flash": (4, 11), "efficient": (6, 11)}[name.split("_")[4]][backward]
    if len(args) > causal_at and args[causal_at]:
        pairs /= 2
    # Backward makes the scores again, and two gradients for each of forward's products.
    return 2 * pairs * (query.size(3) + value.size(3)) * (2.5 if backward else 1)


def _flops(op: meta_ops.OpOverload, args: Any, kwargs: Any, result: Any) -> float:
    name = meta_ops.traits(op).name
    if name.startswith(meta_ops.FUSED_ATTENTION):
        return _attention_flops(name, args) / _ATTENTION_EFFICIENCY
    if name == "addmm_":
        return 2 * args[1].numel() * args[2].size(1)
    if "grouped_mm" in name:
        # Each row meets one expert.
        left, right = args[:2]
        return 2 * left.numel() * right.size(-1) * (2 if name.endswith("_backward") else 1)
    return meta_ops.counted_flops(op, args, kwargs, result)


class OperatorKind(enum.Enum):
    PRODUCT = "product"
    ATTENTION = "attention"
    OTHER = "other"


def operator_kind(op: meta_ops.OpOverload, args: Any, kwargs: Any, result: Any) -> OperatorKind:
    if meta_ops.traits(op).name.startswith(meta_ops.FUSED_ATTENTION):
        return OperatorKind.ATTENTION
    return OperatorKind.PRODUCT if _flops(op, args, kwargs, result) else OperatorKind.OTHER


def operator_seconds(
    op: meta_ops.OpOverload,
    args: Any,
    kwargs: Any,
    result: Any,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    rates: Rates,
) -> float:
    traits = meta_ops.traits(op)
    if traits.only_views or traits.name in _ALLOCATIONS:
        return 0.0
    written = sum(map(_distinct_bytes, outputs))
    most = written if traits.name in _PICKS else math.inf
    moved = written + sum(min(_distinct_bytes(each), most) for each in inputs)
    seconds = moved / rates.device_bytes_per_second
    if flops := _flops(op, args, kwargs, result):
        half = inputs[0].itemsize <= 2
        rate = rates.half_flops_per_second if half else rates.single_flops_per_second
        seconds = max(seconds, flops / rate)
    elif _is_strided(inputs):
        seconds /= _STRIDED_EFFICIENCY
    return max(seconds, rates.launch_seconds)


def _is_strided(inputs: Sequence[Tensor]) -> bool:
    operands = [each for each in inputs if each.dim() and each.is_floating_point()]
    return any(not each.is_contiguous() or each.shape != operands[0].shape for each in operands)
