"""Block-wise quantization of frozen weights.

Each block of 64 weights is packed into int32 words: an fp32 scale, then a code for each weight. A
weight is ``levels[code] * scale``. Blocks are independent, so a chunk may be sharded between any
two.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from overbrim.kernels import fallback, kernels_for

BLOCK_NUMEL = 64
# No plan counts the temporaries of torch's operators, and at this size they stay in the cache.
_SLICE_BLOCKS = 1 << 12
_GPU_SLICE_BLOCKS = 1 << 16

# The 4-bit levels of the QLoRA paper, numbered as bitsandbytes' files number them.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_BYTE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_LARGEST_LEVELS = {"nf4": 1, "int8": 127, "fp8": 448}


@dataclass(frozen=True)
class Codec:
    """A block format: ``nf4``, ``int8``, ``fp8``, or ``fp4``, which only checkpoints bring.

    Of two 4-bit codes in a byte, the first is in the high half.
    """

    kind: str

    @property
    def bits(self) -> int:
        return 8 if self.kind in _BYTE_DTYPES else 4

    @property
    def block_numel(self) -> int:
        """The number of weights in a stored block, which is never split."""
        return BLOCK_NUMEL

    @property
    def block_words(self) -> int:
        return 1 + BLOCK_NUMEL * self.bits // 32

    def words(self, numel: int) -> int:
        """Return how many int32 words store this many weights."""
        return -(-numel // BLOCK_NUMEL) * self.block_words

    def levels(self, where: torch.device) -> Tensor:
        return _levels(self.kind, where)

    def pack(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Pack the bytes of the codes, and a scale for each block, into flat stored blocks."""
        codes = codes.contiguous().view(torch.uint8).view(scales.numel(), -1).view(torch.int32)
        return torch.cat([scales.float().reshape(-1, 1).view(torch.int32), codes], 1).view(-1)

    def quantize(self, values: Tensor) -> Tensor:
        """Round flat weights to the nearest level. A GPU and a CPU give the same bits."""
        padded = torch.nn.functional.pad(values.float(), (0, -len(values) % BLOCK_NUMEL))
        blocks = padded.view(-1, BLOCK_NUMEL)
        # Not a division by a number, which a GPU would round differently.
        scales = blocks.abs().amax(1, keepdim=True) * (1 / _LARGEST_LEVELS[self.kind])
        scaled = blocks / scales.masked_fill(scales == 0, 1)
        if self.kind == "nf4":
            levels = self.levels(values.device)
            codes = torch.bucketize(scaled, (levels[1:] + levels[:-1]) * 0.5, out_int32=True)
            return self.pack((codes[:, ::2] * 16 + codes[:, 1::2]).to(torch.uint8), scales)
        scaled.clamp_(-_LARGEST_LEVELS[self.kind], _LARGEST_LEVELS[self.kind])
        rounded = scaled.round_() if self.kind == "int8" else scaled
        return self.pack(rounded.to(_BYTE_DTYPES[self.kind]), scales)

    def dequantize(self, packed: Tensor, into: Tensor) -> Tensor:
        """Expand stored blocks into ``into``, which has 64 elements for each, and return it."""
        if into.is_cuda and kernels_for(into) is not fallback:
            kernels_for(into).dequantize(packed, self.levels(into.device), into, BLOCK_NUMEL)
            return into
        rows, blocks = packed.view(-1, self.block_words), into.view(-1, BLOCK_NUMEL)
        if into.is_cpu and into.dtype == torch.float32:  # Numba has no half precision.
            parts = rows.view(torch.float32)[:, 0], rows.view(torch.uint8), self.levels(into.device)
            kernels_for(into).dequantize(*(each.numpy() for each in (*parts, blocks)))
            return into
        table = _levels_by_byte(self.kind, into.device)
        count = _GPU_SLICE_BLOCKS if into.is_cuda else _SLICE_BLOCKS
        for part, block in zip(rows.split(count), blocks.split(count), strict=True):
            codes = part[:, 1:].view(torch.uint8).int().reshape(-1)
            levels = table.index_select(0, codes).view(torch.float32).view(block.shape)
            torch.mul(levels, part[:, :1].view(torch.float32), out=block)
        return into

    def values(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the flat weights in new memory."""
        numel = len(packed) // self.block_words * BLOCK_NUMEL
        return self.dequantize(packed, packed.new_empty(numel, dtype=dtype))


@functools.cache
def _levels(kind: str, where: torch.device) -> Tensor:
    if kind in _BYTE_DTYPES:
        codes = torch.arange(256, device="cpu").to(torch.uint8)
        return codes.view(_BYTE_DTYPES[kind]).float().to(where)
    return torch.tensor(_NF4 if kind == "nf4" else _FP4, dtype=torch.float32, device=where)


@functools.cache
def _levels_by_byte(kind: str, where: torch.device) -> Tensor:
    """Two 4-bit levels are one int64, so that a byte takes one look-up."""
    levels = _levels(kind, where)
    if kind in _BYTE_DTYPES:
        return levels
    return torch.cartesian_prod(levels, levels).contiguous().view(torch.int64).view(-1)
