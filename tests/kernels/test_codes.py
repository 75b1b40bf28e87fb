"""8-bit moments: their format, and both kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from overbrim.kernels import codes, host, kernels_for
from overbrim.kernels.coefficients import AdamPass, adam_coefficients
from tests.kernels import coded

NAN, INF = float("nan"), float("inf")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def through(values, lead=0, *, signed):
    return codes.decode(*codes.encode(values, lead, signed=signed), lead, signed=signed)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("signed", "span"), [(True, 15), (False, 31)])
def test_values_keep_four_bits_over_the_whole_span(where, signed, span):
    torch.manual_seed(0)
    for scale in (1e-25, 1.0, 1e30):
        values = (scale * 2 ** (-span * torch.rand(1000))).to(where)
        values *= torch.randn_like(values).sign() if signed else 1
        stored = through(values, 5, signed=signed)
        assert (stored / values - 1).abs().max() <= 1 / 16
        assert torch.equal(through(stored, 5, signed=signed), stored)
        assert torch.equal(through(stored, 77, signed=signed), stored)


def test_what_is_out_of_range_shortens_a_step_and_harms_no_neighbour():
    values = torch.tensor([1.0, 1e-12, 0.0, INF, NAN, -INF, 0.5])
    assert through(values, signed=True).tolist() == [1, 0, 0, INF, INF, -INF, 0.5]
    second = through(values.abs(), signed=False).tolist()
    assert 1e-12 < second.pop(1) < 2**-31 and second == [1, 0, INF, INF, INF, 0.5]


@pytest.mark.parametrize("where", DEVICES)
def test_a_step_is_the_exact_one_from_the_stored_moments(where):
    lead, weights = 37, torch.randn(coded.NUMEL, device=where)
    moments = torch.zeros(2, coded.NUMEL, dtype=torch.uint8, device=where)
    bases = torch.zeros(codes.count_blocks(lead, coded.NUMEL), 2, dtype=torch.int16, device=where)

    def decoded():
        return [codes.decode(moments[i], bases[:, i], lead, signed=i == 0) for i in (0, 1)]

    for step in range(1, 5):
        twin = weights.double().requires_grad_()
        optimizer = torch.optim.AdamW([twin], lr=1e-2)
        state = dict(zip(("exp_avg", "exp_avg_sq"), (m.double() for m in decoded()), strict=True))
        optimizer.state[twin] = state | {"step": torch.tensor(step - 1.0)}
        twin.grad = (grad := torch.randn_like(weights)).double()
        optimizer.step()
        coefficients = adam_coefficients(coded.GROUP, step, 1.0)
        blocks = codes.Blocks(bases, lead, 0, step)
        kernels_for(weights).adam(weights, None, grad, *moments, coefficients, blocks)
        torch.testing.assert_close(weights.double(), twin.detach(), rtol=2e-6, atol=2e-7)
        for ours, exact in zip(decoded(), state.values(), strict=True):
            floor = exact.abs().max().item() * 2**-15
            torch.testing.assert_close(ours.double(), exact, rtol=1 / 8, atol=floor)


def test_the_second_moment_decays_though_each_change_is_far_below_a_level():
    torch.manual_seed(0)
    start = through(torch.rand(4096) + 0.1, signed=False)
    second, bases = codes.encode(start, 0, signed=False)
    bases, zeros = torch.stack([0 * bases, bases], 1), torch.zeros(4096)
    for step in range(1, 1001):
        coefficients = adam_coefficients(coded.GROUP, step, 1.0)
        blocks = codes.Blocks(bases, 0, 0, step)
        host.adam(zeros.clone(), None, zeros, zeros.byte(), second, coefficients, blocks)
    ratios = codes.decode(second, bases[:, 1], 0, signed=False) / (start * 0.999**1000)
    assert ratios.mean() == pytest.approx(1, abs=0.01)
    # Rounding adds a variance of at most the change, 1 in all, times the gap between levels.
    assert ratios.log().var() < 1 / 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_slices_for_threads_give_the_bits_of_one_call(dtype):
    def in_slices(*arguments):
        kernel = host.bound_adam(*arguments)
        for start in reversed(range(0, 100 + coded.NUMEL, 512)):
            kernel(slice(start, start + 512), AdamPass.ALL)

    master, _, bases = whole = coded.run(host.adam, dtype, 100)
    coded.assert_same(coded.run(in_slices, dtype, 100), whole)
    assert (~master.isfinite()).nonzero().tolist() == [[1500]] and bases[-1].tolist() == [-7, -7]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lead", [0, 1, 100])
def test_gpu_and_host_kernels_agree_bit_for_bit(dtype, lead):
    adam = kernels_for(torch.zeros(1, device="cuda")).adam
    coded.assert_same(coded.run(adam, dtype, lead, "cuda"), coded.run(host.adam, dtype, lead))


def test_triton_kernels_without_a_gpu(tmp_path):
    """In a process of its own, since Triton reads its mode once."""
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": str(root / "src"), "TRITON_CACHE_DIR": str(tmp_path)}
    for mode in ("0", "1"):
        command = [sys.executable, "-m", "tests.kernels.without_gpu"]
        settings = {"cwd": root, "env": environment | {"TRITON_INTERPRET": mode}}
        ended = subprocess.run(command, capture_output=True, text=True, **settings)
        assert ended.stdout == "8 passed\n", ended.stderr
