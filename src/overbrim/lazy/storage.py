"""A lazy tensor's storage, and its bytes: for one read, for a numpy array, or for good."""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, UntypedStorage

from overbrim.lazy.history import Geometry, LazyStorage, RecordedOp, Version
from overbrim.lazy.replay import ReplayCache, replay
from overbrim.platform.torch_private.absence import Shell
from overbrim.platform.torch_private.dispatch import raw_storage, wrapper_tensor
from overbrim.platform.torch_private.internals import plain_torch, storage_users


class LazyTensorBase(Shell):
    """What recording knows of ``LazyTensor``, whose methods in turn call recording."""

    eager_class: type[Tensor] | None = None  # The parameter subclass that it will become.


def is_lazy(tensor: object) -> TypeGuard[LazyTensorBase]:
    return isinstance(tensor, LazyTensorBase)


def has_no_memory(tensor: Tensor) -> bool:
    """Is it lazy, and still only a history?"""
    return is_lazy(tensor) and lazy_storage_of(tensor).memory is None


def is_aliased(tensor: Tensor) -> bool:
    """Is it lazy, and does another tensor, such as a view, share its storage?"""
    return is_lazy(tensor) and storage_users(raw_storage(tensor)) > 1


# It is an attribute of torch's storage and not of the tensor, so that whatever shares a storage
# (views, `.data =`, `detach`) shares it too, and the tensor's attributes stay the user's.
def lazy_storage_of(tensor: Tensor) -> LazyStorage:
    return vars(raw_storage(tensor))["lazy_storage"]


def attach(tensor: Tensor, lazy_storage: LazyStorage) -> None:
    vars(raw_storage(tensor))["lazy_storage"] = lazy_storage


def wrap(cls: type[LazyTensorBase], like: Tensor, lazy_storage: LazyStorage) -> Tensor:
    """Make the first tensor on a new lazy storage."""
    tensor = wrapper_tensor(cls, like, lazy_storage.device)
    attach(tensor, lazy_storage)
    return tensor


def from_loader(
    cls: type[LazyTensorBase],
    load: Callable[[], Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Make a contiguous lazy tensor whose whole history is one call of ``load``."""
    with plain_torch(dispatch_subclasses=True):
        like = torch.empty(shape, dtype=dtype, device="meta")
    version = Version(RecordedOp(load, {}), like.nbytes, 0, Geometry.of(like))
    return wrap(cls, like, LazyStorage(like.nbytes, device, version))


def peek(tensor: Tensor, cache: ReplayCache | None = None) -> Tensor:
    """The tensor's value, only to be read."""
    lazy_storage = lazy_storage_of(tensor)
    with plain_torch(dispatch_subclasses=True):
        memory = lazy_storage.memory
        if memory is None:
            assert lazy_storage.version is not None
            memory = replay(lazy_storage.version, cache)
        return Geometry.of(tensor).view(memory)


def realize(tensor: Tensor) -> Tensor:
    """Give the tensor's storage real memory for good, and return an ordinary tensor on it.

    Every lazy tensor on that storage then reads and writes this memory.
    """
    lazy_storage, value = lazy_storage_of(tensor), peek(tensor)
    lazy_storage.memory, lazy_storage.version = value.untyped_storage(), None
    return value


def share_with_numpy(tensor: Tensor, force: bool) -> Any:
    """An array on the tensor's memory, which is freed with the array unless it was written to."""
    lazy_storage, value = lazy_storage_of(tensor), peek(tensor)
    grad_enabled = torch.is_grad_enabled()
    # Keep the caller's grad mode, so that torch refuses what it would refuse of a real tensor.
    with plain_torch(dispatch_subclasses=True), torch.set_grad_enabled(grad_enabled):
        array = value.requires_grad_(tensor.requires_grad).numpy(force=force)
    if lazy_storage.version is not None and lazy_storage.device.type == "cpu":
        if lazy_storage.memory is None:
            lazy_storage.memory = value.untyped_storage()
            lazy_storage.digest_when_shared = _digest(lazy_storage.memory)
        lazy_storage.array_count += 1
        weakref.finalize(array, _on_array_freed, weakref.ref(lazy_storage)).atexit = False
    return array


def _on_array_freed(reference: weakref.ref[LazyStorage]) -> None:
    lazy_storage = reference()
    if lazy_storage is None:
        return
    lazy_storage.array_count -= 1
    if lazy_storage.array_count or lazy_storage.version is None or lazy_storage.memory is None:
        return
    if _digest(lazy_storage.memory) == lazy_storage.digest_when_shared:
        lazy_storage.memory = None
    else:
        lazy_storage.version = None


def _digest(memory: UntypedStorage) -> bytes:
    with plain_torch(dispatch_subclasses=True):
        raw = torch.empty(0, dtype=torch.uint8).set_(memory)
        return hashlib.sha256(raw.numpy().data).digest()
