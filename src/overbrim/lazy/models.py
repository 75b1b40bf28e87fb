"""Finds the lazy tensors of a model and gives them their values."""

import functools
import gc
import types
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from overbrim.errors import InvalidInput
from overbrim.lazy.storage import is_lazy, lazy_storage_of, realize
from overbrim.lazy.tensor import become
from overbrim.platform.torch_private import dispatch, internals

# Through arbitrary objects a search would soon reach the whole program.
_FOREIGN_DEPTH = 3


def materialize(model: nn.Module) -> nn.Module:
    """Give every lazy tensor of the model its value, in place.

    Tensor objects, ties, views and hooks are kept. The whole model must fit in memory; ``prepare``
    takes a lazy model as it is.

    Args:
        model: A module built under ``lazy_init`` or by ``from_pretrained``. Ordinary tensors in it
            stay as they are.

    Returns:
        The same model.

    Raises:
        InvalidInput: ``model`` is not a module.
        Unsupported: A recorded operator gives another shape or dtype than its meta kernel did.

    Example:
        >>> with overbrim.lazy_init():
        ...     model = MyModel()
        >>> overbrim.materialize(model)
    """
    _materialize(list(lazy_tensors(model)))
    return model


def materialize_rest(model: nn.Module) -> None:
    """Materialize buffers and plain tensor attributes, and leave the parameters lazy."""
    tensors = list(lazy_tensors(model))
    parameters = {id(parameter) for parameter in model.parameters()}
    _materialize([tensor for tensor in tensors if id(tensor) not in parameters])


def _materialize(tensors: list[Tensor]) -> None:
    derived = [(tensor, internals.view_base(tensor)) for tensor in tensors if not tensor.is_leaf]
    views = [(t, base) for t, base in derived if base is not t and _shares(t, base)]
    for tensor in tensors:
        become(tensor, realize(tensor))
    # A stored view of a parameter has to keep sending it gradients.
    for tensor, base in views:
        if not is_lazy(base) and base.dtype == tensor.dtype:
            with internals.plain_torch(dispatch_subclasses=True), torch.enable_grad():
                view = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            dispatch.replace_impl(tensor, view, Tensor)


def _shares(tensor: Tensor, base: Tensor) -> bool:
    return is_lazy(base) and lazy_storage_of(base) is lazy_storage_of(tensor)


def lazy_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Each lazy tensor that the model holds, once, also inside containers and small objects."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    queue: deque[tuple[object, int]] = deque([(model, 0)])
    seen: dict[int, object] = {id(model): model}
    while queue:
        holder, depth = queue.popleft()
        if is_lazy(holder):
            yield holder
        if not isinstance(holder, nn.Module | dict | list | tuple):
            depth += 1
        for member in _members(holder) if depth <= _FOREIGN_DEPTH else ():
            if not isinstance(member, str | int | float | None) and id(member) not in seen:
                seen[id(member)] = member
                queue.append((member, depth))


def _members(holder: object) -> list[object]:
    if isinstance(holder, type | types.ModuleType):
        return []
    if isinstance(holder, dict):
        return list(dict.values(holder))
    if isinstance(holder, list | tuple | set | frozenset | deque):
        return list(holder)
    if isinstance(holder, functools.partial):
        return [holder.func, holder.args, holder.keywords]
    if isinstance(holder, types.FunctionType):
        return [*(holder.__closure__ or ()), holder.__defaults__]
    if isinstance(holder, types.CellType):
        return gc.get_referents(holder)  # Reading an empty cell would raise.
    return list(getattr(holder, "__dict__", {}).values())
