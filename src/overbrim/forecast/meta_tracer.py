"""Run operators on meta tensors, and record their time and the lifetime of their memory."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from overbrim.errors import Unsupported
from overbrim.forecast.meta_values import MetaValues
from overbrim.forecast.operator_costs import kernel_of
from overbrim.ops.lazy_logits import LazyLogits
from overbrim.planner.profile.costs import CostModel, Kernel, KernelKind
from overbrim.planner.rates import Rates
from overbrim.platform.torch_private import meta_ops

_META = torch.device("meta")
_ALLOCATION_UNIT_BYTES = 512


@dataclass(eq=False)
class Allocation:
    """One storage, held from the tick ``allocated_at`` up to, but not at, ``freed_at``."""

    nbytes: int
    allocated_at: float
    freed_at: float = math.inf
    from_product: bool = False  # a matmul or attention made it
    into_product: bool = False  # a matmul reads it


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


class _ResultShape:
    """The geometry of a result, from which a like one is made."""

    def __init__(self, tensor: Tensor) -> None:
        self._geometry, self._dtype = (tensor.shape, tensor.stride()), tensor.dtype

    def make(self) -> Tensor:
        return torch.empty_strided(*self._geometry, dtype=self._dtype, device=_META)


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
            blanks, kernel = self._seen[key]
            result = blanks.make() if isinstance(blanks, _ResultShape) else _made(blanks)
            outputs = tensors_in((result,))
        else:
            result = meta_ops.run_meta(op, _on_meta(args), kwargs)
            outputs = tensors_in((result,))
            kernel = kernel_of(op, args, kwargs, result, inputs, outputs)
            if not traits.writes and len(self._fresh(outputs, inputs)) == len(outputs):
                blanks = meta_ops.tree_map_only(Tensor, _ResultShape, result)
                self._seen[key] = blanks, kernel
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


def _made(blanks: Any) -> Any:
    """Make new meta tensors in the place of a pytree's ``_ResultShape`` leaves."""
    return meta_ops.tree_map_only(_ResultShape, _ResultShape.make, blanks)


def _on_meta(args: Any) -> Any:
    """Move real tensors to meta: those that the model keeps outside its modules, on the GPU."""

    def moved(tensor: Tensor) -> Tensor:
        stays = tensor.is_meta or not tensor.dim()
        return tensor if stays else torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)

    return meta_ops.tree_map_only(Tensor, moved, args)
