"""From a lazy tensor to its bytes: for one read, for a loan to numpy, or for good."""

import hashlib
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from overbrim.lazy.history import Contents, Layout
from overbrim.lazy.replay import RecentValues, replay
from overbrim.platform.torch_private.dispatch import plain_torch_with_subclasses, raw_storage


# Contents hang on the hollow storage and not on the tensor, so that whatever makes torch share a
# storage (views, `.data =`, `detach`) shares them too, and the tensor's attributes stay the user's.
def contents_of(tensor: Tensor) -> Contents:
    return vars(raw_storage(tensor))["contents"]


def attach(tensor: Tensor, contents: Contents) -> None:
    vars(raw_storage(tensor))["contents"] = contents


def peek(tensor: Tensor, recent: RecentValues | None = None) -> Tensor:
    """The tensor's value, only to be read."""
    contents = contents_of(tensor)
    with plain_torch_with_subclasses():
        memory = contents.memory
        if memory is None:
            assert contents.version is not None
            memory = replay(contents.version, recent)
        return Layout.of(tensor).view(memory)


def realize(tensor: Tensor) -> Tensor:
    """Give the tensor's storage real memory for good, and return an ordinary tensor on it.

    Every lazy tensor on that storage then reads and writes this memory.
    """
    contents, value = contents_of(tensor), peek(tensor)
    contents.memory, contents.version = value.untyped_storage(), None
    return value


def lend_to_numpy(tensor: Tensor, force: bool) -> Any:
    """An array on the tensor's memory, which is freed with the array unless it was written to."""
    contents, value = contents_of(tensor), peek(tensor)
    grad_enabled = torch.is_grad_enabled()
    with (
        plain_torch_with_subclasses(),
        torch.set_grad_enabled(grad_enabled),
    ):  # To refuse what torch refuses.
        array = value.requires_grad_(tensor.requires_grad).numpy(force=force)
    if contents.version is not None and contents.device.type == "cpu":
        if contents.memory is None:
            contents.memory = value.untyped_storage()
            contents.digest_at_loan = _digest(contents.memory)
        contents.loans += 1
        weakref.finalize(array, _take_back, weakref.ref(contents)).atexit = False
    return array


def _take_back(reference: weakref.ref[Contents]) -> None:
    contents = reference()
    if contents is None:
        return
    contents.loans -= 1
    if contents.loans or contents.version is None or contents.memory is None:
        return
    if _digest(contents.memory) == contents.digest_at_loan:
        contents.memory = None
    else:
        contents.version = None


def _digest(memory: UntypedStorage) -> bytes:
    with plain_torch_with_subclasses():
        raw = torch.empty(0, dtype=torch.uint8).set_(memory)
        return hashlib.sha256(raw.numpy().data).digest()
