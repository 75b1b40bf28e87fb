"""Decides for each operator whether it can wait, and records it or runs it."""

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from overbrim.lazy.contents import contents_of, peek, realize
from overbrim.lazy.history import Contents, Layout, Operand, Step, Version
from overbrim.lazy.operators import Operator, describe
from overbrim.lazy.replay import RecentValues, allocate
from overbrim.lazy.skipping import skip
from overbrim.lazy.tensor import LazyTensor, deferred, is_lazy, wrap
from overbrim.platform.torch_private import dispatch
from overbrim.platform.torch_private.dispatch import (
    OpOverload,
    plain_torch_with_subclasses,
    tree_leaves,
    tree_map_only,
)

_META = torch.device("meta")
_CPU = torch.device("cpu")


def handle(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], recent: RecentValues | None
) -> Any:
    """Dispatch one operator. ``recent`` is None outside ``lazy_init``."""
    operator = describe(op)
    if operator.composite is not None:
        return operator.composite(*args, **kwargs)
    if operator.name == "lift_fresh":
        return _lift(args[0])
    return _Call(operator, operator.bind(args, kwargs), recent).dispatch()


def _lift(tensor: Tensor) -> Tensor:
    """``torch.tensor`` and ``from_numpy`` end here. An array's memory has to stay shared."""
    if is_lazy(tensor) or tensor.is_meta or not _is_plain(tensor) or tensor.numel() == 0:
        return tensor
    if not tensor.untyped_storage().resizable() or not tensor.is_contiguous():
        return tensor
    if tensor.dtype == torch.uint8:  # Perhaps a generator's state, which is read by pointer.
        return tensor
    return deferred(tensor.clone, tensor.shape, tensor.dtype, tensor.device)


def _is_plain(tensor: Tensor) -> bool:
    if is_lazy(tensor):
        return True
    ordinary = type(tensor).__torch_dispatch__ is nn.Parameter.__torch_dispatch__
    return (
        ordinary
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn)
    )


def _has_history(tensor: Tensor) -> bool:
    return is_lazy(tensor) and contents_of(tensor).memory is None


