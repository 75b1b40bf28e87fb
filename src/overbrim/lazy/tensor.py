"""The tensor that has a shape, strides, a dtype and a device, and a history in place of memory."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.lazy.history import LazyStorage
from overbrim.lazy.operators import describe
from overbrim.lazy.recording import dispatch_operator
from overbrim.lazy.replay import active_cache
from overbrim.lazy.storage import (
    LazyTensorBase,
    attach,
    from_loader,
    is_lazy,
    lazy_storage_of,
    peek,
    realize,
    share_with_numpy,
)
from overbrim.platform.torch_private import dispatch
from overbrim.platform.torch_private.dispatch import OpOverload
from overbrim.platform.torch_private.internals import plain_torch


def _on_value(name: str) -> Any:
    """For methods that read memory without dispatching, or that torch calls with dispatch off."""

    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        value = peek(self, active_cache.get())
        with plain_torch(dispatch_subclasses=True):
            return getattr(value, name)(*args, **kwargs)

    return method


def _on_memory(name: str) -> Any:
    """For methods that hand out the memory itself, where anything may write to it unseen."""

    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        value = realize(self).requires_grad_(self.requires_grad)
        result = getattr(value, name)(*args, **kwargs)
        return self if result is value else result

    return method


class LazyTensor(LazyTensorBase):
    """Operators on it are recorded; whatever needs its values computes them."""

    __torch_function__ = dispatch.NO_TORCH_FUNCTION

    def __new__(cls, data: Tensor, requires_grad: bool = True, **attributes: Any) -> Any:
        # Reached by `type(parameter)(data)`, which means to make another parameter. Accelerate
        # passes the old one's attributes too, and so the flag that marks it as a parameter.
        return (cls.eager_class or nn.Parameter)(data, requires_grad)  # type: ignore[call-overload]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return dispatch_operator(op, args, kwargs or {}, None, LazyTensor)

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
        return share_with_numpy(self, force)

    def as_subclass(self, cls: Any) -> Any:
        if cls is Tensor:
            return self.view_as(self)
        return make_lazy_subclass(cls, self, self.requires_grad)

    def is_shared(self) -> bool:
        memory = lazy_storage_of(self).memory
        return self.is_cuda or (memory is not None and memory.is_shared())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_eager_copy(self))

    def __format__(self, format_spec: str) -> str:
        return format(_eager_copy(self), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _eager_copy(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        # As in torch, the copy of a parameter has a storage of its own and no attributes.
        if isinstance(self, nn.Parameter):
            if self.eager_class is None:
                return nn.Parameter(self.data.clone(), self.requires_grad)
            return self.eager_class.__deepcopy__(self, memo)
        if not self.is_leaf:
            return Tensor.__deepcopy__(self, memo)  # Raises torch's own error.
        lazy_storage = lazy_storage_of(self)
        sibling = memo.get(lazy_storage)
        copied = dispatch.wrapper_tensor(LazyTensor, self, self.device, sibling)
        memo[lazy_storage] = copied
        if sibling is None:
            with plain_torch(dispatch_subclasses=True):
                memory = None if lazy_storage.memory is None else lazy_storage.memory.clone()
            version = lazy_storage.version if memory is None else None
            attach(copied, LazyStorage(lazy_storage.nbytes, lazy_storage.device, version, memory))
        memo[id(self)] = copied.requires_grad_(self.requires_grad)
        copied.grad = copy.deepcopy(self.grad, memo)
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


def is_uninitialized(tensor: object) -> bool:
    """Whether it is lazy, came from ``torch.empty`` or the like, and was never written to."""
    if not is_lazy(tensor) or tensor.numel() == 0:
        return False
    version = lazy_storage_of(tensor).version
    function = None if version is None else version.recorded.function
    return isinstance(function, OpOverload) and describe(function).only_allocates


def deferred(load: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A contiguous lazy CPU tensor, whose value is the new tensor that ``load`` returns."""
    return from_loader(LazyTensor, load, shape, dtype, torch.device("cpu"))


def compute(tensor: Tensor) -> Tensor:
    """The value of a lazy tensor, in memory that the caller owns. The tensor stays lazy."""
    if not is_lazy(tensor):
        return tensor.detach()
    lazy_storage, value = lazy_storage_of(tensor), peek(tensor)
    if lazy_storage.memory is None and value.nbytes >= lazy_storage.nbytes:
        return value
    with plain_torch(dispatch_subclasses=True):
        return value.clone()


def become(tensor: Tensor, data: Tensor) -> None:
    """Turn this very object into an ordinary parameter or tensor on the memory of ``data``."""
    cls = _eager_class(tensor)
    grad = tensor.grad if tensor.is_leaf else None
    with plain_torch(dispatch_subclasses=True):
        # Through `.data`, so that it does not share the version counter of `data`.
        source = dispatch.make_subclass(Tensor, data.data, tensor.requires_grad)
    dispatch.replace_impl(tensor, source, cls)
    dispatch.mark_parameter(tensor, False)
    if grad is not None:
        tensor.grad = compute(grad).to(data.device, data.dtype)


def make_lazy_subclass(cls: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    """Return lazy ``data`` as a ``cls``, like ``Tensor._make_subclass``. Realize it if need be."""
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


def _eager_copy(tensor: LazyTensor) -> Tensor:
    with plain_torch(dispatch_subclasses=True):
        copied = dispatch.make_subclass(_eager_class(tensor), peek(tensor), tensor.requires_grad)
    vars(copied).update(vars(tensor))
    dispatch.mark_parameter(copied, False)
    return copied
