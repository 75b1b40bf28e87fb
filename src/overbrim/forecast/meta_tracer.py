"""Run operators on meta tensors, and record their time and the lifetime of their memory."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from overbrim.errors import Unsupported
from overbrim.forecast.meta_values import MetaValues
from overbrim.ops.lazy_logits import LazyLogits
from overbrim.planner.profile.costs import CostModel, Kernel, KernelKind, attention, grouped_flops
from overbrim.planner.rates import Rates
from overbrim.platform.torch_private import meta_ops

_META = torch.device("meta")
_ALLOCATION_UNIT_BYTES = 512
# torch vectorises its loads only when the operands have one dense layout.
_STRIDED_EFFICIENCY = 0.6
# Attention's backward computes the scores again, and two gradients for each of forward's matmuls.
_ATTENTION_BACKWARD_RATIO = 2.5
# A matmul is low-rank if its result is this many times as wide as its input.
_LOW_RANK = 16

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These operators read no more of an input than they write.
_PICKS = {"embedding", "gather", "index", "index_select", "nll_loss_forward", "nll_loss_backward"}
_PICKS |= {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


@dataclass(eq=False)
class Allocation:
    """One storage, held from the tick ``allocated_at`` up to, but not at, ``freed_at``."""

    nbytes: int
    allocated_at: float
    freed_at: float = math.inf
    from_product: bool = False  # a matmul or attention made it
    into_product: bool = False  # a matmul reads it
    low_rank: bool = False  # a matmul made it from a thin input, as an adapter's second one does


def tensors_in(items: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among an operator's arguments or results. Pytrees are too slow here."""
    found = []
    for value in items:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _signature(value: Any) -> Any:
    """Return a hashable key for arguments, with each tensor reduced to its geometry and dtype."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return (
        tuple(map(_signature, value)) if isinstance(value, list | tuple) else (value, type(value))
    )


def _maker(like: Tensor) -> Callable[[], Tensor]:
    """Return a function that makes a meta tensor of this one's geometry and dtype."""
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=_META)


