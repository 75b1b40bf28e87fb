"""The bench's workloads that generate."""

import json
import multiprocessing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import Cache, StaticCache

from overbrim.bench import generation, machine, report
from overbrim.bench.contenders import BUILDERS
from overbrim.bench.workloads import WORKLOADS
from tests.support.ranks import forking_context

TINY = WORKLOADS["tiny-generate"]


@pytest.fixture
def bench(command, monkeypatch):
    if not torch.cuda.is_available():
        context = forking_context()
        monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)

    def run(name, steps):
        outcome = command("bench", name, "--steps", steps, "--json", "figures.json")
        assert outcome.status == 0, outcome.out
        return json.loads(Path("figures.json").read_text())["workloads"][name]["results"]

    return run


def test_generating_leaves_the_losses_alone_and_is_timed_apart(bench):
    results = bench("tiny-generate", 3)
    assert {name: len(each["lap_seconds"]) for name, each in results.items()} == {
        "training-only": 3,
        "overbrim": 3,
        "stock": 2,
        "static-cache": 2,
    }
    alone, ours, *peers = results.values()
    assert ours["losses"] == pytest.approx(alone["losses"], rel=1e-3)
    assert ours["step_seconds"] == pytest.approx(ours["train_seconds"] + ours["generate_seconds"])
    assert ours["share_of_baseline"] == alone["train_seconds"] / ours["train_seconds"]
    assert "generate_seconds" not in alone
    for result in ours, *peers:
        assert 0 < result["first_token_seconds"] < result["generate_seconds"]
        assert ("train_seconds" in result) == (result is ours)


def test_grpo_trains_on_overbrim_and_is_timed_from_its_third_step(bench):
    [ours] = bench("tiny-grpo", 1).values()
    assert [step["warmup"] for step in ours["steps"]] == [True, True, False]
    assert ours["step_seconds"] == ours["steps"][2]["step_seconds"]
    assert 0 < ours["generate_share"] < 1
    assert len(ours["grad_norms"]) == 3
    assert ours["stats"]["device_bytes"] > 0


@pytest.mark.parametrize("name", ["overbrim", "stock", "static-cache"])
def test_the_prefill_and_each_decode_step_are_told_apart(name, monkeypatch):
    """The clock advances by one second for each position that the model embeds."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = BUILDERS[name](replace(TINY, lora_rank=4), torch.device("cpu")).model
    widths, caches, facts = [], set(), {}

    def count(module, args, kwargs):
        widths.append(kwargs["input_ids"].shape[1])
        caches.update(type(each) for each in kwargs.values() if isinstance(each, Cache))

    model.get_base_model().model.register_forward_pre_hook(count, with_kwargs=True)
    monkeypatch.setattr(machine, "time", SimpleNamespace(perf_counter=lambda: float(sum(widths))))
    arguments = generation._generate_arguments(TINY.sampling, TINY.shape.vocabulary)
    timer = generation.StepTimer(model, TINY.sampling, 0, facts.update)
    timer.time_call(model.generate, **arguments)
    timer.end_step(trained=False)
    [step] = facts["steps"]
    assert (step["first_token_seconds"], step["decode_ms_per_token"]) == (16, 1000)
    assert step["generate_seconds"] == 16 + 5
    assert len(set(arguments["attention_mask"].sum(1).tolist())) > 1
    if name != "overbrim":
        assert (caches == {StaticCache}) == (name == "static-cache")


@pytest.mark.parametrize("norm", [0.0, None])
def test_grpo_without_a_finite_gradient_fails(norm):
    steps = [{"warmup": False, "step_seconds": 1.0}]
    ours = {"status": "ok", "steps": steps, "grad_norms": [1.0, norm]}
    report.conclude("overbrim", WORKLOADS["tiny-grpo"], {"overbrim": ours})
    assert ours["status"] == "did not train"
