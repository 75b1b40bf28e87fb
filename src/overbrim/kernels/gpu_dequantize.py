"""Triton kernels that expand the blocks of ``quantized.Codec``, with the arithmetic of its own."""

# Triton reads annotations as its own types, so kernels carry none but ``constexpr``.
# mypy: disable-error-code="no-untyped-def"

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from overbrim.kernels.launcher import Launcher

_WORDS, _WARPS = 512, 4  # of codes, that one program expands


@triton.jit
def _minifloat(top, EXPONENT_BITS: tl.constexpr, BITS: tl.constexpr):
    """Return the small float in the top bits of an int32, which has no infinity or NaN.

    Its fields are moved into an fp32's, and one exact product corrects the exponent's bias.
    """
    shift: tl.constexpr = 8 - EXPONENT_BITS
    fields: tl.constexpr = -(1 << 31) | ((1 << BITS - 1) - 1) << 32 - BITS - shift
    unbias: tl.constexpr = 2.0 ** (128 - (1 << EXPONENT_BITS - 1))
    return (top >> shift & fields).to(tl.float32, bitcast=True) * unbias


@triton.jit
def _decode(word, at, levels, KIND: tl.constexpr):
    """Return number ``at`` of a word, as fp32. ``KIND`` names codes or scales of ``Format``."""
    if KIND == "fp32":
        value = word.to(tl.float32, bitcast=True)
    elif KIND == "bf16":
        value = (word >> 16 * at << 16).to(tl.float32, bitcast=True)
    elif KIND == "fp16":
        value = (word >> 16 * at).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "e8m0":
        exponent = word >> 8 * at & 255
        special = (exponent == 0) | (exponent == 255)  # 2 ** -127, which is subnormal, and NaN
        value = (exponent << 23 | tl.where(special, 1 << 22, 0)).to(tl.float32, bitcast=True)
    elif KIND == "e4m3":
        top = word << 24 - 8 * at
        value = tl.where(top & 0x7F000000 == 0x7F000000, float("nan"), _minifloat(top, 4, 8))
    elif KIND == "e2m1":
        value = _minifloat(word << 28 - 4 * at, 2, 4)
    elif KIND == "int8":
        value = (word << 24 - 8 * at >> 24).to(tl.float32)
    elif KIND == "int4":
        value = ((word >> 4 * at & 15) - 8).to(tl.float32)
    else:  # bitsandbytes' levels, with a byte's first code in its high half.
        value = tl.load(levels + (word >> (4 * at ^ 4) & 15))
    return value


@triton.jit
def _decode_all(
    word, levels, KIND: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr
):
    """Return every ``STEP``th code from ``FIRST``, in new dimensions of size two.

    Joining keeps a word's values in the thread that loaded it. A gather of a whole tile would send
    them through shared memory.
    """
    if STEP == COUNT:
        values = _decode(word, FIRST, levels, KIND)
    else:
        values = tl.join(
            _decode_all(word, levels, KIND, FIRST, 2 * STEP, COUNT),
            _decode_all(word, levels, KIND, FIRST + STEP, 2 * STEP, COUNT),
        )
    return values