class MetaTracer(meta_ops.TorchDispatchMode):
    """A dispatch mode that counts one tick for each operator that a GPU would run.

    One thread uses it, since autograd runs meta nodes on the caller's. Between operators,
    ``allocations`` is in order of allocation, and ``seconds`` is the predicted time so far. The
    caller replaces ``costs`` where code runs compiled or in fp8.
    """

    def __init__(self, rates: Rates, meta_values: MetaValues) -> None:
        super().__init__()
        self.costs, self._meta_values = CostModel(rates), meta_values
        self.tick, self.seconds = 0, 0.0
        self.allocations: list[Allocation] = []
        self._allocation_of = weakref.WeakKeyDictionary[UntypedStorage, Allocation]()
        # Most meta kernels are slow Python, and a model repeats the same few hundred calls.
        self._seen: dict[Hashable, tuple[Any, Kernel | None]] = {}

    def allocations_in(self, tree: Any) -> set[Allocation]:
        """Return the traced allocations behind the tensors in a pytree."""
        tensors = (each for each in meta_ops.tree_leaves(tree) if isinstance(each, Tensor))
        allocations = (
            self._allocation_of.get(each.untyped_storage()) for each in tensors if each.is_meta
        )
        return {allocation for allocation in allocations if allocation is not None}

    def __torch_dispatch__(
        self, op: meta_ops.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if LazyLogits in types:
            return NotImplemented
        kwargs, traits = kwargs or {}, meta_ops.traits(op)
        inputs = tensors_in((*args, *kwargs.values()))
        for tensor in inputs:
            if not tensor.is_meta and isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                raise Unsupported(
                    f"The model uses a parameter of shape {list(tensor.shape)} through a closure "
                    "or a global, where plan cannot stand in for it. Reach it through the module, "
                    "or leave example_inputs out to plan the state alone."
                )
        target, from_device = kwargs.get("device"), any(each.is_meta for each in inputs)
        to_host = target is not None and target.type == "cpu"
        if not from_device and (target is None or to_host):
            return op(*args, **kwargs)
        if traits.only_views:
            return op(*args, **kwargs)
        if to_host or traits.returns_value:
            return self._meta_values.read(op, args, kwargs, inputs)[0]
        if target is not None:
            kwargs = kwargs | {"device": _META}
        self.tick += 1
        result, kernel = self._compute(op, args, kwargs, inputs)
        kind = KernelKind.POINTWISE if kernel is None else kernel.kind
        if not traits.writes:
            self._record_allocations(tensors_in((result,)), inputs)
        if kind is not KernelKind.POINTWISE:
            for allocation in self.allocations_in(result):
                allocation.from_product = True
                allocation.low_rank = traits.name == "mm" and _is_low_rank(*args)
        for allocation in self.allocations_in(inputs) if kind is KernelKind.MATMUL else ():
            allocation.into_product = True
        return result

    def _compute(
        self, op: meta_ops.OpOverload, args: Any, kwargs: Any, inputs: list[Tensor]
    ) -> tuple[Any, Kernel | None]:
        """Run an operator on meta tensors and add its time. Return its result and its kernel."""
        traits = meta_ops.traits(op)
        if traits.name == "index":
            args = args[0], [each for index in args[1] for each in self._positions(index)]
        elif traits.shaped_by_values:
            real, guessed = self._meta_values.read(op, args, kwargs, inputs)
            self.seconds += self.costs.rates.launch_seconds
            return meta_ops.tree_map_only(
                Tensor, lambda each: self._to_meta(each, guessed), real
            ), None

        key = op, _signature((args, tuple(kwargs.items())))
        if key in self._seen:
            makers, kernel = self._seen[key]
            result = makers() if callable(makers) else meta_ops.tree_map_only(partial, call, makers)
            outputs = tensors_in((result,))
        else:
            result = meta_ops.run_meta(op, _on_meta(args), kwargs)
            outputs = tensors_in((result,))
            kernel = _kernel_of(op, args, kwargs, result, inputs, outputs)
            if not traits.writes and len(self._fresh(outputs, inputs)) == len(outputs):
                self._seen[key] = meta_ops.tree_map_only(Tensor, _maker, result), kernel
        self.seconds += 0 if kernel is None else self.costs.kernel_seconds(kernel)
        self._meta_values.follow(op, args, kwargs, inputs, outputs)
        return result, kernel

    def _positions(self, index: Tensor | None) -> Iterable[Tensor | None]:
        """Turn a mask into positions, so that the masked tensor needs no values."""
        if index is None or index.dtype != torch.bool:
            return [index]
        return self._compute(torch.ops.aten.nonzero.default, (index,), {}, [index])[0].unbind(1)

    def _to_meta(self, real: Tensor, guessed: bool) -> Tensor:
        meta = torch.empty_like(real, device=_META)
        self._meta_values.remember(meta, real, guessed=guessed)
        return meta

    @staticmethod
    def _fresh(outputs: list[Tensor], inputs: list[Tensor]) -> list[UntypedStorage]:
        """Return the outputs' storages that no input shares."""
        old = [each.untyped_storage() for each in inputs if each.is_meta]
        new = {id(s): s for s in (each.untyped_storage() for each in outputs if each.is_meta)}
        return [storage for storage in new.values() if not any(storage is each for each in old)]

    def _record_allocations(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        """Record each new storage, rounded as CUDA's allocator would, and watch for its release."""
        for storage in self._fresh(outputs, inputs):
            nbytes = -(-storage.nbytes() // _ALLOCATION_UNIT_BYTES) * _ALLOCATION_UNIT_BYTES
            self.allocations.append(
                self._allocation_of.setdefault(storage, Allocation(nbytes, self.tick))
            )
            weakref.finalize(storage, self._record_free, self.allocations[-1]).atexit = False

    def _record_free(self, allocation: Allocation) -> None:
        allocation.freed_at = self.tick + 1


def _is_low_rank(x: Tensor, weight: Tensor) -> bool:
    return _LOW_RANK * x.size(1) <= weight.size(1)


def _on_meta(args: Any) -> Any:
    """Move real tensors to meta: those that the model keeps outside its modules, on the GPU."""

    def moved(tensor: Tensor) -> Tensor:
        stays = tensor.is_meta or not tensor.dim()
        return tensor if stays else torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)

    return meta_ops.tree_map_only(Tensor, moved, args)


def _kernel_of(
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
        flops: float = 2 * args[1].numel() * args[2].size(1)
    elif "grouped_mm" in name:  # Its rows are routed already, so each meets one expert.
        flops = 2 * args[0].numel() * args[1].size(-1) * (2 if name.endswith("_backward") else 1)
    else:
        flops = meta_ops.counted_flops(op, args, kwargs, result)
    if name.startswith("routed_"):
        order, offsets = inputs[-2:]
        flops = grouped_flops(flops, len(order), len(offsets) - 1)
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
