"""8-bit moments. Both Adam kernels repeat this arithmetic.

A value's *level* is its fp32 exponent and top three mantissa bits. Each block has a *base*, set by
its highest finite level, and a code is a level above that base. So the values that can be stored
are the same in every block, and a change of base rounds nothing again.

The first moment has a sign and 126 levels, which span 2^15, and anything smaller becomes zero. The
second has 254, which span the square of that, and anything smaller is raised to the lowest: a step
may then come out too short, but never too long. The top code stands for all that is not finite.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_NUMEL = 128
DROPPED_BITS = 20
INFINITY = 0x7F800000
INFINITE_LEVEL = INFINITY >> DROPPED_BITS
FIRST_TOP, SECOND_TOP, SIGN = 127, 255, 128
# The second moment moves by far less than a level in a step, so rounding to nearest would hold it
# still. The kernels round at random instead, which is unbiased. The noise is a hash of the step
# plus a stride for each position, so a run repeats exactly. Each moment takes 16 of its bits.
# A stride for the steps too would be biased: an element's noise must not follow from its past.
STRIDE = 0x6A09D413


class Blocks(NamedTuple):
    """What goes with the codes of a run of one parameter's elements."""

    bases: Tensor  # int16: a row for each block that the run meets, a column for each moment
    lead: int  # the run's first element lies this far into its block
    position: int  # and here in its parameter, so that the noise is the same in any layout
    step: int

    def within(self, part: slice) -> tuple[slice, Blocks]:
        """Narrow to whole blocks, counted from the start of the first. Return their elements."""
        own = slice(max(part.start - self.lead, 0), part.stop - self.lead)
        rows = self.bases[part.start // BLOCK_NUMEL : count_blocks(0, part.stop)]
        lead = (own.start + self.lead) % BLOCK_NUMEL
        return own, Blocks(rows, lead, self.position + own.start, self.step)

    def seed(self) -> int:
        """Return the noise at the start of the first block, as an int32."""
        hashed = hashlib.blake2s(str(self.step).encode(), digest_size=4).digest()
        total = int.from_bytes(hashed, "little") + (self.position - self.lead) * STRIDE
        return (total + 2**31) % 2**32 - 2**31


def count_blocks(lead: int, numel: int) -> int:
    return -(-(lead + numel) // BLOCK_NUMEL)


def encode(values: Tensor, lead: int, *, signed: bool) -> tuple[Tensor, Tensor]:
    """Return the nearest codes, and their bases. What ``decode`` gave comes back unchanged."""
    top, inside = FIRST_TOP if signed else SECOND_TOP, slice(lead, lead + len(values))
    padded = values.new_zeros(count_blocks(lead, len(values)) * BLOCK_NUMEL, dtype=torch.float32)
    padded[inside] = values
    bits = padded.view(torch.int32).view(-1, BLOCK_NUMEL)
    levels = (bits & 0x7FFFFFFF).clamp_(max=INFINITY).add_(1 << DROPPED_BITS - 1) >> DROPPED_BITS
    infinite = levels == INFINITE_LEVEL
    bases = (levels.masked_fill(infinite, 0).amax(1) - (top - 1)).clamp_(min=0)
    codes = (levels - bases[:, None]).clamp_(min=0)
    if signed:
        codes = codes.masked_fill_(infinite, top) | (bits >> 24) & SIGN
    else:
        codes = torch.maximum(codes, levels.sign()).masked_fill_(infinite, top)
    return codes.view(-1)[inside].to(torch.uint8), bases.short()


def decode(codes: Tensor, bases: Tensor, lead: int, *, signed: bool) -> Tensor:
    top = FIRST_TOP if signed else SECOND_TOP
    sizes = codes.int() & top
    levels = sizes + bases.int().repeat_interleave(BLOCK_NUMEL)[lead : lead + len(codes)]
    levels.masked_fill_(sizes == 0, 0).masked_fill_(sizes == top, INFINITE_LEVEL)
    values = (levels << DROPPED_BITS).view(torch.float32)
    return torch.where(codes >= SIGN, -values, values) if signed else values
