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


def full_host(options):
    """Return the options with a host budget that their plan fills."""
    model = network()
    prepare(model, torch.optim.SGD(model.parameters(), 0), precision="bf16", **options)
    return options | {"host_memory": max(1, overbrim.stats(model).host_bytes)}


def error_with_a_full_host(count, options, **case):
    return error_of_sum(count, full_host(options), alike=True, **case)


@pytest.mark.parametrize(
    ("count", "options", "case"),
    [(1, PLANS["device-resident"], {}), (1, STREAMED, {"look": True}), (2, STREAMED, {})],
)
def test_the_device_holds_a_sum_that_the_host_cannot(ranks, count, options, case):
    assert max(on_ranks(ranks, count, error_with_a_full_host, 100, options, **case)) < 0.01


def check_a_sum_with_no_room():
    (rank, count), model, plain = place(), network(), network().to(device(), torch.bfloat16)
    tight, optimizer = full_host(STREAMED), torch.optim.SGD(model.parameters(), 1)
    prepare(model, optimizer, precision="bf16", **tight if rank == count - 1 else STREAMED)
    if rank == count - 1:
        tiers = optimizer.engine.tiers
        tiers.on_device.budget_bytes = tiers.on_device.planned_bytes
    x, before = (
        torch.ones(16, device=device(), dtype=torch.bfloat16),
        copy.deepcopy(model.state_dict()),
    )
    refused = pytest.raises(overbrim.DoesNotFit, match=r"Raise host_memory by .*gradients='fp32'")
    for _ in range(16):
        model(x).sum().backward()
    with refused if count == 1 else nullcontext():
        model(x).sum().backward()
    for use in (optimizer.step, model[0].bias.grad.norm, model[0].bias.grad.tolist):
        with refused:
            use()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    optimizer.zero_grad()
    plain.load_state_dict({name: p.detach().clone() for name, p in model.named_parameters()})
    for each in (model, plain):
        each(x).sum().backward()
    optimizer.step()
    expected = {name: before[name] - p.grad.float().cpu() for name, p in plain.named_parameters()}
    torch.testing.assert_close(dict(model.state_dict()), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_a_sum_that_one_rank_has_no_room_for_is_refused_on_all(ranks, count):
    on_ranks(ranks, count, check_a_sum_with_no_room)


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
