"""Stored blocks of every kind of codec, with any bits at all."""

import torch

from overbrim.kernels.quantized import Codec

_KINDS = "nf4 fp4 int8 fp8 mxfp4 nvfp4 int4-g32-bf16 int4-g64-fp32-zeros int4-g128-fp16-zeros"
CODECS = [*map(Codec, _KINDS.split()), Codec("mxfp4", 12), Codec("mxfp4", 80)]


def random_blocks(codec, numel):
    """Their scales include zeros, subnormals, infinities and NaNs."""
    generator = torch.Generator().manual_seed(0)
    size = (4 * codec.words(numel),)
    return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(torch.int32)


def assert_same_bits(found, wanted):
    """All NaNs count as one."""
    found, wanted = (each.cpu().where(~each.isnan().cpu(), torch.nan) for each in (found, wanted))
    assert torch.equal(found.view(torch.uint8), wanted.view(torch.uint8))
