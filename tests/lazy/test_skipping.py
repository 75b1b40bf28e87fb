"""Skipping a draw has to leave the generator exactly where drawing would."""

import pytest
import torch

from overbrim.lazy import compute, lazy_init
from overbrim.lazy.mt19937_jump import STATE_WORDS, jumped
from tests.lazy.comparing import build_both, same_bits

DRAWS = {
    "uniform_": lambda n, dtype: torch.empty(n, dtype=dtype).uniform_(-2, 3),
    "normal_": lambda n, dtype: torch.empty(n, dtype=dtype).normal_(1, 0.02),
    "rand": lambda n, dtype: torch.rand(n, dtype=dtype),
    "randn": lambda n, dtype: torch.randn(n, dtype=dtype),
    "randn_like": lambda n, dtype: torch.randn_like(torch.empty(n, dtype=dtype)),
    "strided": lambda n, dtype: torch.zeros(n, dtype=dtype)[::2].normal_(),
}


def check(draw, sizes, dtype, device):
    def build():
        # The lone values leave half of a normal pair cached in the CPU generator.
        return [each for n in sizes for each in (DRAWS[draw](n, dtype), torch.randn(1))]

    eager, lazy = build_both(build, device)
    for ours, theirs in zip(reversed(lazy), reversed(eager), strict=True):
        assert same_bits(compute(ours), theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("draw", DRAWS)
def test_cpu_sizes_around_each_threshold(draw, dtype):
    check(draw, [15, 17, 2**17 - 1, 2**17, 3 * 2**16 + 5, 2**21 + 7], dtype, "cpu")


def test_cpu_complex_values():
    check("normal_", [2**17 + 3, 2**21 + 7], torch.complex64, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("draw", DRAWS)
def test_cuda_measured_and_remembered_offsets(draw, dtype):
    check(draw, [0, 1, 1000, 2**20 + 3, 2**24 + 5] * 2, dtype, "cuda")


@pytest.mark.gpu
def test_cuda_tensor_beyond_32_bit_indexing():
    eager, lazy = build_both(lambda: [torch.randn(2**29 + 9)[-9:] + 0 for _ in range(2)], "cuda")
    assert all(map(same_bits, map(compute, lazy), eager))


@pytest.mark.gpu
def test_cuda_own_generator_and_no_memory_kept():
    def build():
        generator = torch.Generator("cuda").manual_seed(1)
        draws = [torch.empty(2**22).normal_(generator=generator) for _ in range(3)]
        return draws, generator.get_offset()

    with torch.device("cuda"):
        eager, offset = build()
        before = torch.cuda.memory_allocated()
        with lazy_init():
            lazy, lazy_offset = build()
    assert (lazy_offset, torch.cuda.memory_allocated()) == (offset, before)
    assert all(map(same_bits, map(compute, lazy), eager))


@pytest.mark.parametrize("drawn", [1, 623, 624, 1000])
@pytest.mark.parametrize("rounds", [1, 31, 32, 33, 5000])
def test_jump_equals_drawing(rounds, drawn):
    generator = torch.Generator().manual_seed(rounds)
    torch.rand(drawn, generator=generator)
    state = jumped(generator.get_state(), rounds)
    torch.rand(rounds * STATE_WORDS, generator=generator)
    assert torch.equal(state, generator.get_state())


def test_jump_from_a_fresh_seed():
    eager, lazy = build_both(lambda: torch.randn(2**21))
    assert same_bits(compute(lazy), eager)


def test_bad_bounds_on_a_large_tensor_fail_at_once_and_draw_nothing():
    before = torch.get_rng_state()
    with lazy_init(), pytest.raises(RuntimeError, match="from"):
        torch.empty(2**22).uniform_(1, 0)
    assert torch.equal(torch.get_rng_state(), before)
