import json
import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import overbrim
from benchmarks import plans, step_profile, trainer
from benchmarks.chart import draw
from overbrim.bench import contenders, report
from overbrim.bench.child import Child
from overbrim.bench.measure import measure
from overbrim.bench.prediction import predict
from overbrim.bench.workloads import WORKLOADS
from tests.support.ranks import forking_context

TINY = WORKLOADS["tiny"]
ON_GPU = torch.cuda.is_available()


def test_tiny_trains_like_its_peer_and_reports_every_figure(command):
    outcome = command("bench", "tiny", "--peer", "fsdp2", "--steps", 3, "--json", "out/tiny.json")
    assert outcome.status == 0, outcome.out
    figures = json.loads(Path("out/tiny.json").read_text())
    assert figures["machine"]["versions"]["torch"] == torch.__version__
    ceiling, ours, peer = figures["workloads"]["tiny"]["results"].values()
    for result in ceiling, ours, peer:
        assert result["status"] == "ok"
        assert len(result["lap_seconds"]) == 3
        assert result["step_seconds"] == pytest.approx(sum(result["lap_seconds"]) / 3)
        assert result["tokens_per_second"] * result["step_seconds"] == pytest.approx(2 * 2 * 64)
        assert result["peak_host_bytes"] > 0
        assert result["two_steps_seconds"] > 0
        assert ("peak_gpu_reserved_bytes" in result) == ON_GPU
    assert ours["share_of_baseline"] == ceiling["step_seconds"] / ours["step_seconds"]
    assert ours["losses"] == pytest.approx(peer["losses"], rel=1e-2 if ON_GPU else 1e-5)
    labels = [label.text for label in ElementTree.fromstring(draw([figures]))]
    assert f"{peer['share_of_baseline']:.2f} x the ceiling" in labels
    if not ON_GPU:
        assert ours["stats"]["peak_device_bytes"] <= TINY.cpu_cap_bytes
        assert ours["stats"]["host_parameters"] > 0


def test_plain_pytorch_starts_from_the_ceilings_loss_and_lowers_it():
    ceiling, plain = {}, {}
    measure("ceiling", TINY, 1, 1, ceiling.update)
    measure("pytorch", replace(TINY, recompute=False), 1, 1, plain.update)
    assert plain["losses"][0] == pytest.approx(ceiling["losses"][0], rel=1e-2 if ON_GPU else 1e-6)
    assert plain["losses"][1] < plain["losses"][0]


@pytest.mark.parametrize(
    ("name", "billions", "recomputed"),
    [("fits", 1.1, False), ("small-gpu", 5.1, True), ("overflow", 8, True), ("capacity", 13, True)],
)
def test_workloads_have_their_documented_size(name, billions, recomputed):
    model = contenders.BUILDERS["ceiling"](WORKLOADS[name], torch.device("meta")).model
    assert round(sum(p.numel() for p in model.parameters()) / 1e9, 1) == billions
    assert {layer.gradient_checkpointing for layer in model.model.layers} == {recomputed}
    assert WORKLOADS[f"{name}-32k"].tokens_per_step == 4 * WORKLOADS[name].tokens_per_step


def test_the_largest_workload_is_20b_and_is_predicted_to_fit_in_int8(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    found = predict(WORKLOADS["capacity-int8"])
    assert round(found["parameters"] / 1e9, 1) == 20.3
    assert 8 < (found["device_state_bytes"] + found["host_state_bytes"]) / 20.3e9 < 8.3


def test_a_workload_without_a_baseline_has_no_share():
    workload, ours = replace(TINY, baseline=None, moments="int8"), {"status": "ok"}
    measure("overbrim", workload, 1, 2, ours.update)
    report.conclude("overbrim", workload, {"overbrim": ours})
    assert ours["status"] == "ok" and "share_of_baseline" not in ours
    assert ours["stats"]["device_bytes"] + ours["stats"]["host_bytes"] < 12 * ours["parameters"]


def test_a_failing_contender_is_reported_and_the_next_one_still_runs(command, monkeypatch):
    if not ON_GPU:  # The first test starts real interpreters.
        context = forking_context()
        monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)
    cramped = replace(TINY, cpu_cap_bytes=1000, gpu_cap_bytes=1000)
    monkeypatch.setitem(WORKLOADS, "tiny", cramped)
    outcome = command("bench", "tiny", "--peer", "fsdp2", "--steps", 1, "--json", "tiny.json")
    assert outcome.status == 1
    results = json.loads(Path("tiny.json").read_text())["workloads"]["tiny"]["results"]
    assert results["ceiling"]["status"] == "ok"
    assert results["overbrim"]["status"] == "out of memory"
    assert results["fsdp2"]["status"] == ("out of memory" if ON_GPU else "ok")


def test_a_mixture_reports_its_routing_and_its_adapters(command, monkeypatch):
    if not ON_GPU:
        context = forking_context()
        monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)
    outcome = command("bench", "tiny-moe-lora", "--steps", 1, "--json", "moe.json")
    assert outcome.status == 0, outcome.out
    assert "busiest expert" in outcome.out
    entry = json.loads(Path("moe.json").read_text())["workloads"]["tiny-moe-lora"]
    assert len(entry["routing"]["busiest_expert_loads"]) == 2
    assert [each["trainable_parameters"] for each in entry["results"].values()] == [35840] * 2


