"""``Config.gradients``: long sums of half-precision gradients."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import overbrim
from overbrim.forecast.machine import PROCESS_BYTES
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, adamw, on_ranks, place, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))


def error_of_sum(count, options, *, alike=False, look=False, held=False):
    """Return the worst distance, in two steps, from an fp32 sum of the same bf16 gradients."""
    model, plain, errors = network(), network().to(device(), torch.bfloat16), []
    _, optimizer = prepare(
        model, torch.optim.SGD(model.parameters(), 0), precision="bf16", **options
    )
    plain.load_state_dict({name: p.detach().clone() for name, p in model.named_parameters()})
    generator = torch.Generator().manual_seed(1)
    for size in (count, 17):
        total = 0
        for number in range(size):
            if not (alike and number):
                x = torch.randn(8, 16, generator=generator).to(device(), torch.bfloat16)
                grads = torch.autograd.grad(plain(x).float().exp().mean(), list(plain.parameters()))
            total = total + torch.cat([grad.float().flatten() for grad in grads])
            with model.no_sync() if held else nullcontext():
                model(x).float().exp().mean().backward()
            if look:
                model[0].weight.grad.norm()
        ours = torch.cat([param.grad.float().flatten() for param in model.parameters()])
        errors.append(((ours - total).norm() / total.norm()).item())
        assert nn.utils.clip_grad_norm_(model.parameters(), 1e9).item() == pytest.approx(
            total.norm().item(), rel=2 * errors[-1] + 1e-3
        )
        optimizer.step()
        optimizer.zero_grad()
    return max(errors)


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("count", [16, 1024])
@pytest.mark.parametrize("options", [PLANS["device-resident"], STREAMED])
def test_auto_stays_within_one_percent(options, count, alike):
    assert error_of_sum(count, options, alike=alike) < 0.01


@pytest.mark.parametrize("case", [{}, {"look": True}, {"held": True}])
@pytest.mark.parametrize("count", [1, 2])
def test_auto_with_ranks_no_sync_and_a_look_at_each_micro_batch(ranks, count, case):
    assert max(on_ranks(ranks, count, error_of_sum, 128, STREAMED, **case)) < 0.01


def test_auto_on_disk():
    assert error_of_sum(128, ALL_ON_DISK) < 0.01


def test_working_drifts():
    assert error_of_sum(256, {"gradients": "working"}) > 0.02


def check_fp32_update(options):
    model, plain = network(), network().to(device())
    _, optimizer = prepare(model, adamw(model), precision="bf16", gradients="fp32", **options)
    working = copy.deepcopy(plain)
    working.bfloat16().load_state_dict({n: p.detach().clone() for n, p in model.named_parameters()})
    (rank, count), plain_optimizer = place(), adamw(plain)
    for x in torch.randn(20, count, 8, 16).to(device(), torch.bfloat16):
        model(x[rank]).float().exp().mean().backward()
        for each in x:
            grads = torch.autograd.grad(
                working(each).float().exp().mean(), list(working.parameters())
            )
            for param, grad in zip(plain.parameters(), grads, strict=True):
                param.grad = grad.float() / count + (0 if param.grad is None else param.grad)
    optimizer.step()
    plain_optimizer.step()
    ours, theirs = optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6, check_device=False)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("options", [PLANS["device-resident"], STREAMED, ALL_ON_DISK])
def test_fp32_steps_by_the_exact_sum(ranks, count, options):
    on_ranks(ranks, count, check_fp32_update, options)


def test_only_a_long_step_pays_for_the_sum():
    model = network()
    prepare(model, adamw(model), precision="bf16", **STREAMED)
    before = overbrim.stats(model).host_bytes
    for count in range(1, 18):
        model(torch.ones(16)).sum().backward()
        assert overbrim.stats(model).host_bytes == (before if count <= 16 else before // 14 * 18)


def test_a_sum_with_no_room_warns():
    model = network()
    prepare(model, adamw(model), precision="bf16", **STREAMED)
    budgets = {"host_memory": overbrim.stats(model).host_bytes}
    model = network()
    prepare(model, adamw(model), precision="bf16", **STREAMED, **budgets)
    with pytest.warns(UserWarning, match="gradients='working'"):
        for _ in range(17):
            model(torch.ones(16)).sum().backward()


def test_the_planner_knows_the_bytes():
    def host_bytes(gradients, accumulate):
        model = network()
        config = overbrim.Config(precision="bf16", gradients=gradients, state="host")
        inputs = {"example_inputs": torch.ones(2, 16), "micro_batches": accumulate}
        return overbrim.plan(model, adamw(model), config, **inputs).peak_host_bytes - PROCESS_BYTES

    unit = host_bytes("working", 64) / 14
    assert [host_bytes(*case) / unit for case in (("auto", 16), ("auto", 17), ("fp32", 1))] == [
        14,
        18,
        16,
    ]