# Vector loads of aligned codes would give a thread other words than it stores.
@Launcher
@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["packed"])
def _dequantize(
    packed, weights, levels, blocks,
    CODES: tl.constexpr, SCALES: tl.constexpr, IN_A_WORD: tl.constexpr, GROUPS: tl.constexpr,
    SCALE_WORDS: tl.constexpr, ZERO_WORDS: tl.constexpr, FACTOR_WORDS: tl.constexpr,
    CODE_WORDS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    header: tl.constexpr = SCALE_WORDS + ZERO_WORDS + FACTOR_WORDS
    first = tl.program_id(0).to(tl.int64) * (WORDS // CODE_WORDS)
    packed += first * (header + CODE_WORDS)
    weights += first * (CODE_WORDS * IN_A_WORD)
    at = tl.arange(0, WORDS)  # Words of codes are counted without the headers between them.
    inside = at // CODE_WORDS < (blocks - first).to(tl.int32)
    block = packed + at // CODE_WORDS * (header + CODE_WORDS)
    group = at % CODE_WORDS // (CODE_WORDS // GROUPS)

    word = tl.load(block + header + at % CODE_WORDS, inside, other=0)
    scales = tl.load(block + group // (GROUPS // SCALE_WORDS), inside, other=0)
    scale = _decode(scales, group % (GROUPS // SCALE_WORDS), levels, SCALES)
    if FACTOR_WORDS:
        scale *= tl.load(block + header - 2, inside, other=0).to(tl.float32, bitcast=True)
        divisor = tl.load(block + header - 1, inside, other=1).to(tl.float32, bitcast=True)
        scale = tl.div_rn(scale, divisor)
    values = tl.reshape(_decode_all(word, levels, CODES, 0, 1, IN_A_WORD), WORDS, IN_A_WORD)
    if ZERO_WORDS:
        zeros = tl.load(block + SCALE_WORDS + group // 4, inside, other=0)
        values -= _decode(zeros, group % 4, levels, "int8")[:, None]
    places = at[:, None] * IN_A_WORD + tl.arange(0, IN_A_WORD)[None, :]
    tl.store(weights + places, values * scale[:, None], inside[:, None])


@Launcher
@triton.jit(do_not_specialize=["blocks"])
def _dequantize_bands(packed, weights, blocks, WIDTH: tl.constexpr, WORDS: tl.constexpr):
    """Expand MXFP4 in bands, four columns by eight rows to a thread. See Note [bands]."""
    quads: tl.constexpr = WIDTH // 4
    start = tl.program_id(0).to(tl.int64) * (WORDS // 4)
    first = start // WIDTH  # A band has four rows of words, and so WIDTH quads of them.
    packed += first * (17 * quads)
    weights += first * (32 * WIDTH)
    at = (start % WIDTH).to(tl.int32) + tl.arange(0, WORDS // 4)[:, None]
    inside, lane = at // WIDTH < (blocks - first).to(tl.int32), tl.arange(0, 4)[None, :]
    band, columns = packed + at // WIDTH * (17 * quads), at % quads * 4 + lane

    word = tl.load(band + quads + at % WIDTH * 4 + lane, inside, other=0)
    exponents = tl.load(band.to(tl.pointer_type(tl.uint8)) + columns, inside, other=0)
    scale = _decode(exponents.to(tl.int32), 0, None, "e8m0")
    weights += at // quads * (8 * WIDTH) + columns
    for row in tl.static_range(8):
        tl.store(weights + row * WIDTH, _decode(word, row, None, "e2m1") * scale, inside)


@functools.cache
def _launch(codec: Any, where: torch.device) -> tuple[Launcher, list[Tensor], dict[str, Any]]:
    """Return a codec's kernel, the tables that it reads, and its options."""
    options = {"WORDS": _WORDS, "num_warps": _WARPS}
    if codec.width > 1:
        return _dequantize_bands, [], options | {"WIDTH": codec.width}
    format, sections = codec.format, ("SCALE_WORDS", "ZERO_WORDS", "FACTOR_WORDS", "CODE_WORDS")
    layout = dict(zip(sections, codec.section_words, strict=True))
    layout |= {"CODES": format.codes, "SCALES": format.scales, "GROUPS": format.groups}
    return _dequantize, [codec.levels(where)], options | layout | {"IN_A_WORD": 32 // codec.bits}


def dequantize(codec: Any, packed: Tensor, into: Tensor) -> None:
    """Expand a ``Codec``'s blocks into the flat ``into``."""
    (kernel, tables, options), numel = _launch(codec, into.device), into.numel()
    programs = -(-numel // (32 // codec.bits * _WORDS))
    kernel((programs, 1, 1), (packed, into, *tables), (numel // codec.block_numel,), options)
