"""Find out whether the user still holds a tensor, or any view of its memory."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from overbrim.platform.torch_private import internals


class WeakTensor:
    """A weak reference to a tensor that stays alive as long as any view of the tensor does."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._dtype, self._storage = weakref.ref(tensor), tensor.dtype, None
        if internals.storage_id_of(tensor) is not None:
            self._storage = weakref.ref(tensor.untyped_storage())
            self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def __call__(self) -> Tensor | None:
        """Return the tensor, an equal view of its storage if only that is left, or None."""
        if (tensor := self._tensor()) is not None or self._storage is None:
            return tensor
        if (storage := self._storage()) is None:
            return None
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._geometry)
