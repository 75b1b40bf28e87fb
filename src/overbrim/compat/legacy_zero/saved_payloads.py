"""Autograd saves a note of a gathered weight, so that sharding it really frees the memory.

Shrinking the storage would free it too, but a payload that the program still held would then
crash the process when read.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from overbrim.compat.legacy_zero.tensors import ShardedTensor
from overbrim.errors import OverbrimError
from overbrim.platform.torch_private import internals


class _Note:
    def __init__(self, owner: ShardedTensor, view: Tensor) -> None:
        self._owner, self._shape, self._stride = owner, view.shape, view.stride()
        self._offset = view.storage_offset() - owner.payload.storage_offset()

    def restore(self) -> Tensor:
        if self._owner.is_sharded:
            raise OverbrimError(
                f"Backward needs a weight of shape {list(self._owner.origin_shape)} that is "
                "sharded. An op hook must gather a module's parameters in pre_bwd_exec."
            )
        whole = self._owner.payload.contiguous()
        return whole.as_strided(self._shape, self._stride, whole.storage_offset() + self._offset)


class _Saver:
    def __init__(self, gathered: Iterable[ShardedTensor]) -> None:
        self._gathered, self._outer = list(gathered), internals.saved_tensor_hooks()

    def pack(self, tensor: Tensor) -> tuple[Any, ...]:
        storage = internals.storage_id_of(tensor)
        for owner in self._gathered:
            if storage == internals.storage_id_of(owner.payload) and _is_view_of(tensor, owner):
                return (_Note(owner, tensor),)
        if self._outer is not None:
            return None, self._outer[0](tensor)
        return None, tensor.detach(), internals.version(tensor)

    def unpack(self, packed: tuple[Any, ...]) -> Tensor:
        if packed[0] is not None:
            return packed[0].restore()
        if self._outer is not None:
            return self._outer[1](packed[1])
        _, tensor, version = packed
        if internals.version(tensor) != version:  # autograd skips its own check under hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)}."
            )
        return tensor


def _is_view_of(tensor: Tensor, owner: ShardedTensor) -> bool:
    """A strategy may put several payloads in one storage."""
    whole = owner.payload
    inside = 0 <= tensor.storage_offset() - whole.storage_offset() < whole.numel()
    plain = whole.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return inside and plain and tensor.dtype == whole.dtype and not owner.is_sharded


def saving_notes(gathered: list[ShardedTensor]) -> AbstractContextManager[Any]:
    if not (gathered and torch.is_grad_enabled() and internals.saved_tensor_hooks_allowed()):
        return nullcontext()
    saver = _Saver(gathered)
    return torch.autograd.graph.saved_tensors_hooks(saver.pack, saver.unpack)
