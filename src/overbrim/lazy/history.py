"""What is recorded. A write never changes a record: it makes a new version of a storage.

References point only backwards in time, so a history is freed with the last tensor that needs it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from overbrim.lazy.generators import Draw
from overbrim.platform.torch_private.dispatch import set_sign_bits, tree_leaves


@dataclass(frozen=True, slots=True)
class Layout:
    """How a tensor reads its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conj: bool
    neg: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(*geometry, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def view(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.stride)  # type: ignore[call-overload]
        set_sign_bits(tensor, self.conj, self.neg)
        return tensor

    def covers(self, nbytes: int) -> bool:
        """Whether the tensor holds each byte of a storage of this size exactly once."""
        span = 1
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and stride != span:
                return False
            span *= size
        return self.offset == 0 and span * self.dtype.itemsize == nbytes


@dataclass(frozen=True, slots=True, eq=False)
class Operand:
    """A lazy argument of a step."""

    layout: Layout
    nbytes: int
    device: torch.device
    slot: int  # Operands of one step that share a storage share a slot.
    version: Version | None  # None if the step overwrites all of it without looking.


@dataclass(slots=True, eq=False)
class Step:
    """One call, with all that it takes to make it again."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    written_slots: frozenset[int] = frozenset()
    grad_enabled: bool = False  # Some kernels, such as the CPU's LSTM, round differently then.
    draw: Draw | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    inputs: list[Version] = field(init=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        operands = [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Operand)]
        self.inputs = list(dict.fromkeys(each.version for each in operands if each.version))
        self.depth = 1 + max((version.step.depth for version in self.inputs), default=0)


@dataclass(frozen=True, eq=False)
class Version:
    """The bytes of one storage just after a step, which either made it or wrote to it."""

    step: Step
    nbytes: int
    index: int  # Among the step's results, or the slot that it wrote.
    layout: Layout | None = None  # Of a result, as promised when the step was recorded.


@dataclass(eq=False)
class Contents:
    """What the tensors on one lazy storage hold now: a history, or real memory.

    It has both only while numpy borrows the memory; then the memory is the truth.
    """

    nbytes: int
    device: torch.device
    version: Version | None
    memory: UntypedStorage | None = None
    loans: int = 0
    digest_at_loan: bytes = b""
