"""Block-wise quantization of frozen weights: the table of formats, and their stored form.

A weight is ``(levels[code] - zero point) * scale``, in fp32. A group of weights shares a scale, and
a block of whole groups is packed into int32 words: the scales, any zero points, any global factors,
and then the codes. Blocks are independent, so a chunk may be sharded between any two.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from overbrim.kernels import fallback, kernels_for

# No plan counts the temporaries of torch's operators, and at this size they stay in the cache.
_SLICE_NUMEL = 1 << 18
_GPU_SLICE_NUMEL = 1 << 22

# The 4-bit levels of the QLoRA paper, numbered as bitsandbytes' files number them.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_NIBBLE_LEVELS = {"nf4": _NF4, "fp4": _FP4, "e2m1": _E2M1, "int4": tuple(range(-8, 8))}
_BYTE_DTYPES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn}
_LARGEST_LEVELS = {"nf4": 1, "fp4": 1, "int8": 127, "fp8": 448}
SCALE_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
}
INT4_GROUP_NUMELS = (128, 64, 32)


class Format(NamedTuple):
    """One row of the table of codecs."""

    codes: str  # what a code stands for
    scales: str  # a key of ``SCALE_DTYPES``
    group_numel: int  # weights that share a scale
    groups: int  # in a block; enough for their scales to fill whole words
    zeros: bool = False  # each group has an int8 zero point
    factors: bool = False  # the block's scales are multiplied by one fp32, and divided by another
    high_first: bool = False  # of two 4-bit codes in a byte, the first is in the high half


def int4_kind(group_numel: int, scales: str, zeros: bool) -> str:
    return f"int4-g{group_numel}-{scales}{'-zeros' * zeros}"


# Checkpoints hold digests of the stored words, so a row must never change.
FORMATS = {
    "nf4": Format("nf4", "fp32", 64, 1, high_first=True),
    "fp4": Format("fp4", "fp32", 64, 1, high_first=True),
    "int8": Format("int8", "fp32", 64, 1),
    "fp8": Format("e4m3", "fp32", 64, 1),
    "mxfp4": Format("e2m1", "e8m0", 32, 4),
    "nvfp4": Format("e2m1", "e4m3", 16, 64, factors=True),
    **{
        int4_kind(numel, scales, zeros): Format("int4", scales, numel, 4, zeros)
        for numel in INT4_GROUP_NUMELS
        for scales in ("bf16", "fp16", "fp32")
        for zeros in (False, True)
    },
}


@dataclass(frozen=True)
class Codec:
    """Packs and expands flat weights in one of ``FORMATS``.

    Note [bands]: a matrix stored as (in, out), as gpt-oss's experts are, has its groups down its
    columns. Its ``width`` is then ``out``, and a block is a band of 32 whole rows: a scale for each
    column, then four rows of words, each of which holds eight rows' codes of one column. So whole
    blocks are still a flat range of the parameter. Only ``mxfp4`` has bands.
    """

    kind: str
    width: int = 1

    @staticmethod
    def for_transposed(kind: str, rows: int, columns: int) -> Codec:
        """Return the codec for (in, out) matrices, with groups along ``in`` if that can be."""
        banded = kind == "mxfp4" and rows % 32 == 0 == columns % 4
        return Codec(kind, columns if banded else 1)

    @functools.cached_property
    def format(self) -> Format:
        return FORMATS[self.kind]

    @property
    def bits(self) -> int:
        return 8 if self.format.codes in _BYTE_DTYPES else 4

    @property
    def can_quantize(self) -> bool:
        """Whether ``quantize`` works. The other formats only come from checkpoints."""
        return self.kind in (*_LARGEST_LEVELS, "mxfp4")

    @functools.cached_property
    def block_groups(self) -> int:
        return self.format.groups if self.width == 1 else self.width

    @functools.cached_property
    def block_numel(self) -> int:
        """The number of weights in a stored block, which is never split."""
        return self.block_groups * self.format.group_numel

    @functools.cached_property
    def section_words(self) -> tuple[int, int, int, int]:
        """The sizes of a block's scales, zero points, factors and codes."""
        format, groups = self.format, self.block_groups
        scales = groups * SCALE_DTYPES[format.scales].itemsize // 4
        codes = self.block_numel * self.bits // 32
        return scales, groups // 4 * format.zeros, 2 * format.factors, codes

    @functools.cached_property
    def block_words(self) -> int:
        return sum(self.section_words)

    def words(self, numel: int) -> int:
        """Return how many int32 words store this many weights."""
        return -(-numel // self.block_numel) * self.block_words

    def levels(self, where: torch.device) -> Tensor:
        return _levels(self.format.codes, where)

    def pack(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        factors: Tensor | None = None,
    ) -> Tensor:
        """Pack codes, scales and zero points, all in stored order and dtype, into flat blocks.

        ``factors`` are the two that every block gets. A last, partial block is padded with zeros.
        """
        count = -(-scales.numel() // self.block_groups)
        sections = scales, zeros, None if factors is None else factors.repeat(count), codes
        rows = [
            _as_words(section, count * words).view(count, words)
            for section, words in zip(sections, self.section_words, strict=True)
            if section is not None
        ]
        return torch.cat(rows, 1).view(count * self.block_words)

    def quantize(self, values: Tensor) -> Tensor:
        """Round flat weights to the nearest level. A GPU and a CPU give the same bits."""
        if missing := -len(values) % self.block_numel:
            values = nn.functional.pad(values, (0, missing))
        if self.kind == "mxfp4":
            return self.pack(*_round_to_mxfp4(values.reshape(-1, 32, self.width)))
        blocks, largest = values.float().reshape(-1, self.block_numel), _LARGEST_LEVELS[self.kind]
        # Not a division by a number, which a GPU would round differently.
        scales = blocks.abs().amax(1, keepdim=True) * (1 / largest)
        divisors = scales.masked_fill(scales == 0, 1)
        # Many bf16 weights lie halfway between fp4's levels. A product breaks ties as bitsandbytes.
        scaled = blocks * divisors.reciprocal() if self.kind == "fp4" else blocks / divisors
        if self.bits == 4:
            levels, order = self.levels(values.device).sort(stable=True)
            codes = nearest(scaled, levels)
            codes = order[codes] if self.kind == "fp4" else codes
            return self.pack((codes[:, ::2] * 16 + codes[:, 1::2]).to(torch.uint8), scales)
        scaled.clamp_(-largest, largest)
        rounded = scaled.round_() if self.kind == "int8" else scaled
        return self.pack(rounded.to(_BYTE_DTYPES[self.format.codes]), scales)

    def dequantize(self, packed: Tensor, into: Tensor) -> Tensor:
        """Expand stored blocks into the flat ``into``, which is whole blocks, and return it."""
        if into.is_cuda and (kernels := kernels_for(into)) is not fallback:
            kernels.dequantize(self, packed, into)
            return into
        rows, blocks = packed.view(-1, self.block_words), into.view(-1, self.block_numel)
        # Numba has no half precision, and its kernel reads blocks of one group.
        if into.is_cpu and into.dtype == torch.float32 and self.block_groups == 1:
            parts = rows.view(torch.float32)[:, 0], rows.view(torch.uint8), self.levels(into.device)
            kernels_for(into).dequantize(*(each.numpy() for each in (*parts, blocks)))
            return into
        count = max(1, (_GPU_SLICE_NUMEL if into.is_cuda else _SLICE_NUMEL) // self.block_numel)
        for start in range(0, len(blocks), count):
            self._expand(rows[start : start + count], blocks[start : start + count])
        return into

    def _expand(self, rows: Tensor, blocks: Tensor) -> None:
        """Dequantize a block from each row, with torch's own operators."""
        format, count = self.format, len(rows)
        scales, zeros, factors, codes = rows.split(self.section_words, 1)
        scales = scales.view(SCALE_DTYPES[format.scales]).float()
        if format.factors:
            factors = factors.view(torch.float32)
            scales = scales * factors[:, :1] / factors[:, 1:]
        table = _levels_by_byte(format.codes, format.high_first, rows.device)
        levels = table.index_select(0, codes.view(torch.uint8).int().reshape(-1))
        # Each group is (its words, a word's codes, the band's columns).
        in_a_word = 32 // self.bits
        shape = count, -1, format.group_numel // in_a_word, self.width, in_a_word
        levels = levels.view(torch.float32).view(shape).transpose(3, 4)
        by_group = count, -1, 1, 1, self.width
        if format.zeros:
            levels -= zeros.view(torch.int8).reshape(by_group)
        torch.mul(levels, scales.reshape(by_group), out=blocks.view(levels.shape))

    def values(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the flat weights in new memory."""
        numel = len(packed) // self.block_words * self.block_numel
        return self.dequantize(packed, packed.new_empty(numel, dtype=dtype))


def nearest(values: Tensor, levels: Tensor) -> Tensor:
    """Return the index of the nearest of the ascending ``levels``. A tie goes to the lower."""
    return torch.bucketize(values, (levels[1:] + levels[:-1]) * 0.5, out_int32=True)


def _as_words(tensor: Tensor, count: int) -> Tensor:
    """Return a tensor's bytes as ``count`` words, with zeros after them if they are too few."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    if missing := 4 * count - len(raw):
        raw = nn.functional.pad(raw, (0, missing))
    return raw.view(torch.int32)


def _round_to_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of groups that run along the second of three dimensions.

    The scale is the power of two that brings the largest weight into [3.5, 7), so that little of it
    is clipped at 6. Weights that are MXFP4 already keep their values.
    """
    sizes = groups.abs()
    largest = sizes.amax(1, keepdim=True).float()
    exponents = ((largest.view(torch.int32) + (1 << 21) >> 23) - 2).clamp_(0, 252)
    scales = exponents.masked_fill_(~largest.isfinite(), 255).to(torch.uint8)  # 255 is NaN.
    scaled = (sizes / scales.view(SCALE_DTYPES["e8m0"]).float()).float().nan_to_num_(0.0)
    codes = torch.bucketize(scaled, _e2m1_bounds(groups.device), out_int32=True).to(torch.uint8)
    codes.add_(groups.signbit(), alpha=8)
    pairs = torch.add(codes[:, ::2], codes[:, 1::2], alpha=16)
    return pairs.unflatten(1, (4, 4)).transpose(2, 3), scales


@functools.cache
def _e2m1_bounds(where: torch.device) -> Tensor:
    """Return the largest size that each code stands for. A tie goes to the even code."""
    levels = _levels("e2m1", torch.device("cpu"))[:8]
    bounds = (levels[1:] + levels[:-1]) * 0.5
    bounds[1::2] = bounds[1::2].nextafter(levels[0])
    return bounds.to(where)


@functools.cache
def _levels(codes: str, where: torch.device) -> Tensor:
    if codes in _BYTE_DTYPES:
        every = torch.arange(256, device="cpu").to(torch.uint8)
        return every.view(_BYTE_DTYPES[codes]).float().to(where)
    return torch.tensor(_NIBBLE_LEVELS[codes], dtype=torch.float32, device=where)


@functools.cache
def _levels_by_byte(codes: str, high_first: bool, where: torch.device) -> Tensor:
    """Two 4-bit levels are one int64, so that a byte takes one look-up."""
    levels = _levels(codes, where)
    if codes in _BYTE_DTYPES:
        return levels
    pairs = torch.cartesian_prod(levels, levels)
    return (pairs if high_first else pairs.flip(1)).contiguous().view(torch.int64).view(-1)
