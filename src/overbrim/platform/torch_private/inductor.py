"""Inductor, set up so that a result does not depend on which operators it happens to fuse.

One block has several graphs: with and without gradients, with static and dynamic shapes, and with
more or fewer tensors saved. Each is fused in its own way. If they rounded differently, a policy's
log-probabilities would differ from its own earlier ones, and from its reference model's.

Importing this module loads Inductor, which takes seconds.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.utils.checkpoint import CheckpointPolicy

_aten, _CONVERT = torch.ops.aten, torch.ops.prims.convert_element_type.default
_SUMS = (_aten.sum, _aten.mean, _aten.cumsum, _aten.var, _aten.var_mean)
_SAVED = (_aten._grouped_mm, _aten.topk, _aten.sort, _aten.argmax, _aten.max)


def _call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert an operator, with its fake result, that rounds half-precision values as eager does."""
    node = graph.call_function(op, args, kwargs)
    fakes: Any = fx.map_arg(args, lambda each: each.meta["val"])
    with torch._guards.detect_fake_mode(fakes):  # type: ignore[union-attr]
        node.meta["val"] = op(*fakes, **kwargs)
    node.meta["low_precision_pointwise_barrier"] = True
    return node


def _widened(graph: fx.Graph, node: fx.Node) -> list[fx.Node]:
    """Insert an equal of a reduction that accumulates in fp64, and return its results."""

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return _call(graph, op, *args, **kwargs)

    def wide(op: Any, x: Any, **kwargs: Any) -> fx.Node:
        return call(op, call(_CONVERT, x, torch.float64), *node.args[1:], **kwargs)

    x, value = node.args[0], node.meta["val"]
    if not isinstance(value, tuple | list):
        options = {name: each for name, each in node.kwargs.items() if name != "dtype"}
        return [call(_CONVERT, wide(node.target, x, **options), value.dtype)]
    dtype = value[0].dtype
    if node.kwargs == {"correction": 0, "keepdim": True} and dtype == torch.float32:
        # A layer norm takes two passes. One would divide in fp64, which most GPUs do slowly.
        mean = call(_CONVERT, wide(_aten.mean.dim, x, keepdim=True), dtype)
        centered = call(_aten.sub.Tensor, x, mean)
        squares = call(_aten.mul.Tensor, centered, centered)
        return [call(_CONVERT, wide(_aten.mean.dim, squares, keepdim=True), dtype), mean]
    both = wide(node.target, x, **node.kwargs)
    return [call(_CONVERT, call(operator.getitem, both, at), dtype) for at in range(2)]


class _SumInFp64(CustomGraphPass):
    """Accumulate forward's sums in fp64, so that their order no longer shows in an fp32 result.

    Inductor picks that order for each fused kernel, partly by timing. The kernels are bound by
    memory, so the wider additions are hidden.
    """

    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if (
                getattr(node.target, "overloadpacket", None) not in _SUMS
                or node.meta.get("partitioner_tag") == "is_backward"
                or not node.args[0].meta["val"].is_floating_point()
            ):
                continue
            with graph.inserting_before(node):
                results = _widened(graph, node)
            if len(results) == 1:
                node.replace_all_uses_with(results[0])
            for item in list(node.users):  # Each picks one result of a pair.
                item.replace_all_uses_with(results[item.args[1]])
                graph.erase_node(item)
            graph.erase_node(node)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


class _NeverRecompute(CustomGraphPass):
    """Keep the partitioner from running grouped matmuls, routing and our operators again.

    It takes any operator that it does not know to be cheap. And a second ``topk``, on inputs that
    were fused in another way, might choose other experts than forward did.
    """

    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            dear = getattr(node.target, "namespace", None) in ("overbrim", "transformers")
            if dear or getattr(node.target, "overloadpacket", None) in _SAVED:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


_OPTIONS: dict[str, Any] = {
    "joint_custom_pre_pass": _NeverRecompute(),
    "fallback_random": True,  # Draw the numbers that eager code draws.
    "emulate_precision_casts": True,  # Round after each operator, as eager code does.
    "pattern_matcher": False,  # Whether a matmul absorbs an addition would depend on what is saved.
    "post_grad_custom_pre_pass": _SumInFp64(),
    # Both would time trial kernels on tensors of their own, on a GPU that is nearly full.
    "shape_padding": False,
    "triton.autotune_pointwise": False,
}


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    return compile_fx(graph, inputs, config_patches=_OPTIONS)
