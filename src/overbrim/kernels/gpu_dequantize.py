"""The Triton kernel that turns the records of ``quantized`` into working weights, in one pass."""

# Triton reads annotations as its own types, so kernels carry none but ``constexpr``.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_WEIGHTS_IN_A_PROGRAM = 4096


@triton.jit
def _dequantize(
    records, levels, weights, word_count,
    BITS: tl.constexpr, IN_A_WORD: tl.constexpr, IN_A_RECORD: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    # Words of codes are counted without the scales that lie between them.
    word = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)[:, None]
    inside, record = word < word_count, word // IN_A_RECORD
    scale = tl.load(records + record * (IN_A_RECORD + 1), inside, other=0)
    packed = tl.load(records + word + record + 1, inside, other=0)
    place = tl.arange(0, IN_A_WORD)[None, :]
    shift = place * BITS ^ BITS % 8  # A byte's first 4-bit code is in its high half.
    level = tl.load(levels + (packed >> shift & (1 << BITS) - 1))
    value = level * scale.to(tl.float32, bitcast=True)
    tl.store(weights + word * IN_A_WORD + place, value, inside)


def dequantize(records: Tensor, levels: Tensor, into: Tensor, block_numel: int) -> None:
    """Fill the flat ``into``. The number of ``levels`` gives the width of a code."""
    bits = len(levels).bit_length() - 1
    in_a_word = 32 // bits
    sizes = {"BITS": bits, "IN_A_WORD": in_a_word, "IN_A_RECORD": block_numel // in_a_word}
    with torch.cuda.device_of(into):
        _dequantize[(triton.cdiv(len(into), _WEIGHTS_IN_A_PROGRAM),)](
            records,
            levels,
            into,
            len(into) // in_a_word,
            WORDS=_WEIGHTS_IN_A_PROGRAM // in_a_word,
            num_warps=8,
            **sizes,
        )
