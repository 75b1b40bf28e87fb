"""What ``.grad`` holds: a tensor of the true shape whose values live in the shards.

Clipping takes a norm and multiplies, and neither gathers the gradient. Any other operation runs on
an unsharded copy, which is written back if the operation changed it. If the operation exposes that
copy's memory, the copy becomes ``.grad``, as if the user had assigned it.
"""

from __future__ import annotations

import copy
import sys
import weakref
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.engine.weights.managed import TAKES_POINTER, Managed, accessors
from overbrim.errors import OverbrimError, Unsupported
from overbrim.platform.torch_private import absence, compiler, internals

_NORMS = {torch.linalg.vector_norm, torch.norm, Tensor.norm}
_NORM_ORDERS = (2, "fro", None)
_MULTIPLIES = accessors("mul_ __imul__") | {internals.foreach_mul_}
_DIVIDES = accessors("div_ __itruediv__ __idiv__") | {internals.foreach_div_}
_COPIES = accessors("tolist __repr__ __reduce_ex__")
_EXPORTS = accessors("numpy __array__ __dlpack__ untyped_storage storage share_memory_")


class StoredGrads(Protocol):
    """The part of ``GradStore`` that a ``ShardedGrad`` uses. Importing it would be a cycle."""

    def norm(self, slot: Slot) -> Tensor: ...
    def zero(self, slot: Slot) -> None: ...
    def scale_by(self, slot: Slot, factor: Any) -> None: ...
    def unscale(self, slots: list[Slot], factor: float, overflowed: bool) -> bool: ...
    def read(self, slot: Slot) -> Tensor: ...
    def write(self, slot: Slot, whole: Tensor) -> None: ...
    def assign(self, slot: Slot, grad: Tensor) -> None: ...


class GradSource:
    """One parameter's gradient until it is cleared, shared by all ``ShardedGrad`` views of it."""

    def __init__(self, grad_store: StoredGrads, slot: Slot) -> None:
        self.slot, self.live = slot, True
        self._grad_store = weakref.ref(grad_store)
        self.values: Tensor | None = None  # Once set, it replaces the shards' values.
        self.tensors = weakref.WeakValueDictionary[int, Tensor]()

    def leave_shards(self, whole: Tensor | None = None) -> None:
        """Keep the gradient as a plain tensor from now on: ``whole``, or else a gathered copy."""
        if self.values is None:
            self.slot.check_unchanged()
            self.values = self.grad_store().read(self.slot) if whole is None else whole
            if isinstance(grad := self.slot.param.grad, ShardedGrad) and grad.source is self:
                self.grad_store().assign(self.slot, grad)

    def grad_store(self) -> StoredGrads:
        """Return the store that holds this gradient. Raise if the gradient has been cleared."""
        if not self.live or (grad_store := self._grad_store()) is None:
            raise OverbrimError(
                f"This gradient of {self.slot.name} has been cleared. To keep a gradient past "
                "zero_grad, take p.grad.clone()."
            )
        return grad_store


