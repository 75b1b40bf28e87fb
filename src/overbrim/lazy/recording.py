"""Decide for each operator whether it can be deferred, and record it or run it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from overbrim.lazy.history import (
    Geometry,
    LazyStorage,
    Operand,
    RecordedOp,
    Version,
    before_exact_copy,
)
from overbrim.lazy.operators import Operator, describe
from overbrim.lazy.replay import ReplayCache, allocate
from overbrim.lazy.skipping import advance_generator
from overbrim.lazy.storage import (
    LazyTensorBase,
    from_loader,
    has_no_memory,
    is_lazy,
    lazy_storage_of,
    peek,
    realize,
    wrap,
)
from overbrim.platform.torch_private import dispatch
from overbrim.platform.torch_private.dispatch import OpOverload, tree_leaves, tree_map_only
from overbrim.platform.torch_private.internals import aten_cast, plain_torch

_META = torch.device("meta")
_CPU = torch.device("cpu")


def dispatch_operator(
    op: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    cache: ReplayCache | None,
    lazy_class: type[LazyTensorBase],
) -> Any:
    """Record or run one operator. ``cache`` is None outside ``lazy_init``."""
    operator = describe(op)
    if operator.composite is not None:
        return operator.composite(*args, **kwargs)
    if operator.name == "lift_fresh":
        return _lift(args[0], lazy_class)
    return _OperatorCall(operator, operator.bind(args, kwargs), cache, lazy_class).dispatch()


def _lift(tensor: Tensor, lazy_class: type[LazyTensorBase]) -> Tensor:
    """``torch.tensor`` and ``from_numpy`` end here. An array's memory has to stay shared."""
    if is_lazy(tensor) or tensor.is_meta or not _is_plain(tensor) or tensor.numel() == 0:
        return tensor
    if not tensor.untyped_storage().resizable() or not tensor.is_contiguous():
        return tensor
    if tensor.dtype == torch.uint8:  # Perhaps a generator's state, which is read by pointer.
        return tensor
    return from_loader(lazy_class, tensor.clone, tensor.shape, tensor.dtype, tensor.device)


def _is_plain(tensor: Tensor) -> bool:
    if is_lazy(tensor):
        return True
    ordinary = type(tensor).__torch_dispatch__ is nn.Parameter.__torch_dispatch__
    return (
        ordinary
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn)
    )


def _on_meta(tensor: Tensor) -> Tensor:
    with plain_torch(dispatch_subclasses=True):
        return Geometry.of(tensor).view(allocate(tensor.untyped_storage().nbytes(), _META))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@dataclass
