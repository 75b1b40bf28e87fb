"""The records of quantized weights, against the nearest level and against bitsandbytes."""

import pytest
import torch

from overbrim.kernels.quantized import Codec
from tests.support.quantized import KINDS, rounded


def weights(numel=64 * 70 + 5):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(numel, generator=generator) * torch.rand(numel, generator=generator) ** 4
    values[64:128], values[130], values[192:256] = 0, 1e4, values[192:256] * 1e-30
    return values


def round_trip(kind, values):
    return Codec(kind).values(Codec(kind).quantize(values), torch.float32)[: len(values)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_weight_gets_the_nearest_level(kind):
    values = weights()
    assert torch.equal(round_trip(kind, values), rounded(values, kind))


@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_is_single_precision_rounded(kind):
    records = Codec(kind).quantize(weights())
    wanted = Codec(kind).values(records, torch.float32).bfloat16()
    assert torch.equal(Codec(kind).values(records, torch.bfloat16), wanted)


def test_nf4_is_no_worse_than_bitsandbytes():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    values = torch.randn(1 << 16, generator=torch.Generator().manual_seed(0))
    theirs = dequantize_4bit(*quantize_4bit(values, blocksize=64, quant_type="nf4")).flatten()
    assert ((round_trip("nf4", values) - values).abs() <= (theirs - values).abs() + 1e-6).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so(kind, bad):
    values = weights()
    values[300] = bad
    finite = round_trip(kind, values).isfinite()
    assert not finite[300] and finite[:256].all() and finite[320:].all()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_gives_the_same_bits(kind):
    codec, values = Codec(kind), weights(64 * 9001 + 5)
    records = codec.quantize(values)
    assert torch.equal(codec.quantize(values.cuda()).cpu(), records)
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(codec.values(records.cuda(), dtype).cpu(), codec.values(records, dtype))
