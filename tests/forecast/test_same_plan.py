"""``overbrim.plan`` and real training choose the same plan, on a pretend GPU of a named card."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers as hf

import overbrim
from overbrim.forecast import machine
from overbrim.planner.rates import Rates
from overbrim.platform import gpu_models, resources
from tests.support.metered import on_cpu, small_gpu
from tests.support.training import adamw

SIZES = {"num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 64}
SIZES |= {"num_key_value_heads": 4, "use_cache": False}
CHOICES = "kept_blocks", "recomputed_blocks", "offloaded_blocks"
CHOICES += "host_parameters", "streamed_parameters", "disk_parameters"


def dense():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, hidden_size=384, intermediate_size=1024))


def experts():
    routing = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 128}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **routing, hidden_size=512))


def plans(build, card, capacity):
    """Return what the forecast chose, and what training chose after its first step."""
    torch.manual_seed(0)
    model, ids = build(), torch.randint(SIZES["vocab_size"], (2, 128))
    optimizer, batch = adamw(model), {"input_ids": ids, "labels": ids}
    config = overbrim.Config(
        device_memory=capacity, host_memory="1GiB", precision="fp32", compile=False
    )
    sixteen_cores = resources.CpuLimits(frozenset(range(16)), {})  # as a forecast assumes
    with (
        small_gpu(capacity) as allocator,
        mock.patch.object(gpu_models, "model_at", lambda where: gpu_models.find_gpu_model(card)),
        mock.patch.object(resources, "cpu_limits", lambda: sixteen_cores),
    ):
        forecast = overbrim.plan(model, optimizer, config, example_inputs=batch, micro_batches=2)
        overbrim.prepare(model, optimizer, config)
        for _ in range(2):
            with allocator:
                model(**batch).loss.backward()
        optimizer.step()
    chosen = forecast, overbrim.stats(model).plan
    return [{name: getattr(plan, name) for name in CHOICES} for plan in chosen]


A_CHUNK_APART = pytest.mark.xfail(
    reason="the two peaks of activations differ by up to 6%", raises=AssertionError, strict=True
)


@on_cpu
@pytest.mark.parametrize(
    ("build", "capacity"),
    [
        (dense, 116 << 20),
        (experts, 164 << 20),
        pytest.param(experts, 166 << 20, marks=A_CHUNK_APART),
    ],
)
def test_the_forecast_and_training_choose_the_same_plan_for_each_card(build, capacity):
    (fast, trained_fast), (slow, trained_slow) = (
        plans(build, card, capacity) for card in ("H100", "L4")
    )
    assert (trained_fast, trained_slow) == (fast, slow)
    # Over the L4's slower PCIe it pays to sum gradients on the device, in the place of some state.
    assert 0 < fast["host_parameters"] < slow["host_parameters"]


@on_cpu
def test_measured_rates_change_a_forecasts_time_but_not_its_plan(monkeypatch):
    with torch.device("meta"):
        model = dense()
    ids = torch.zeros(2, 128, dtype=torch.long)
    config = overbrim.Config(device_memory=116 << 20, host_memory="1GiB", precision="fp32")
    options = {"example_inputs": {"input_ids": ids, "labels": ids}, "micro_batches": 2}
    monkeypatch.setattr("overbrim.planner.step._MARGIN_BYTES", 1 << 20)

    def on_a_gpu(model, config, ranks, gpu):
        with (
            mock.patch.multiple(torch.cuda, current_device=lambda: 0, device_count=lambda: 1),
            mock.patch.object(torch.cuda, "is_available", lambda: True),
            mock.patch.object(torch.cuda, "get_device_name", lambda where: "H100"),
            mock.patch.object(torch.cuda, "is_bf16_supported", lambda **_: True),
            mock.patch.object(gpu_models, "model_at", lambda where: gpu_models.H100),
            mock.patch.object(resources, "shares_host_memory", lambda where: False),
            mock.patch.multiple(resources, free_gpu_bytes=lambda _: 0, usable_cores=lambda: 16),
        ):
            return machine.find_machine(model, config, ranks, gpu)

    forecasts = [overbrim.plan(model, adamw(model), config, **options)]
    monkeypatch.setattr("overbrim.forecast.predict.find_machine", on_a_gpu)
    for rates in Rates(), Rates(link_bytes_per_second=4e9, duplex_bytes_per_second=3e9):
        monkeypatch.setattr(machine, "measure_rates", lambda where, rates=rates: rates)
        forecasts.append(overbrim.plan(model, adamw(model), config, **options))
    assumed, usual, slow = forecasts
    assert usual.rates_measured and usual.step_seconds == pytest.approx(assumed.step_seconds)
    assert slow.step_seconds > 1.5 * usual.step_seconds
    assert replace(slow, step_seconds=usual.step_seconds) == usual
