import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import overbrim
from overbrim.bench.contenders import BUILDERS, config_for
from overbrim.bench.prediction import predict
from overbrim.bench.report import compare
from overbrim.bench.workloads import WORKLOADS
from overbrim.forecast import machine
from overbrim.ops import fused_loss, sliced_loss
from overbrim.planner.rates import Rates

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
GIB = 1 << 30


def forecast(kind, mask, precision="bf16", **building):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config, **building)
    tokens = torch.zeros_like(mask)
    inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": mask}
    optimizer, config = torch.optim.AdamW(model.parameters()), overbrim.Config(precision=precision)
    return overbrim.plan(model, optimizer, config, example_inputs=inputs)


def test_only_a_batch_with_padding_pays_for_a_mask():
    full = torch.ones(1, 1024, dtype=torch.long)
    padded = full.index_fill(1, torch.tensor([0]), 0)
    extra = forecast("llama", padded).activation_bytes - forecast("llama", full).activation_bytes
    assert extra >= 2 * 1024 * 1024 * 2  # Each layer saves it as a bf16 bias.


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_experts_cost_more_than_a_dense_layer(experts, precision):
    mask = torch.ones(2, 64, dtype=torch.long)
    sparse = forecast("mixtral", mask, precision, experts_implementation=experts)
    assert sparse.activation_bytes > forecast("llama", mask, precision).activation_bytes
    assert sparse.kept_blocks == 2


def predict_unfused(name):
    """Eager layers that checkpoint themselves, and a loss over whole logits."""
    workload = WORKLOADS[name]
    model = BUILDERS["ceiling"](workload, torch.device("meta")).model
    config = config_for(workload, torch.device("cuda"), compile=False)
    tokens = torch.zeros(workload.batch_size, workload.seq_len, dtype=torch.long)
    options = {"example_inputs": {"input_ids": tokens, "labels": tokens}}
    options["micro_batches"] = workload.micro_batches
    with mock.patch.object(fused_loss, "LEAST_LOGITS", 1 << 40):
        return overbrim.plan(model, torch.optim.AdamW(model.parameters()), config, **options)


@pytest.mark.parametrize(
    ("name", "sliced", "activation_gib"),
    [("small-gpu", False, 4.7), ("overflow", False, 14.0), ("overflow", True, 6.57)],
)
def test_the_bench_predicts_the_activations_that_an_h100_held(
    name, sliced, activation_gib, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if not sliced:
        monkeypatch.setattr(sliced_loss, "_SLICE_NUMEL", 1 << 40)
    assert predict_unfused(name).activation_bytes == pytest.approx(activation_gib * GIB, rel=0.03)


# Matrix products, GPU memory, the host's update, the link one way and both ways, and a step.
H100_RUNS = {
    "fits": (746e12, 2.97e12, 81e9, 45e9, 38e9, 0.332),
    "small-gpu-32k": (715e12, 2.97e12, 65e9, 37e9, 33e9, 4.026),
}


@pytest.mark.parametrize("name", H100_RUNS)
def test_the_bench_predicts_the_steps_that_an_h100_took(name, monkeypatch):
    flops, memory, update, link, duplex, step_seconds = H100_RUNS[name]
    measured = Rates(
        half_flops_per_second=flops,
        device_bytes_per_second=memory,
        host_update_bytes_per_second=update,
        link_bytes_per_second=link,
        duplex_bytes_per_second=duplex,
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine, "Rates", lambda: measured)
    assert predict_unfused(name).step_seconds == pytest.approx(step_seconds, rel=0.1)


@pytest.mark.parametrize("name", ["fits", "small-gpu", "overflow", "overflow-128k", "capacity-32k"])
def test_the_bench_predicts_the_compiled_runs_of_an_h100(name, monkeypatch):
    file = "fits-and-packed" if name == "fits" else "training"
    figures = json.loads((Path(__file__).parents[2] / f"docs/figures/{file}.json").read_text())
    run = figures["workloads"][name]
    rates = figures["machine"].get("rates") or run["predicted"]["rates"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine, "Rates", lambda: Rates(**rates))
    found, measured = predict(WORKLOADS[name]), run["results"]["overbrim"]
    assert found["step_seconds"] == pytest.approx(measured["step_seconds"], rel=0.1)
    assert found["peak_host_bytes"] == pytest.approx(measured["peak_host_bytes"], rel=0.1)
    device_bytes = measured["peak_gpu_allocated_bytes"]
    assert found["peak_device_bytes"] == pytest.approx(device_bytes, rel=0.1)


def test_layers_that_checkpoint_themselves_are_offloaded_only_on_request():
    model = BUILDERS["ceiling"](WORKLOADS["tiny"], torch.device("meta")).model
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.zeros(4, 64, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": tokens}
    left, offloaded = (
        overbrim.plan(
            model, optimizer, overbrim.Config(activations=activations), example_inputs=inputs
        )
        for activations in ("auto", "offload")
    )
    assert (left.offloaded_blocks, offloaded.offloaded_blocks) == (0, 4)
    assert offloaded.peak_host_bytes - left.peak_host_bytes == 4 * tokens.numel() * 128 * 2


def test_the_bench_sets_predictions_beside_measurements():
    predicted = {"status": "ok", **predict(WORKLOADS["tiny"])}
    measured = {"status": "ok", "step_seconds": 2 * predicted["step_seconds"]}
    assert "-50.0%" in compare(predicted, measured)
    assert predicted["relative_errors"] == {"step_seconds": -0.5}
    assert "measured" not in compare(predicted, {"status": "killed"})
    assert "No room." in compare({"status": "failed", "error": "No room."}, measured)