def test_a_run_chooses_its_contenders(command, monkeypatch):
    if not ON_GPU:
        context = forking_context()
        monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)
    options = "--skip", "baseline", "--peer", "fsdp2", "--steps", 1, "--json", "figures.json"
    outcome = command("bench", "tiny-lora", "tiny", *options)
    assert outcome.status == 0, outcome.out
    entries = json.loads(Path("figures.json").read_text())["workloads"]
    assert list(entries) == ["tiny-lora", "tiny"]
    for entry in entries.values():
        assert list(entry["results"]) == ["overbrim", "fsdp2"]
        ours, peer = entry["results"].values()
        assert ours["losses"] == pytest.approx(peer["losses"], rel=1e-2 if ON_GPU else 1e-5)
        assert f"{peer['step_seconds'] / ours['step_seconds']:.2f} of fsdp2" in outcome.out
        assert ("least_time" in ours) == ("predicted" in entry) == ON_GPU


def test_a_killed_child_and_a_late_one_are_told_apart():
    others = set(multiprocessing.active_children())
    killed = Child("ceiling", TINY, 1, 1)
    (process,) = set(multiprocessing.active_children()) - others
    os.kill(process.pid, signal.SIGKILL)
    late = Child("ceiling", TINY, 1, 1)
    assert [facts["status"] for facts in late.run(0)] == ["timed out"]
    assert [facts["status"] for facts in killed.run(60)] == ["killed"]
    killed.wait_for_exit()
    late.wait_for_exit()
    assert set(multiprocessing.active_children()) == others


@pytest.mark.parametrize("losses", [[2.0, 2.0], [2.0, 3.0], [2.0, float("nan")]])
def test_a_loss_that_does_not_fall_fails_the_contender(losses, tmp_path):
    ours = {"status": "ok", "lap_seconds": [1.0], "losses": losses}
    results = {"ceiling": {"status": "killed"}, "overbrim": ours}
    report.conclude("overbrim", TINY, results)
    report.write_json(tmp_path / "figures.json", results)
    assert ours["status"] == "loss did not fall"
    assert "share_of_baseline" not in ours


def test_bad_input_is_refused_before_anything_runs(command, monkeypatch):
    command("bench", "tiny", "[/huge]").assert_refused("'[/huge]'", "overflow-32k")
    command("bench", "tiny", "--json", ".").assert_refused("Cannot write --json")
    command("bench", "tiny", "--peer", "unsloth").assert_refused("only adapters")
    command("bench", "tiny-moe-lora", "--peer", "fsdp2").assert_refused("no adapters")
    command("bench", "tiny-lora", "--peer", "fused-ceiling").assert_refused("no adapters")
    command("bench", "tiny-flux-lora", "--peer", "fsdp2").assert_refused("only language models")
    command("bench", "tiny", "--skip", "baseline", "--skip", "overbrim").assert_refused("nothing")
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    command("bench", "tiny-lora", "--peer", "deepspeed").assert_refused("pip install deepspeed")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    command("bench", "tiny-flux-lora").assert_refused("pip install diffusers")
    command("bench", "tiny-generate", "--peer", "fsdp2").assert_refused("does not generate")
    monkeypatch.setitem(sys.modules, "trl", None)
    command("bench", "tiny-grpo").assert_refused("pip install trl")
    monkeypatch.setitem(sys.modules, "unsloth", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    command("bench", "moe-lora").assert_refused("pip install unsloth")
    command("bench", "oss-120b", "--peer", "unsloth").assert_refused("not quantized")
    command("bench", "hybrid", "--peer", "fsdp2-liger").assert_refused("only Llamas")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    command("bench", "overflow").assert_refused("needs a CUDA GPU")
    command("bench", "tiny", "--peer", "deepspeed").assert_refused("GPU for Reflow")
    monkeypatch.setenv("WORLD_SIZE", "2")
    command("bench", "tiny").assert_refused("without torchrun")
    monkeypatch.setitem(sys.modules, "transformers", None)
    command("bench", "tiny").assert_refused("pip install")


def test_the_side_benchmarks_keep_a_workloads_moments(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "tiny", replace(TINY, moments="int8"))
    monkeypatch.setattr(sys, "argv", ["trainer.py", "--workload", "tiny"])
    built = mock.Mock(side_effect=InterruptedError)
    monkeypatch.setattr(overbrim, "prepare", built)
    monkeypatch.setattr(trainer, "Trainer", built)
    with mock.patch.dict(contenders.BUILDERS), pytest.raises(InterruptedError):
        plans.lap_seconds("tiny", "streamed", 1)
    config = built.call_args.args[2]
    assert (config.moments, config.weights) == ("int8", "streamed")
    with pytest.raises(InterruptedError):
        trainer.main()
    assert built.call_args.kwargs["overbrim_config"].moments == "int8"


def test_a_profile_counts_each_moment_once():
    spans = [(3, 12), (0, 2), (4, 5), (1.5, 2.5), (20, 21)]
    assert step_profile.busy_share(spans, 1, 11) == pytest.approx(0.95)
    assert step_profile.busy_share(spans, 13, 19) == 0


def test_the_parts_of_a_profiled_lap_add_up(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["step_profile.py", "tiny", "--parts", "4"])
    step_profile.main()
    rows = capsys.readouterr().out.splitlines()[1:]
    *parts, whole = (int(row.split()[-4].rstrip("%")) for row in rows)
    assert len(parts) == 4 and 0 < whole <= 100
    assert sum(parts) / 4 == pytest.approx(whole, abs=1)
