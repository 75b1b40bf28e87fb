"""``lazy_init``: the modes that make new tensors lazy on this thread."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from overbrim.lazy.contents import peek, realize
from overbrim.lazy.operators import describe
from overbrim.lazy.recording import handle
from overbrim.lazy.replay import RecentValues
from overbrim.lazy.tensor import LazyTensor, adopt, is_lazy
from overbrim.platform.torch_private import dispatch
from overbrim.platform.torch_private.dispatch import OpOverload, TorchDispatchMode

_recent: contextvars.ContextVar[RecentValues | None] = contextvars.ContextVar("_", default=None)
_subclass_hook = dispatch.SubclassHook(LazyTensor, adopt)


@contextlib.contextmanager
def lazy_init() -> Iterator[None]:
    """Build modules without allocating their tensors.

    ``prepare``, ``materialize`` and ``distribute`` later give each tensor the value that it would
    have had, bit for bit. Random generators advance as they would without this context.
    """
    if _recent.get() is not None:
        yield
        return
    recent = RecentValues()
    token = _recent.set(recent)
    try:
        with _subclass_hook, _Undispatched(), _Recorder(recent):
            yield
    finally:
        _recent.reset(token)


def recent_values() -> RecentValues | None:
    return _recent.get()


class _Recorder(TorchDispatchMode):
    def __init__(self, recent: RecentValues) -> None:
        super().__init__()
        self._recent = recent

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        composite = describe(op).composite
        if composite is None:
            return handle(op, args, kwargs or {}, self._recent)
        with self:
            return composite(*args, **kwargs or {})


class _Undispatched(TorchFunctionMode):
    """Catches the calls that take a lazy tensor's memory behind the dispatcher's back."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if dispatch.is_data_setter(func) and is_lazy(args[1]):
            return _assign_data(*args)
        if func in dispatch.POINTER_WRITERS:
            with dispatch.plain_torch_with_subclasses():
                return func(*dispatch.tree_map_only(LazyTensor, realize, args), **kwargs or {})
        if func in (torch.tensor_split, Tensor.tensor_split):  # It reads its indices by pointer.
            args = args[:1] + dispatch.tree_map_only(LazyTensor, peek, args[1:])
        return func(*args, **kwargs or {})


def _assign_data(tensor: Tensor, value: Tensor) -> None:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.is_leaf and tensor.grad is None:
        is_parameter = isinstance(tensor, nn.Parameter)
        dispatch.transplant(tensor, value.detach().requires_grad_(tensor.requires_grad), LazyTensor)
        dispatch.mark_parameter(tensor, is_parameter)
    else:
        dispatch.set_data(tensor, realize(value))