class ShardedGrad(absence.Shell):
    """A tensor without memory that stands for a gradient in the shards, or for a view of one."""

    source: GradSource
    is_whole: bool  # False for a view of part of the gradient, or in another shape

    @staticmethod
    def __new__(cls, source: GradSource, like: Tensor, where: torch.device) -> ShardedGrad:
        """Return a view of ``source`` on ``where``, with the geometry and dtype of ``like``."""
        sharded_grad = absence.shell(cls, like, where)
        sharded_grad.source = source
        source.tensors[id(sharded_grad)] = sharded_grad
        sharded_grad.is_whole = (
            like.shape == source.slot.shape and like.is_contiguous() and not like.storage_offset()
        )
        return sharded_grad

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Serve norms, scaling, exports and ``.data =`` here. The rest go on to dispatch."""
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return compiler.call_eagerly(func, args, kwargs)
        if args and (result := _without_gathering(func, args, kwargs)) is not NotImplemented:
            return result
        if func is internals.check_and_unscale_:
            return _check_and_unscale(*args, **kwargs)
        if func in _COPIES:
            return func(args[0].clone(), *args[1:], **kwargs)
        # The compiler asks for the storage of each parameter's gradient, but reads no value.
        if func in _EXPORTS and not compiler.is_at_work():
            return func(outside_shards(args[0]), *args[1:], **kwargs)
        if func in TAKES_POINTER:
            raise Unsupported("A sharded gradient has no address. Use p.grad.clone().")
        if func is internals.may_share_memory:  # ``module.to`` asks, and then sets ``.data``.
            return absence.usual_may_share(*args)
        if func == internals.SET_DATA:
            return _set_data(*args)
        if any(issubclass(kind, Managed) for kind in types):
            return NotImplemented  # That class calls again, once its values are present.
        with internals.no_subclasses():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Answer a view operator with a ``ShardedGrad``, and run others on gathered copies."""
        if op.is_view and args[0].source.values is None:
            return _view(op, args, kwargs or {})
        return _on_whole_copies(op, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def _without_gathering(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Serve a norm, scaling or zeroing of whole gradients from the bookkeeping alone.

    Return ``NotImplemented`` for any other call.
    """
    many = isinstance(args[0], list | tuple)
    targets, rest = args[0] if many else [args[0]], [*args[1:], *kwargs.values()]
    if not all(is_in_shards(target) and target.is_whole for target in targets):
        return NotImplemented
    sources = [target.source for target in targets]
    if (func in _NORMS or func is internals.foreach_norm) and _is_plain_norm(args[1:], kwargs):
        norms = [source.grad_store().norm(source.slot) for source in sources]
        return norms if many else norms[0]
    if func in (Tensor.zero_, internals.foreach_zero_):
        for source in sources:
            source.grad_store().zero(source.slot)
    elif (func in _MULTIPLIES or func in _DIVIDES) and len(rest) == 1 and _is_number(rest[0]):
        factor = rest[0]
        # Copy a tensor that the user could edit before the step. That is a kernel for each call.
        if isinstance(factor, Tensor) and not internals.is_clipping(sys._getframe(2)):
            factor = factor.detach().to(torch.float64, copy=True)
        if func in _DIVIDES:
            factor = torch.as_tensor(factor, dtype=torch.float64).reciprocal()
        for source in sources:
            source.grad_store().scale_by(source.slot, factor)
    else:
        return NotImplemented
    return args[0]


def _check_and_unscale(grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """Serve ``GradScaler.unscale_`` from the norms, with one verdict on all ranks. Collective."""
    by_store: dict[StoredGrads, list[Slot]] = {}
    others = []
    for grad in grads:
        if is_in_shards(grad) and grad.is_whole:
            by_store.setdefault(grad.source.grad_store(), []).append(grad.source.slot)
        else:
            others.append(outside_shards(grad))
    if others:
        internals.check_and_unscale_(others, found_inf, inv_scale)
    for store, slots in by_store.items():
        found_inf.fill_(store.unscale(slots, inv_scale.item(), bool(found_inf)))


def _is_plain_norm(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a norm's options ask for the L2 norm of all elements, and nothing else."""
    options = dict(kwargs)
    order = args[0] if args else options.pop("ord", options.pop("p", 2))
    unset = all(value is None or value is False for value in (*args[1:], *options.values()))
    return order in _NORM_ORDERS and unset


def _is_number(value: Any) -> bool:
    """Return whether ``value`` is a real scalar: a Python number or a tensor with no dimensions."""
    if type(value) is Tensor:
        return value.dim() == 0 and not value.is_complex()
    return isinstance(value, int | float)


def _view(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a view operator on a meta tensor, and return ``ShardedGrad``s of that geometry.

    An edit through them reaches the gradient. Views in another dtype, and conjugate or negated
    ones, need a gathered copy.
    """
    base = args[0]
    whole = torch.empty(base.source.slot.shape, dtype=base.dtype, device="meta")
    views = op(_viewed_as(whole, base), *args[1:], **kwargs)
    leaves = internals.tree_leaves(views)
    if any(v.dtype != base.dtype or v.is_conj() or v.is_neg() for v in leaves):
        return _on_whole_copies(op, args, kwargs)
    return internals.tree_map_only(
        Tensor, lambda v: ShardedGrad(base.source, v, base.device), views
    )


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _viewed_as(whole: Tensor, sharded_grad: ShardedGrad) -> Tensor:
    """Return the view of the unsharded gradient ``whole`` that ``sharded_grad`` stands for."""
    return whole.detach() if sharded_grad.is_whole else whole.as_strided(*_geometry(sharded_grad))


def is_in_shards(grad: object) -> TypeGuard[ShardedGrad]:
    """Return whether ``grad`` is a ``ShardedGrad`` whose values are still in the shards."""
    return isinstance(grad, ShardedGrad) and grad.source.values is None


def has_left_shards(grad: Tensor) -> bool:
    """Return whether ``grad`` is a ``ShardedGrad`` whose values are now a plain tensor."""
    return isinstance(grad, ShardedGrad) and grad.source.values is not None


def values_of(grad: Tensor) -> Tensor:
    """Return a gradient as a plain tensor. If it is in the shards, gather a copy. Collective."""
    if not isinstance(grad, ShardedGrad):
        return grad
    source = grad.source
    whole = source.grad_store().read(source.slot) if source.values is None else source.values
    return _viewed_as(whole, grad)


def outside_shards(grad: Tensor) -> Tensor:
    """Return a plain tensor that shares memory with the gradient from now on. Collective."""
    if isinstance(grad, ShardedGrad):
        grad.source.leave_shards()
    return values_of(grad)


def _set_data(target: Tensor, data: Tensor) -> None:
    """Do ``target.data = data`` where either is a ``ShardedGrad``.

    The two share memory afterwards, so the values leave the shards. As in torch, other views of
    ``target`` keep the old values.
    """
    if not isinstance(target, ShardedGrad):
        target.data = outside_shards(data)
        return
    old = target.source
    same_source = isinstance(data, ShardedGrad) and data.source is old
    if same_source and _geometry(data) == _geometry(target):
        return
    alike = (data.shape, data.dtype, data.device) == (target.shape, target.dtype, target.device)
    if not (alike and target.is_whole):
        raise _changed_layout(old.slot)
    old.slot.check_unchanged()
    is_the_grad = old.slot.param.grad is target
    values = outside_shards(data).detach()
    if old.values is None and len(old.tensors) > 1:  # Its other views keep the old values.
        old.values = old.grad_store().read(old.slot)
    del old.tensors[id(target)]
    target.source = copy.copy(old)
    target.source.values, target.source.tensors = values, weakref.WeakValueDictionary()
    target.source.tensors[id(target)] = target
    if is_the_grad:
        old.grad_store().assign(old.slot, target)


def _changed_layout(slot: Slot) -> Unsupported:
    """Return the error for an in-place change of a sharded gradient's layout."""
    return Unsupported(
        f"The gradient of {slot.name} lives in its shards, so its shape, strides, dtype and memory "
        "cannot change in place. Assign a new tensor to .grad instead."
    )


def _on_whole_copies(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on gathered copies of its ``ShardedGrad`` operands. Collective.

    A copy that it wrote to goes back to the shards. A copy whose memory it returned becomes the
    gradient. Changing an operand's layout in place raises.
    """
    copies: dict[GradSource, Tensor] = {}
    stand_ins: dict[int, tuple[ShardedGrad, Tensor, Any]] = {}

    def real(sharded_grad: ShardedGrad) -> Tensor:
        """Return the plain tensor for an operand, gathering each gradient only once."""
        source = sharded_grad.source
        if source.values is None and source not in copies:
            copies[source] = source.grad_store().read(source.slot)
        view = _viewed_as(copies[source] if source.values is None else source.values, sharded_grad)
        stand_ins[id(view)] = sharded_grad, view, (internals.storage_id_of(view), *_geometry(view))
        return view

    real_args, real_kwargs = internals.tree_map_only(ShardedGrad, real, (args, kwargs))
    result = op(*real_args, **real_kwargs)
    for sharded_grad, view, before in stand_ins.values():
        if (internals.storage_id_of(view), *_geometry(view)) != before:
            raise _changed_layout(sharded_grad.source.slot)
    written = internals.tree_leaves(internals.written_arguments(op, args, kwargs))
    results = [x for x in internals.tree_leaves(result) if isinstance(x, Tensor)]
    if op.namespace == "c10d":  # Collectives are asynchronous, and declare no writes.
        internals.wait_for_collective(result)
        written = [sharded_grad for sharded_grad, *_ in stand_ins.values()]
    edited = {x.source for x in written if isinstance(x, ShardedGrad)}
    handed_out = {internals.storage_id_of(x) for x in results if id(x) not in stand_ins}
    for source, whole in copies.items():
        if internals.storage_id_of(whole) in handed_out:
            source.leave_shards(whole)
        elif source in edited:
            source.grad_store().write(source.slot, whole)
    return internals.tree_map_only(Tensor, lambda x: stand_ins.get(id(x), [x])[0], result)
