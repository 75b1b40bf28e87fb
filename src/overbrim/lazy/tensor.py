"""The tensor that has a shape, strides, a dtype and a device, and a history in place of memory."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from overbrim.lazy.contents import attach, contents_of, lend_to_numpy, peek, realize
from overbrim.lazy.history import Contents, Layout, Step, Version
from overbrim.lazy.operators import describe
from overbrim.platform.torch_private import dispatch
from overbrim.platform.torch_private.dispatch import OpOverload, plain_torch_with_subclasses


def _on_value(name: str) -> Any:
    """For methods that read memory without dispatching, or that torch calls with dispatch off."""

    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        from overbrim.lazy.context import recent_values

        value = peek(self, recent_values())
        with plain_torch_with_subclasses():
            return getattr(value, name)(*args, **kwargs)

    return method


def _on_memory(name: str) -> Any:
    """For methods that hand out the memory itself, where anything may write to it unseen."""

    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        value = realize(self).requires_grad_(self.requires_grad)
        result = getattr(value, name)(*args, **kwargs)
        return self if result is value else result

    return method


def _on_blank(name: str) -> Any:
    """For constructors that take only a dtype and a device from the tensor."""

    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(torch.empty(0, dtype=self.dtype, device=self.device), name)(*args, **kwargs)

    return method


class LazyTensor(Tensor):
    """Operators on it are recorded; whatever needs its values computes them."""

    __torch_function__ = dispatch.NO_TORCH_FUNCTION
    eager_class: type[Tensor] | None = None

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        # Reached by `type(parameter)(data)`, which means to make another parameter.
        return (cls.eager_class or nn.Parameter)(data, requires_grad)  # type: ignore[call-overload]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        from overbrim.lazy.recording import handle

        return handle(op, args, kwargs or {}, None)

    item = _on_value("item")
    tolist = _on_value("tolist")
    __bool__ = _on_value("__bool__")
    __int__ = _on_value("__int__")
    __index__ = _on_value("__index__")
    __float__ = _on_value("__float__")
    __complex__ = _on_value("__complex__")

    data_ptr = _on_memory("data_ptr")
    untyped_storage = _on_memory("untyped_storage")
    apply_ = _on_memory("apply_")
    __dlpack__ = _on_memory("__dlpack__")

    new = _on_blank("new")
    new_tensor = _on_blank("new_tensor")

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return dispatch.get_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor) or is_lazy(value):
            dispatch.set_data(self, value)
        else:
            become(self, value)

    def numpy(self, *, force: bool = False) -> Any:
        return lend_to_numpy(self, force)

    def as_subclass(self, cls: Any) -> Any:
        if cls is Tensor:
            return self.view_as(self)
        return adopt(cls, self, self.requires_grad)

    def is_shared(self) -> bool:
        memory = contents_of(self).memory
        return self.is_cuda or (memory is not None and memory.is_shared())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_eager_twin(self))

    def __format__(self, format_spec: str) -> str:
        return format(_eager_twin(self), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _eager_twin(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        # As in torch, the copy of a parameter has a storage of its own and no attributes.
        if isinstance(self, nn.Parameter):
            if self.eager_class is None:
                return nn.Parameter(self.data.clone(), self.requires_grad)
            return self.eager_class.__deepcopy__(self, memo)
        if not self.is_leaf:
            return Tensor.__deepcopy__(self, memo)  # Raises torch's own error.
        contents = contents_of(self)
        sibling = memo.get(contents)
        twin = memo[contents] = dispatch.hollow_tensor(LazyTensor, self, self.device, sibling)
        if sibling is None:
            with plain_torch_with_subclasses():
                memory = None if contents.memory is None else contents.memory.clone()
            version = contents.version if memory is None else None
            attach(twin, Contents(contents.nbytes, contents.device, version, memory))
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def is_lazy(tensor: object) -> TypeGuard[LazyTensor]:
    return isinstance(tensor, LazyTensor)


def is_uninitialized(tensor: object) -> bool:
    """Whether it is lazy, came from ``torch.empty`` or the like, and was never written to."""
    if not is_lazy(tensor) or tensor.numel() == 0:
        return False
    version = contents_of(tensor).version
    function = None if version is None else version.step.function
    return isinstance(function, OpOverload) and describe(function).only_allocates


def wrap(like: Tensor, contents: Contents) -> Tensor:
    """The first lazy tensor on new contents."""
    tensor = dispatch.hollow_tensor(LazyTensor, like, contents.device)
    attach(tensor, contents)
    return tensor


def deferred(
    load: Callable[[], Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | None = None,
) -> Tensor:
    """A contiguous lazy tensor whose value is a fresh tensor that ``load`` returns each time."""
    with plain_torch_with_subclasses():
        like = torch.empty(shape, dtype=dtype, device="meta")
    version = Version(Step(load, {}), like.nbytes, 0, Layout.of(like))
    return wrap(like, Contents(like.nbytes, device or torch.device("cpu"), version))


def compute(tensor: Tensor) -> Tensor:
    """The value of a lazy tensor, in memory that the caller owns. The tensor stays lazy."""
    if not is_lazy(tensor):
        return tensor.detach()
    contents, value = contents_of(tensor), peek(tensor)
    if contents.memory is None and value.nbytes >= contents.nbytes:
        return value
    with plain_torch_with_subclasses():
        return value.clone()


def become(tensor: Tensor, data: Tensor) -> None:
    """Turn this very object into an ordinary parameter or tensor on the memory of ``data``."""
    cls = _eager_class(tensor)
    grad = tensor.grad if tensor.is_leaf else None
    with plain_torch_with_subclasses():
        # Through `.data`, so that it does not share the version counter of `data`.
        donor = dispatch.make_subclass(Tensor, data.data, tensor.requires_grad)
    dispatch.transplant(tensor, donor, cls)
    dispatch.mark_parameter(tensor, False)
    if grad is not None:
        tensor.grad = compute(grad).to(data.device, data.dtype)


def adopt(cls: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    """What ``Tensor._make_subclass`` gives, for lazy data."""
    if issubclass(cls, LazyTensor):
        cls = cls.eager_class or nn.Parameter
    if cls not in (Tensor, nn.Parameter) and not _only_adds_methods(cls):
        return dispatch.make_subclass(cls, realize(data), requires_grad)
    tensor = data.detach().requires_grad_(requires_grad)
    if cls is nn.Parameter:
        dispatch.mark_parameter(tensor, True)
    elif cls is not Tensor:
        tensor.__class__ = _lazy_class(cls)
    return tensor


def _only_adds_methods(cls: type[Tensor]) -> bool:
    return (
        issubclass(cls, nn.Parameter)
        and cls.__torch_function__ is dispatch.NO_TORCH_FUNCTION
        and cls.__basicsize__ == LazyTensor.__basicsize__
    )


@functools.cache
def _lazy_class(cls: type[Tensor]) -> type[Tensor]:
    def new(_: type, *args: Any, **kwargs: Any) -> Tensor:
        return cls.__new__(cls, *args, **kwargs)

    return type(f"Lazy{cls.__name__}", (LazyTensor, cls), {"eager_class": cls, "__new__": new})


def _eager_class(tensor: Tensor) -> type[Tensor]:
    if not is_lazy(tensor):
        return type(tensor)
    return tensor.eager_class or (nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)


def _eager_twin(tensor: LazyTensor) -> Tensor:
    with plain_torch_with_subclasses():
        twin = dispatch.make_subclass(_eager_class(tensor), peek(tensor), tensor.requires_grad)
    vars(twin).update(vars(tensor))
    dispatch.mark_parameter(twin, False)
    return twin