def _on_meta(tensor: Tensor) -> Tensor:
    with plain_torch_with_subclasses():
        return Layout.of(tensor).view(allocate(tensor.untyped_storage().nbytes(), _META))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Call:
    """One call of an operator."""

    def __init__(
        self, operator: Operator, arguments: dict[str, Any], recent: RecentValues | None
    ) -> None:
        self.operator, self.arguments, self.recent = operator, arguments, recent
        self.tensors = _tensors(arguments)
        self.written = _tensors([arguments.get(name) for name in operator.written])
        self.grad_enabled = torch.is_grad_enabled()
        self.stand_ins: dict[int, Tensor] = {}

    def dispatch(self) -> Any:
        if not self._can_wait():
            return self._run_now()
        device = self._device()
        with plain_torch_with_subclasses():
            try:
                outcome = self._run_on_meta()
            except Exception:
                # The shape depends on values, or the call is wrong: then torch's error follows.
                results = []
            else:
                results = _tensors(outcome) + [self.stand_ins[id(t)] for t in self.written]
        if not results or not all(each.is_meta and _is_plain(each) for each in results):
            return self._run_now()
        if self._is_blank(results[0]):
            return self._run_now()
        if self.operator.is_view:
            base = self.tensors[0]
            view = functools.partial(dispatch.hollow_tensor, LazyTensor, alias_of=base)
            return tree_map_only(Tensor, lambda like: view(like, base.device), outcome)
        if self.operator.needs_measuring:
            outcome = tree_map_only(Tensor, _on_meta, self._run_now())
        return self._record(outcome, device)

    def _can_wait(self) -> bool:
        operator, tensors = self.operator, self.tensors
        if operator.is_foreign or not operator.returns_plain_tensors or operator.name == "set_":
            return False
        if not all(map(_is_plain, tensors)) or self._device().type == "meta":
            return False
        if operator.is_view:
            return is_lazy(tensors[0])
        if not all(map(_has_history, self.written)):
            return False
        if self.recent is not None and operator.imitates:
            return True
        if not any(map(_has_history, tensors)):
            return not tensors and self.recent is not None
        # Waiting means keeping a copy of each real argument, which has to be worth it.
        real = [tensor for tensor in tensors if tensor.dim() and not _has_history(tensor)]
        if not real:
            return True
        if self.written:
            beside = sum(t.nbytes for t in real if t.device == self.written[0].device)
            return beside < max(1, sum(contents_of(t).nbytes for t in self.written))
        return self.recent is not None and not any(tensor.is_meta for tensor in real)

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
        storages: dict[Contents, UntypedStorage] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            if not is_lazy(tensor):
                return self.stand_ins.setdefault(id(tensor), _on_meta(tensor))
            contents = contents_of(tensor)
            storage = storages.setdefault(contents, allocate(contents.nbytes, _META))
            return self.stand_ins.setdefault(id(tensor), Layout.of(tensor).view(storage))

        arguments = tree_map_only(Tensor, stand_in, self.arguments)
        if "device" in self.operator.names:
            arguments["device"] = _META
        if "generator" in arguments:
            arguments["generator"] = None
        if "pin_memory" in arguments:
            arguments["pin_memory"] = False
        return self.operator.op(**arguments)

    def _record(self, outcome: Any, device: torch.device) -> Any:
        slots: dict[Contents, int] = {}
        with plain_torch_with_subclasses():
            step = self._step(device, slots)
            if self.operator.is_random:
                own = self.arguments.get("generator")
                skip(step, (_tensors(outcome) or self.written)[0], device, own, self.recent)
        for tensor in self.written:
            contents, after = contents_of(tensor), self.stand_ins[id(tensor)]
            nbytes = after.untyped_storage().nbytes()
            if not self.operator.reshapes_in_place or nbytes != contents.nbytes:
                contents.version, contents.nbytes = Version(step, nbytes, slots[contents]), nbytes
                self._side_effects(contents)
            _follow_layout(tensor, after)

        positions = {id(leaf): index for index, leaf in enumerate(tree_leaves(outcome))}

        def result(like: Tensor) -> Tensor:
            nbytes = like.untyped_storage().nbytes()
            version = Version(step, nbytes, positions[id(like)], Layout.of(like))
            return wrap(like, self._side_effects(Contents(nbytes, device, version)))

        return self._with_own_arguments(outcome, functools.partial(tree_map_only, Tensor, result))

    def _step(self, device: torch.device, slots: dict[Contents, int]) -> Step:
        arguments = dict(self.arguments)
        if "device" in self.operator.names:
            arguments["device"] = device
        if self.operator.imitates:
            arguments["self"] = self.stand_ins[id(arguments["self"])]
        ignored = self._overwritten()

        def operand(tensor: Tensor) -> Operand | Tensor:
            if not _has_history(tensor):
                # Its owner, who may be numpy, is free to change it before the replay.
                return (peek(tensor) if is_lazy(tensor) else tensor).detach().clone()
            contents = contents_of(tensor)
            slot = slots.setdefault(contents, len(slots))
            version = None if contents in ignored else contents.version
            return Operand(Layout.of(tensor), contents.nbytes, contents.device, slot, version)

        arguments = tree_map_only(Tensor, operand, arguments)
        if "generator" in self.operator.names:
            arguments["generator"] = None
        written = frozenset(slots[contents_of(tensor)] for tensor in self.written)
        return Step(self.operator.op, arguments, written, self.grad_enabled)

    def _overwritten(self) -> set[Contents]:
        """The storages whose past no longer matters after this call."""
        storages = [contents_of(tensor) for tensor in self.tensors if is_lazy(tensor)]
        return {
            contents
            for tensor in _tensors([self.arguments[name] for name in self.operator.overwritten])
            if storages.count(contents := contents_of(tensor)) == 1
            and Layout.of(tensor).covers(contents.nbytes)
            and self.stand_ins[id(tensor)].shape == tensor.shape
        }

    def _side_effects(self, contents: Contents) -> Contents:
        if self.recent is not None:
            self.recent.watch(contents)
        return contents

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
            with plain_torch_with_subclasses():
                return self._run_on_meta()
        keeps_memory = operator.is_foreign or operator.is_view or operator.name == "set_"
        lasting = self.tensors if keeps_memory else self.written
        values = {id(tensor): realize(tensor) for tensor in lasting if is_lazy(tensor)}

        def value(tensor: Tensor) -> Tensor:
            return values[id(tensor)] if id(tensor) in values else peek(tensor, self.recent)

        outcome = operator.op(**tree_map_only(LazyTensor, value, self.arguments))
        for tensor in filter(is_lazy, self.written):
            after, contents = values[id(tensor)], contents_of(tensor)
            memory = after.untyped_storage()
            if memory is contents.memory:
                contents.nbytes = memory.nbytes()
                _follow_layout(tensor, after)
            else:
                moved = Contents(memory.nbytes(), after.device, None, memory)
                dispatch.set_data(tensor, wrap(after, moved))
        return self._with_own_arguments(outcome, lambda part: part)


def _follow_layout(tensor: Tensor, like: Tensor) -> None:
    if Layout.of(tensor) != Layout.of(like):
        dispatch.set_data(tensor, dispatch.hollow_tensor(LazyTensor, like, tensor.device, tensor))
