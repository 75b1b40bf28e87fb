"""``moments="int8"`` in training and in checkpoints."""

from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

import overbrim
from overbrim.kernels import codes
from overbrim.optim import host_update, moments
from tests.checkpoints.runs import Run, assert_identical
from tests.engine.optimizer.test_optimizers import muon_and_adamw
from tests.support.models import llama
from tests.support.training import (
    PLANS,
    STATE_ON_DISK,
    Loop,
    adamw,
    assert_same,
    on_ranks,
    prepare,
    train,
)
from tests.support.training_cases import CASES, device

pytestmark = pytest.mark.any_device
CASES = {case.name: case for case in CASES}
INT8 = {"moments": "int8"}
STEPS, RATE = 200, 2e-3


def held_out_loss(options):
    """Train on Python's documentation; with no options, in plain PyTorch."""
    rows, length = 8, 48
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device())
    pieces = text[: len(text) // length * length].view(-1, length)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(1))]
    torch.manual_seed(0)
    model = llama(hidden_size=48, intermediate_size=128, vocab_size=256).to(device())
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    if options is not None:
        overbrim.prepare(model, optimizer, overbrim.Config(precision="fp32", **options))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 20, 1 - n / STEPS))
    for ids in pieces[: STEPS * rows].split(rows):
        model(input_ids=ids, labels=ids).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return model(input_ids=pieces[-256:], labels=pieces[-256:]).loss.item()


def test_held_out_loss_on_real_text_is_within_a_percent_of_plain_adamw():
    plain, ours = held_out_loss(None), held_out_loss(INT8)
    print(f"held-out loss: plain {plain:.4f}, int8 {ours:.4f}")
    assert plain < 3 and ours == pytest.approx(plain, rel=0.01) and ours != plain


@pytest.mark.parametrize("plan", ["device-resident", "host-streamed"])
def test_a_bf16_parameter_costs_eight_bytes(plan):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    prepare(model, adamw(model), precision="bf16", **INT8, **PLANS[plan])
    stats, numel = overbrim.stats(model), sum(param.numel() for param in model.parameters())
    assert 8 < (stats.device_bytes + stats.host_bytes) / numel < 8.04


def check_layouts(name):
    options = INT8 | {"precision": "bf16", "chunk_size": 900}
    # A norm's rounding depends on where the shards are cut, so only equal chunks clip alike.
    for loop, chunk_size in ((Loop(), 900), (Loop(max_norm=None), "1MiB")):
        on_device = PLANS["device-resident"] | {"chunk_size": chunk_size}
        first = train(CASES[name], loop, options | on_device)
        for plan in (PLANS["host-streamed"], STATE_ON_DISK):
            assert_same(train(CASES[name], loop, options | plan), first, 0)


@pytest.mark.parametrize(("count", "name"), [(1, "step_branch"), (2, "scalar_parameter")])
def test_neither_tier_nor_chunk_size_changes_the_result(ranks, monkeypatch, count, name):
    monkeypatch.setattr(host_update, "TASK_NUMEL", codes.BLOCK_NUMEL)
    on_ranks(ranks, count, check_layouts, name)


def test_a_parameter_learns_beside_one_with_far_larger_gradients():
    model = nn.ParameterList(nn.Parameter(torch.zeros(3)) for _ in range(2))
    _, optimizer = prepare(model, torch.optim.Adam(model.parameters(), 0.1), chunk_size=999, **INT8)
    for _ in range(10):
        (1e9 * model[0] + 1e-3 * model[1]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    for values in model.state_dict().values():
        torch.testing.assert_close(values, torch.full([3], -1.0), rtol=0.1, atol=0)


def check_resume(folder):
    options = INT8 | {"precision": "bf16", "chunk_size": 700}
    run = Run(options, noisy=True, width=19)
    run.train(3)
    run.save(folder)
    expected = run.train(3), run.state()
    again = Run(options | STATE_ON_DISK, seed=5, noisy=True, width=19).load(folder)
    assert_identical((again.train(3), again.state()), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_resuming_is_bit_identical(ranks, tmp_path, monkeypatch, count):
    monkeypatch.setattr(moments, "STATE_BLOCK_NUMEL", codes.BLOCK_NUMEL)
    on_ranks(ranks, count, check_resume, tmp_path / "saved")


def test_checkpoints_convert_both_ways(tmp_path):
    exact = Run({}, width=19)
    exact.train(3)
    exact.save(tmp_path / "fp32")
    coded = Run(INT8, seed=5, width=19).load(tmp_path / "fp32")
    ours, theirs = coded.state(), exact.state()
    assert_identical(ours["model"], theirs["model"])
    for number, state in theirs["state"][0].items():
        for key, values in state.items():
            floor = values.abs().max().item() * 2**-15 if values.numel() else 0
            torch.testing.assert_close(
                ours["state"][0][number][key], values, rtol=1 / 16, atol=floor
            )
    assert coded.train(3) == pytest.approx(exact.train(3), rel=0.01)

    coded.save(tmp_path / "int8")
    assert_identical(Run({}, seed=6, width=19).load(tmp_path / "int8").state(), coded.state())


def test_it_serves_the_adam_beside_another_optimizer():
    loop = Loop(optimizer=muon_and_adamw)
    ours, exact = (train(CASES["plain"], loop, options) for options in (INT8, {"moments": "fp32"}))
    assert ours.losses == pytest.approx(exact.losses, rel=0.01) and ours.losses != exact.losses


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (torch.optim.SGD, {}, "the optimizer is SGD"),
        (torch.optim.AdamW, {"precision": "fp16"}, "precision is fp16"),
        (lambda params: torch.optim.Adam(params, amsgrad=True), {}, "amsgrad is on"),
        (torch.optim.AdamW, {"ignore": ["weight", "bias"]}, "ignored"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(make, options, words):
    model = nn.Linear(3, 3)
    with pytest.raises(overbrim.Unsupported, match=f"moments='int8'.*{words}"):
        prepare(model, make(model.parameters()), **INT8, **options)
