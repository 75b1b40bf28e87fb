"""The safetensors layout, written as a stream. The library wants a whole file in memory."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from overbrim.memory import arrays

BLOCK_BYTES = 16 << 20
DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
# All that the format names. A checkpoint stores complex values as bytes; an export does not.
FORMAT_CODES = DTYPE_CODES | {torch.complex64: "C64"}


@dataclass(frozen=True)
class TensorEntry:
    """A tensor to be written. ``read`` gives a range of its flat elements, on any device."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[slice], Tensor]

    @staticmethod
    def of(key: str, tensor: Tensor, dtype: torch.dtype | None = None) -> TensorEntry:
        def read(part: slice) -> Tensor:
            return tensor.detach().reshape(-1)[part]

        return TensorEntry(key, dtype or tensor.dtype, tuple(tensor.shape), read)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blocks(self) -> Iterator[Tensor]:
        """Yield the bytes on the host. They may be the stored memory itself."""
        for part in blocks(slice(0, math.prod(self.shape)), self.dtype):
            yield as_bytes(self.read(part).to(self.dtype).cpu())

    def whole(self) -> Tensor:
        whole = torch.empty(math.prod(self.shape), dtype=self.dtype, device="cpu")
        for part in blocks(slice(0, len(whole)), self.dtype):
            whole[part] = self.read(part)
        return whole.view(self.shape)


def blocks(span: slice, dtype: torch.dtype) -> list[slice]:
    return arrays.blocks(span, max(BLOCK_BYTES // dtype.itemsize, 1))


def as_bytes(flat: Tensor) -> Tensor:
    return arrays.dense(flat).view(torch.uint8)


def aligned(entries: Sequence[TensorEntry]) -> list[TensorEntry]:
    """The format allows no padding, so wide dtypes go first."""
    return sorted(entries, key=lambda entry: -entry.dtype.itemsize)


def header(entries: Sequence[TensorEntry], metadata: Mapping[str, str]) -> Tensor:
    """Return the bytes that go before those of the entries."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for entry in entries:
        table[entry.key] = {
            "dtype": FORMAT_CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [offset, offset := offset + entry.nbytes],
        }
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return from_bytes(len(text).to_bytes(8, "little") + text)


def from_bytes(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
