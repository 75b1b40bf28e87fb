"""How a chunk's parameters are stored: the one place that knows their dtypes and bytes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from overbrim.kernels.quantized import Codec
from overbrim.kernels.split import join, split

# A bf16 weight is the top half of its fp32 master, so an int16 completes it. An fp16 one is not.
_REMAINDER_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}


@dataclass(frozen=True)
class StorageFormat:
    """The arrays that hold a chunk's weights, masters and gradients. Immutable and hashable.

    Only parameters of one format share a chunk. Optimizer state is the optimizer's own affair.
    """

    stored_dtype: torch.dtype  # of the weights in the shards
    compute_dtype: torch.dtype  # of the working weights, which forward and backward see
    grad_dtype: torch.dtype | None  # in which gradients are reduced and kept; None if frozen
    remainder_dtype: torch.dtype | None  # of what completes the master; None if nothing has to
    carries: bool = False  # long sums of gradients go on in a second, fp32 array
    codec: Codec | None = None  # if set, the shards hold quantized blocks

    @staticmethod
    def quantized(dtype: torch.dtype, codec: Codec) -> StorageFormat:
        return StorageFormat(torch.int32, dtype, None, None, codec=codec)

    @staticmethod
    def dense(dtype: torch.dtype, *, trainable: bool, gradients: str = "working") -> StorageFormat:
        """Return the format that stores working weights as they are. ``gradients`` is Config's."""
        if not trainable:
            return StorageFormat(dtype, dtype, None, None)
        grad_dtype = master_dtype(dtype) if gradients == "fp32" else dtype
        carries = gradients == "auto" and dtype in _REMAINDER_DTYPES
        return StorageFormat(dtype, dtype, grad_dtype, _REMAINDER_DTYPES.get(dtype), carries)

    @property
    def trainable(self) -> bool:
        return self.grad_dtype is not None

    @property
    def master_dtype(self) -> torch.dtype:
        """The dtype in which these parameters are updated."""
        return master_dtype(self.compute_dtype)

    def with_remainder(self) -> StorageFormat:
        """Return the format of frozen weights whose values the stored dtype would round."""
        return replace(self, remainder_dtype=_REMAINDER_DTYPES.get(self.stored_dtype))

    @property
    def has_separate_master(self) -> bool:
        """Whether the remainder is a whole fp32 master, as in fp16, and not only its low bits."""
        return self.remainder_dtype is not None and self.remainder_dtype.is_floating_point

    # --- Bytes ---

    @property
    def array_count(self) -> int:
        """How many arrays a shard has, apart from optimizer state."""
        return 1 + self.trainable + (self.remainder_dtype is not None)

    def stored_numel(self, numel: int) -> int:
        return numel if self.codec is None else self.codec.words(numel)

    def stored_bytes(self, numel: int) -> int:
        return self.stored_numel(numel) * self.stored_dtype.itemsize

    def buffer_bytes(self, numel: int) -> int:
        """Return the size of a chunk's device buffer, with room at its end for quantized blocks."""
        arriving = 0 if self.codec is None else -(-self.stored_bytes(numel) // 64) * 64
        return self.working_bytes(numel) + arriving

    def working_bytes(self, numel: int) -> int:
        return numel * self.compute_dtype.itemsize

    def grad_bytes(self, numel: int) -> int:
        return 0 if self.grad_dtype is None else numel * self.grad_dtype.itemsize

    def carry_bytes(self, numel: int) -> int:
        return self.master_bytes(numel) * self.carries

    def remainder_bytes(self, numel: int) -> int:
        return 0 if self.remainder_dtype is None else numel * self.remainder_dtype.itemsize

    def master_bytes(self, numel: int) -> int:
        """Return the size of a whole master, or of one array of optimizer state like it."""
        return numel * self.master_dtype.itemsize

    # --- Conversions ---

    def to_master(self, stored: Tensor, remainder: Tensor) -> Tensor:
        """Return the fp32 master that stored weights and their remainder make up."""
        return remainder if self.has_separate_master else join(stored, remainder)

    def from_master(self, master: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the stored weights and their remainder."""
        if self.remainder_dtype is None:
            return master.to(self.stored_dtype), None
        master = master.to(self.master_dtype)
        return (master.to(self.stored_dtype), master) if self.has_separate_master else split(master)


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which weights that work in ``dtype`` are updated."""
    return torch.float32 if dtype in _REMAINDER_DTYPES else dtype
