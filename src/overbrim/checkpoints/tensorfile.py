"""Streams tensors to files, a block at a time. safetensors would hold a whole file in memory."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overbrim.memory import arrays
from overbrim.platform.heap import HeapTrimmer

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

    def blocks(self, cut: Callable[[slice], list[slice]] | None = None) -> Iterator[Tensor]:
        """Yield the bytes on the host, in the flat ranges that ``cut`` makes, if it is given.

        A block may be the stored memory itself.
        """
        span = slice(0, math.prod(self.shape))
        for part in blocks(span, self.dtype) if cut is None else cut(span):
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


def meta_like(described: Any) -> Tensor:
    """Return a meta tensor with the ``shape`` and ``dtype`` of a tensor or of its description."""
    return torch.empty(described.shape, dtype=described.dtype, device="meta")


def write_blocks(writes: Iterable[tuple[Any, Tensor]]) -> None:
    """Write each block of bytes to its stream. Every tensor file is written by this loop.

    The heap is trimmed on the way, or the freed blocks would stay resident.
    """
    trimmer = HeapTrimmer()
    for stream, block in writes:
        stream.write(block.numpy().data)
        trimmer.passed(len(block))


def write_safetensors(
    path: Path,
    entries: Sequence[TensorEntry],
    cut: Callable[[slice], list[slice]] | None = None,
    **metadata: str,
) -> None:
    with path.open("wb") as file:
        parts = with_header(entries, metadata)
        write_blocks((file, block) for part in parts for block in part.blocks(cut))


def with_header(entries: Sequence[TensorEntry], metadata: Mapping[str, str]) -> list[TensorEntry]:
    """Return the parts of a safetensors file in order: its header, then the entries."""
    # The format allows no padding, so wide dtypes go first to stay aligned.
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)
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
    return [TensorEntry.of("", from_bytes(len(text).to_bytes(8, "little") + text)), *entries]


def from_bytes(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
