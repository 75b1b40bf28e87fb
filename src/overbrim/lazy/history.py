"""What is recorded. A write never changes a record: it makes a new version of a storage.

References point only backwards in time, so a history is freed with the last tensor that needs it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from overbrim.errors import Unsupported
from overbrim.platform.torch_private.dispatch import set_sign_bits, tree_leaves
from overbrim.platform.torch_private.internals import aten_cast

_WIDENINGS = {(torch.bfloat16, torch.float32), (torch.float16, torch.float32)}


@dataclass(frozen=True, slots=True)
class Geometry:
    """How a tensor views its storage: shape, strides, offset, dtype and sign bits."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conj: bool
    neg: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        shape, stride, offset = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(shape, stride, offset, tensor.dtype, tensor.is_conj(), tensor.is_neg())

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
    """A lazy argument of a recorded operator."""

    geometry: Geometry
    nbytes: int
    device: torch.device
    storage_index: int  # Equal for operands of one operator that share a storage.
    version: Version | None  # None if the operator overwrites all of it without reading it.


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "cuda":
        torch.cuda.init()  # Applies a seed that was set before CUDA started.
        return torch.cuda.default_generators[device.index]
    raise Unsupported(
        f"Random values on {device} cannot be deferred. Build the model on the CPU or on CUDA."
    )


@dataclass(frozen=True, slots=True, eq=False)
class GeneratorSnapshot:
    """The state of a generator just before a random operator, to replay its draw later."""

    device: torch.device
    state: Tensor

    def generator(self) -> torch.Generator:
        generator = torch.Generator(self.device)
        generator.set_state(self.state)
        return generator

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """Put the default generator in this state, for operators that take no generator."""
        generator = default_generator(self.device)
        present = generator.get_state()
        generator.set_state(self.state)
        try:
            yield
        finally:
            generator.set_state(present)


@dataclass(slots=True, eq=False)
class RecordedOp:
    """One call of an operator, with all that it takes to run it later."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    written_storages: frozenset[int] = frozenset()
    grad_enabled: bool = False  # Some kernels, such as the CPU's LSTM, round differently then.
    draw: GeneratorSnapshot | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    inputs: list[Version] = field(init=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        operands = [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Operand)]
        self.inputs = list(dict.fromkeys(each.version for each in operands if each.version))
        self.depth = 1 + max((version.recorded.depth for version in self.inputs), default=0)


@dataclass(frozen=True, eq=False)
class Version:
    """The bytes of one storage just after an operator, which made it or wrote to it."""

    recorded: RecordedOp
    nbytes: int
    index: int  # Among the operator's results, or the index of the storage that it wrote.
    geometry: Geometry | None = None  # Of a result, as the meta kernel gave it.


def before_exact_copy(operand: Operand) -> Operand:
    """If ``operand`` is the result of a move or a widening cast, return what that copied.

    A model may be moved to and fro in every step, and its history must not grow with each move.
    """
    version, geometry = operand.version, operand.geometry
    if (
        version is None
        or version.recorded.function is not aten_cast
        or version.geometry != geometry
    ):
        return operand
    source = version.recorded.arguments["self"]
    if not isinstance(source, Operand):
        return operand
    dtype = source.geometry.dtype
    is_exact = dtype == geometry.dtype or (dtype, geometry.dtype) in _WIDENINGS
    return source if is_exact and source.geometry == replace(geometry, dtype=dtype) else operand


@dataclass(eq=False)
class LazyStorage:
    """What the tensors on one storage hold now: a history (``version``), or real ``memory``.

    It has both only while numpy arrays share the memory, which is then the one that counts. There
    is no lock: one thread at a time may use the tensors, and an array's finalizer runs on the
    thread that drops it.
    """

    nbytes: int
    device: torch.device
    version: Version | None
    memory: UntypedStorage | None = None
    array_count: int = 0  # of the numpy arrays that share ``memory``
    digest_when_shared: bytes = b""  # to tell whether they wrote to it