class _OperatorCall:
    """One call of an operator, which ``dispatch`` either records or runs."""

    operator: Operator
    arguments: dict[str, Any]
    cache: ReplayCache | None
    lazy_class: type[LazyTensorBase]

    def __post_init__(self) -> None:
        self.tensors = _tensors(self.arguments)
        self.written = _tensors([self.arguments.get(name) for name in self.operator.written])
        self.grad_enabled = torch.is_grad_enabled()
        self.meta_tensors: dict[int, Tensor] = {}

    def dispatch(self) -> Any:
        if not self._can_defer():
            return self._run_now()
        device = self._device()
        with plain_torch(dispatch_subclasses=True):
            try:
                outcome = self._run_on_meta()
            except Exception:
                # The shape depends on values, or the call is wrong: then torch's error follows.
                results = []
            else:
                results = _tensors(outcome) + [self.meta_tensors[id(t)] for t in self.written]
        if not results or not all(each.is_meta and _is_plain(each) for each in results):
            return self._run_now()
        if self._is_blank(results[0]):
            return self._run_now()
        if self.operator.is_view:
            base = self.tensors[0]
            view = functools.partial(dispatch.wrapper_tensor, self.lazy_class, alias_of=base)
            return tree_map_only(Tensor, lambda like: view(like, base.device), outcome)
        if self.operator.needs_measuring:
            outcome = tree_map_only(Tensor, _on_meta, self._run_now())
        return self._record(outcome, device)

    def _can_defer(self) -> bool:
        operator, tensors = self.operator, self.tensors
        if operator.is_foreign or not operator.returns_plain_tensors or operator.name == "set_":
            return False
        if not all(map(_is_plain, tensors)) or self._device().type == "meta":
            return False
        if operator.is_view:
            return is_lazy(tensors[0])
        if not all(map(has_no_memory, self.written)):
            return False
        if self.cache is not None and operator.reads_only_shape:
            return True
        if not any(map(has_no_memory, tensors)):
            return not tensors and self.cache is not None
        # Outside ``lazy_init``, what is derived from weights, such as a norm, is real. Programs put
        # it in tensors of their own, and nothing there can catch ``real.data = lazy``.
        keeps_whole_tensors = operator.is_copy_or_pointwise or operator.reads_only_shape
        if self.cache is None and not (self.written or keeps_whole_tensors):
            return False
        # Deferring means keeping a copy of each real argument, which has to be worth it.
        real = [tensor for tensor in tensors if tensor.dim() and not has_no_memory(tensor)]
        if not real:
            return True
        if self.written:
            beside = sum(t.nbytes for t in real if t.device == self.written[0].device)
            return beside < max(1, sum(lazy_storage_of(t).nbytes for t in self.written))
        return self.cache is not None and not any(tensor.is_meta for tensor in real)

    def _is_blank(self, result: Tensor) -> bool:
        """Torch makes ``empty(0)`` and ``real.new_empty([])`` to put real storage in them."""
        if not self.tensors:
            return result.numel() == 0
        return result.numel() <= 1 and not any(map(is_lazy, self.tensors))

    def _device(self) -> torch.device:
        device = self.arguments.get("device")
        if self.written:
            return self.written[0].device
        if device is None:
            return next((t.device for t in self.tensors if t.device != _CPU), _CPU)
        if device.type in ("cpu", "meta"):
            return torch.device(device.type)
        if device.index is None:
            return torch.device(device.type, torch.get_device_module(device).current_device())
        return device

    def _run_on_meta(self) -> Any:
        storages: dict[LazyStorage, UntypedStorage] = {}

        def to_meta(tensor: Tensor) -> Tensor:
            if not is_lazy(tensor):
                return self.meta_tensors.setdefault(id(tensor), _on_meta(tensor))
            lazy_storage = lazy_storage_of(tensor)
            storage = storages.setdefault(lazy_storage, allocate(lazy_storage.nbytes, _META))
            return self.meta_tensors.setdefault(id(tensor), Geometry.of(tensor).view(storage))

        arguments = tree_map_only(Tensor, to_meta, self.arguments)
        if "device" in self.operator.names:
            arguments["device"] = _META
        if "generator" in arguments:
            arguments["generator"] = None
        if "pin_memory" in arguments:
            arguments["pin_memory"] = False
        return self.operator.op(**arguments)

    def _record(self, outcome: Any, device: torch.device) -> Any:
        storage_indices: dict[LazyStorage, int] = {}
        with plain_torch(dispatch_subclasses=True):
            recorded = self._recorded_op(device, storage_indices)
            if self.operator.is_random:
                own, drawn = self.arguments.get("generator"), _tensors(outcome) or self.written
                advance_generator(recorded, drawn[0], device, own, self.cache)
        for tensor in self.written:
            lazy_storage, after = lazy_storage_of(tensor), self.meta_tensors[id(tensor)]
            nbytes = after.untyped_storage().nbytes()
            if not self.operator.reshapes_in_place or nbytes != lazy_storage.nbytes:
                lazy_storage.version = Version(recorded, nbytes, storage_indices[lazy_storage])
                lazy_storage.nbytes = nbytes
                self._track(lazy_storage)
            self._follow_geometry(tensor, after)

        positions = {id(leaf): index for index, leaf in enumerate(tree_leaves(outcome))}

        def result(like: Tensor) -> Tensor:
            nbytes = like.untyped_storage().nbytes()
            version = Version(recorded, nbytes, positions[id(like)], Geometry.of(like))
            return wrap(self.lazy_class, like, self._track(LazyStorage(nbytes, device, version)))

        return self._with_own_arguments(outcome, functools.partial(tree_map_only, Tensor, result))

    def _recorded_op(
        self, device: torch.device, storage_indices: dict[LazyStorage, int]
    ) -> RecordedOp:
        arguments = dict(self.arguments)
        if "device" in self.operator.names:
            arguments["device"] = device
        if self.operator.reads_only_shape:
            arguments["self"] = self.meta_tensors[id(arguments["self"])]
        ignored = self._overwritten()

        def operand(tensor: Tensor) -> Operand | Tensor:
            if not has_no_memory(tensor):
                # Its owner, who may be numpy, is free to change it before the replay.
                return (peek(tensor) if is_lazy(tensor) else tensor).detach().clone()
            storage = lazy_storage_of(tensor)
            index = storage_indices.setdefault(storage, len(storage_indices))
            version = None if storage in ignored else storage.version
            return Operand(Geometry.of(tensor), storage.nbytes, storage.device, index, version)

        arguments = tree_map_only(Tensor, operand, arguments)
        if self.operator.op is aten_cast and isinstance(copied := arguments["self"], Operand):
            arguments["dtype"] = arguments.get("dtype") or copied.geometry.dtype
            arguments["self"] = before_exact_copy(copied)
        if "generator" in self.operator.names:
            arguments["generator"] = None
        written = frozenset(storage_indices[lazy_storage_of(tensor)] for tensor in self.written)
        return RecordedOp(self.operator.op, arguments, written, self.grad_enabled)

    def _overwritten(self) -> set[LazyStorage]:
        """The storages whose past no longer matters after this call."""
        storages = [lazy_storage_of(tensor) for tensor in self.tensors if is_lazy(tensor)]
        return {
            lazy_storage
            for tensor in _tensors([self.arguments[name] for name in self.operator.overwritten])
            if storages.count(lazy_storage := lazy_storage_of(tensor)) == 1
            and Geometry.of(tensor).covers(lazy_storage.nbytes)
            and self.meta_tensors[id(tensor)].shape == tensor.shape
        }

    def _track(self, lazy_storage: LazyStorage) -> LazyStorage:
        if self.cache is not None:
            self.cache.track(lazy_storage)
        return lazy_storage

    def _with_own_arguments(self, outcome: Any, convert: Any) -> Any:
        """An in-place operator returns the very object that it was given."""
        returned = self.operator.returned
        parts = [outcome] if len(returned) == 1 else outcome or ()
        results = tuple(
            convert(part) if name is None else self.arguments[name]
            for name, part in zip(returned, parts, strict=True)
        )
        return results[0] if len(results) == 1 else results or None

    def _run_now(self) -> Any:
        operator = self.operator
        if not any(map(is_lazy, self.tensors)):
            return operator.op(**self.arguments)
        if self._device().type == "meta" and not operator.is_foreign and not self.written:
            with plain_torch(dispatch_subclasses=True):
                return self._run_on_meta()
        keeps_memory = operator.is_foreign or operator.is_view or operator.name == "set_"
        lasting = self.tensors if keeps_memory else self.written
        values = {id(tensor): realize(tensor) for tensor in lasting if is_lazy(tensor)}

        def value(tensor: Tensor) -> Tensor:
            return values[id(tensor)] if id(tensor) in values else peek(tensor, self.cache)

        outcome = operator.op(**tree_map_only(self.lazy_class, value, self.arguments))
        for tensor in filter(is_lazy, self.written):
            after, lazy_storage = values[id(tensor)], lazy_storage_of(tensor)
            memory = after.untyped_storage()
            if memory is lazy_storage.memory:
                lazy_storage.nbytes = memory.nbytes()
                self._follow_geometry(tensor, after)
            else:
                moved = LazyStorage(memory.nbytes(), after.device, None, memory)
                dispatch.set_data(tensor, wrap(self.lazy_class, after, moved))
        return self._with_own_arguments(outcome, lambda part: part)

    def _follow_geometry(self, tensor: Tensor, like: Tensor) -> None:
        if Geometry.of(tensor) != Geometry.of(like):
            alias = dispatch.wrapper_tensor(self.lazy_class, like, tensor.device, tensor)
            dispatch.set_data(tensor, alias)
