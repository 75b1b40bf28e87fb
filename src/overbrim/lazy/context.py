"""``lazy_init``: the modes that make new tensors lazy on this thread."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from overbrim.lazy.operators import describe
from overbrim.lazy.recording import dispatch_operator
from overbrim.lazy.replay import ReplayCache, active_cache
from overbrim.lazy.storage import is_lazy, peek, realize
from overbrim.lazy.tensor import LazyTensor, make_lazy_subclass
from overbrim.platform.torch_private import absence, dispatch, internals
from overbrim.platform.torch_private.dispatch import OpOverload, TorchDispatchMode

_subclass_hook = dispatch.SubclassHook(LazyTensor, make_lazy_subclass)


@contextlib.contextmanager
def lazy_init() -> Iterator[None]:
    """Build modules without allocating their tensors.

    ``prepare``, ``materialize`` and ``distribute`` later give each tensor the value that it would
    have had, bit for bit. Random generators advance as they would without this context.

    Returns:
        A context manager, inside which this thread's new tensors are lazy. It nests.

    Raises:
        Unsupported: Inside it, for random values on a device other than the CPU or CUDA.

    Example:
        >>> with overbrim.lazy_init():
        ...     model = MyModel()
        >>> model, optimizer = overbrim.prepare(model, torch.optim.AdamW(model.parameters()))
    """
    if active_cache.get() is not None:
        yield
        return
    cache = ReplayCache()
    token = active_cache.set(cache)
    try:
        with _subclass_hook, _PointerAccessMode(), _LazyMode(cache):
            yield
    finally:
        active_cache.reset(token)


class _LazyMode(TorchDispatchMode):
    def __init__(self, cache: ReplayCache) -> None:
        super().__init__()
        self._cache = cache

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        composite = describe(op).composite
        if composite is None:
            return dispatch_operator(op, args, kwargs or {}, self._cache, LazyTensor)
        with self:
            return composite(*args, **kwargs or {})


class _PointerAccessMode(TorchFunctionMode):
    """Catches the calls that take a lazy tensor's memory without going through the dispatcher."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func == internals.SET_DATA and is_lazy(args[1]):
            return _assign_data(*args)
        if func is internals.may_share_memory:  # ``module.to`` asks, and then sets ``.data``.
            return absence.usual_may_share(*args)
        if func in dispatch.POINTER_WRITERS:
            with internals.plain_torch(dispatch_subclasses=True):
                return func(*dispatch.tree_map_only(LazyTensor, realize, args), **kwargs or {})
        if func in (torch.tensor_split, Tensor.tensor_split):  # It reads its indices by pointer.
            args = args[:1] + dispatch.tree_map_only(LazyTensor, peek, args[1:])
        return func(*args, **kwargs or {})


def _assign_data(tensor: Tensor, value: Tensor) -> None:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.is_leaf and tensor.grad is None:
        is_parameter = isinstance(tensor, nn.Parameter)
        source = value.detach().requires_grad_(tensor.requires_grad)
        dispatch.replace_impl(tensor, source, LazyTensor)
        dispatch.mark_parameter(tensor, is_parameter)
    else:
        dispatch.set_data(tensor, realize(value))
