"""The private parts of torch that a run on meta tensors relies on."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["OpOverload", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

_aten: Any = torch.ops.aten
_MATMULS = {each.default for each in (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm)}
# How the names of the fused attention operators start, forward and backward.
FUSED_ATTENTION = "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"
_formulas: dict[Any, Callable[..., int]] = {}


class Traits(NamedTuple):
    name: str
    writes: bool  # into an argument
    only_views: bool
    random: bool
    returns_value: bool  # a Python number, read from a tensor
    shaped_by_values: bool


@functools.cache
def traits(op: OpOverload) -> Traits:
    schema, name = op._schema, op.overloadpacket.__name__
    writes = any(each.alias_info and each.alias_info.is_write for each in schema.arguments)
    aliases = any(each.alias_info for each in schema.returns) or name == "_unsafe_view"
    return Traits(
        name,
        writes,
        only_views=(aliases and not writes) or torch.Tag.inplace_view in op.tags,
        random=torch.Tag.nondeterministic_seeded in op.tags,
        returns_value=torch.Tag.data_dependent_output in op.tags,
        shaped_by_values=torch.Tag.dynamic_output_shape in op.tags,
    )


def flop_formula(packet: Any) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Declare what a forecast charges one of our operators, given its arguments.

    torch's own registry would load Triton, and some formulas give a time rather than arithmetic.
    """
    return functools.partial(_formulas.setdefault, packet)


def counted_flops(op: OpOverload, args: Any, kwargs: Any, result: Any) -> int:
    """Return the count for our operators, matmuls and convolutions, and 0 for the rest."""
    if (formula := _formulas.get(op.overloadpacket)) is not None:
        return formula(*args, **kwargs)
    from torch.utils.flop_counter import flop_registry  # It looks for Triton, which is slow.

    count = flop_registry.get(op.overloadpacket)
    return count(*args, **kwargs, out_val=result) if count else 0


def run_meta(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in _MATMULS and len(dtypes := {each.dtype for each in args}) > 1:
        # As autocast would, which the meta device lacks.
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
        args = [torch.empty_like(each, dtype=narrowest) for each in args]
    if op is _aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
        # Only the meta kernel insists on bf16.
        narrow = (torch.empty_like(each, dtype=torch.bfloat16) for each in args[:2])
        return op(*narrow, *args[2:], **kwargs).to(args[0].dtype)
    return op(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        zeros = torch.zeros_like(attn_mask, dtype=query.dtype)
        attn_mask = zeros.masked_fill_(~attn_mask, -math.inf)
    fused = query.dim() == 4 and query.dtype != torch.float64
    if fused and attn_mask is None and query.itemsize == 2 and key.size(3) == value.size(3):
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    if fused and key.size(1) == query.size(1):
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.size(2))
        efficient = _aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, bias, True, dropout_p, is_causal)[0]
    unfused = _aten._scaled_dot_product_attention_math
    return unfused(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=enable_gqa)[0]


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    return _aten.native_dropout(tensor, p, train)[0] if train and p else tensor


@contextlib.contextmanager
def kernels_of_a_gpu() -> Iterator[None]:
    """Make meta tensors, and no others, take the fused kernels that CUDA tensors would.

    A function mode would miss the calls that torch's own Python functions make.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        library.impl("dropout", _dropout, "AutogradMeta")
        yield


@contextlib.contextmanager
def autocast_on_meta() -> Iterator[None]:
    """Let code open ``torch.autocast`` for a meta tensor's device type, which torch refuses."""
    stock = torch.autocast.__init__

    def accept_meta(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "meta":
            stock(self, "cpu", enabled=False)
        else:
            stock(self, device_type, *args, **kwargs)

    with mock.patch.object(torch.autocast, "__init__", accept_meta):
        yield


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Inside, new tensors have a device and no memory, and the caller's modes see nothing."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with _disable_current_modes(), FakeTensorMode(allow_non_fake_inputs=True):
        yield


def is_fake(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def uncompiled(module: nn.Module) -> nn.Module:
    """Return what ``torch.compile`` wrapped, or else the module itself."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    wrapped = frames is not None and isinstance(module, frames.OptimizedModule)
    return module.get_submodule("_orig_mod") if wrapped else module


def drop_compiled_call(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)
