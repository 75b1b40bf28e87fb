"""Autograd saves a reference to a gathered payload, so that sharding it really frees the memory.

The engine's saved-tensor hooks know only weights in chunks, and fetch them on their own. Here the
program's op hook must do the gathering. So these hooks lie on top of the engine's and take only
payloads: the version check, and the program's own saved-tensor hooks, are left to the engine's.

Shrinking the storage would free it too, but a payload that the program still held would then
crash the process when read.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from overbrim.compat.legacy_zero.tensors import ShardedTensor
from overbrim.engine import saving_weights
from overbrim.errors import OverbrimError
from overbrim.platform.torch_private import internals


class _SavedPayload:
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


def _is_view_of(tensor: Tensor, owner: ShardedTensor) -> bool:
    """A strategy may put several payloads in one storage."""
    whole = owner.payload
    if owner.is_sharded or internals.storage_id_of(tensor) != internals.storage_id_of(whole):
        return False
    inside = 0 <= tensor.storage_offset() - whole.storage_offset() < whole.numel()
    plain = whole.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return bool(inside) and plain and tensor.dtype == whole.dtype


@contextmanager
def payloads_by_reference(gathered: list[ShardedTensor]) -> Iterator[None]:
    """Inside the block, on this thread, autograd keeps none of these payloads alive."""
    if not (gathered and torch.is_grad_enabled() and internals.saved_tensor_hooks_allowed()):
        yield
        return
    with saving_weights(True):
        engine_hooks = internals.saved_tensor_hooks()
        assert engine_hooks is not None
        pack_other, unpack_other = engine_hooks

        def pack(tensor: Tensor) -> tuple[_SavedPayload | None, Any]:
            for owner in gathered:
                if _is_view_of(tensor, owner):
                    return _SavedPayload(owner, tensor), None
            return None, pack_other(tensor)

        def unpack(packed: tuple[_SavedPayload | None, Any]) -> Tensor:
            payload, other = packed
            return unpack_other(other) if payload is None else payload.restore()

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
