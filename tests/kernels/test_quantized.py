"""The records of quantized weights, against the nearest level and against bitsandbytes."""

import hashlib

import pytest
import torch

from overbrim.kernels.quantized import Codec
from tests.kernels.blocks import CODECS, assert_same_bits, random_blocks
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


def test_mxfp4_rounds_as_compressed_tensors_does():
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    values[0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, -1.75, 2.5, -3.5, 5])  # ties
    settings, groups = preset_name_to_scheme("MXFP4A16", []).weights, values.view(64, 2, 32)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), settings)
    wanted = fake_quantize(values, scales, zeros, settings)
    assert torch.equal(round_trip("mxfp4", values.flatten()).view(64, 64), wanted)
    banded = Codec.for_transposed("mxfp4", 64, 64)
    found = banded.values(banded.quantize(values.T.flatten()), torch.bfloat16)
    assert torch.equal(found.view(64, 64).T, wanted.bfloat16())


@pytest.mark.parametrize("codec", CODECS, ids=str)
def test_whole_blocks_are_a_flat_range_of_words(codec):
    packed, size = random_blocks(codec, 5 * codec.block_numel), codec.block_numel
    part = codec.values(packed[codec.words(size) : codec.words(3 * size)], torch.bfloat16)
    assert_same_bits(part, codec.values(packed, torch.float32)[size : 3 * size].bfloat16())


@pytest.mark.parametrize(
    ("kind", "digest"),
    [("nf4", "66630283"), ("int8", "4e87afba"), ("fp8", "06088f01"), ("mxfp4", "d71f09fc")],
)
def test_stored_words_stay_as_checkpoints_know_them(kind, digest):
    words = Codec(kind).quantize((torch.arange(1000) ** 2 % 509 - 254) / 256)
    assert hashlib.sha256(words.numpy()).hexdigest()[:8] == digest


@pytest.mark.parametrize("kind", [*KINDS, "mxfp4"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so(kind, bad):
    values = weights()
    values[300] = bad
    finite = round_trip(kind, values).isfinite()
    assert not finite[300] and finite[:256].all() and finite[320:].all()


@pytest.mark.gpu
@pytest.mark.parametrize("codec", CODECS, ids=str)
def test_a_gpu_gives_the_same_bits(codec):
    values, packed = weights(64 * 9001 + 5), random_blocks(codec, 64 * 9001)
    if codec.can_quantize:
        assert torch.equal(codec.quantize(values.cuda()).cpu(), codec.quantize(values))
    for dtype in (torch.float32, torch.bfloat16):
        assert_same_bits(codec.values(packed.cuda(), dtype), codec.values(packed, dtype))
