"""The rates of a card, of a host, and of an optimizer."""

from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest
import torch

from overbrim.planner.activation_profile import Block, Mode, Profile
from overbrim.planner.rates import Rates, rates_for
from overbrim.planner.request import ChunkCost, Request
from overbrim.planner.step import plan_step
from overbrim.platform.gpu_models import H100, find_gpu_model, model_at

MIB, GIB = 1 << 20, 1 << 30
PROPERTIES = "major minor multi_processor_count clock_rate memory_clock_rate memory_bus_width"


def detect(monkeypatch, name, *values):
    properties = dict(zip(PROPERTIES.split(), values, strict=False))
    card = SimpleNamespace(name=name, total_memory=GIB, **properties)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda where: card)
    return model_at(torch.device("cuda"))


def test_an_h100_with_sixteen_cores_has_the_measured_rates(monkeypatch):
    assert rates_for(detect(monkeypatch, "NVIDIA H100 80GB HBM3"), 16, Rates()) == Rates()


def test_few_cores_slow_only_the_hosts_update():
    rate = Rates().host_update_bytes_per_second
    assert rates_for(H100, 6, Rates()) == Rates(host_update_bytes_per_second=rate / 2)


@pytest.mark.parametrize(
    ("listed", "family", "values"),
    [
        ("H100", "", (9, 0, 132, 1_830_000, 2_619_000, 5120)),
        ("A100 40GB", "", (8, 0, 108, 1_410_000, 1_215_000, 5120)),
        ("L40S", "", (8, 9, 142, 2_520_000, 9_001_000, 384)),
        ("RTX 4090", "GeForce", (8, 9, 128, 2_520_000, 10_501_000, 384)),
    ],
)
def test_an_unlisted_cards_figures_follow_from_its_properties(monkeypatch, listed, family, values):
    derived = detect(monkeypatch, f"NVIDIA {family} X1", *values)
    assert astuple(derived)[2:] == pytest.approx(astuple(find_gpu_model(listed))[2:], rel=0.08)


def test_a_card_that_reports_no_clocks_still_has_rates(monkeypatch):
    assert all(astuple(rates_for(detect(monkeypatch, "X1", 7, 5, 40), 16, Rates())))


def test_an_optimizer_with_no_fused_kernel_gives_up_activations_to_keep_its_state():
    chunk = ChunkCost(100 * MIB, 100 * MIB, 600 * MIB)
    profile = Profile(
        base_bytes=2 * GIB,
        blocks=(Block(GIB, 64 * MIB, 0.02),) * 16,
        forward_seconds=0.32,
        backward_seconds=0.64,
    )
    budgets = {"device_bytes": 24 * GIB, "host_bytes": 64 * GIB, "together_bytes": 100 * MIB}
    fused, stock = (
        plan_step(Request(chunks=[each] * 30, **budgets), profile, Rates(), "auto")
        for each in (chunk, replace(chunk, fused=False))
    )
    assert stock.plan.host_bytes < fused.plan.host_bytes
    assert stock.modes.count(Mode.KEEP) < fused.modes.count(Mode.KEEP)
