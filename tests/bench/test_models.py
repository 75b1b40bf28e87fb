"""The bench's mixtures, hybrids and adapters."""

from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from overbrim.bench import contenders, models, unsloth_peer
from overbrim.bench.measure import measure
from overbrim.bench.models import flops_per_step
from overbrim.bench.prediction import predict
from overbrim.bench.routing import measure_routing
from overbrim.bench.workloads import WORKLOADS

SMALL_SIZES = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "head_dim": 16}
SMALL_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL_FIELDS = {
    "qwen3_moe": {"moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 8},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
TOLERANCE = 1e-2 if torch.cuda.is_available() else 1e-5


def shrunk(name, **changes):
    workload = WORKLOADS[name]
    shape = workload.shape.with_fields(**SMALL_SIZES, **SMALL_FIELDS[workload.shape.model_type])
    sizes = {"batch_size": 2, "seq_len": 16, "micro_batches": 1, "host_cap_bytes": None}
    return replace(workload, shape=shape, lr=1e-3, **sizes, **changes)


def run(contender, workload):
    facts = {}
    measure(contender, workload, 1, 2, facts.update)
    return facts


@pytest.mark.parametrize(
    ("name", "billions", "adapter_millions"),
    [
        ("lora", 8.0, 42),
        ("flux-lora", 11.9, 19),
        ("moe", 10.6, None),
        ("moe-lora", 10.6, 214),
        ("moe-qlora-30b", 30.5, 643),
        ("oss-120b", 116.8, 1074),
        ("hybrid", 3.8, None),
    ],
)
def test_workloads_have_their_documented_size(name, billions, adapter_millions):
    with torch.device("meta"):
        model = contenders.trained_model(WORKLOADS[name], torch.device("cuda"))
    adapters = sum(p.numel() for path, p in model.named_parameters() if "lora_" in path)
    assert round((sum(p.numel() for p in model.parameters()) - adapters) / 1e9, 1) == billions
    assert round(adapters / 1e6) == (adapter_millions or 0)


@pytest.mark.any_device
@pytest.mark.parametrize("name", ["moe", "moe-lora-skewed", "oss-120b", "hybrid"])
def test_overbrim_trains_the_same_model_as_plain_pytorch(name):
    workload = shrunk(name, quantize=None)
    plain, ours = run("pytorch", workload), run("overbrim", workload)
    assert ours["losses"] == pytest.approx(plain["losses"], rel=TOLERANCE)
    assert ours["losses"][-1] < ours["losses"][0]
    assert ours["trainable_parameters"] == plain["trainable_parameters"]


@pytest.mark.any_device
@pytest.mark.parametrize("name", ["moe-qlora-30b", "oss-120b"])
def test_a_quantized_workload_rounds_its_base_and_trains(name):
    dense, ours = run("overbrim", shrunk(name, quantize=None)), run("overbrim", shrunk(name))
    assert 0 < abs(ours["losses"][0] - dense["losses"][0]) < 0.05
    assert ours["losses"][-1] < ours["losses"][0]


@pytest.mark.parametrize("name", ["moe", "hybrid"])
def test_a_ceiling_runs_none_of_our_operators(name):
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        measure("ceiling", shrunk(name), 0, 1, lambda facts: None)
    names = {event.name for event in profiler.events()}
    assert "aten::mm" in names
    assert not [each for each in names if each.startswith("overbrim::")]


@pytest.mark.parametrize("name", ["moe-128k", "moe-lora-skewed", "oss-120b", "hybrid"])
def test_the_planner_predicts_each_kind_of_workload(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    workload = WORKLOADS[name]
    found = predict(replace(workload, shape=workload.shape.with_fields(num_hidden_layers=4)))
    assert found["step_seconds"] > 0
    assert 0 < found["peak_device_bytes"] <= (workload.gpu_cap_bytes or 80 << 30)


@pytest.mark.any_device
def test_a_skewed_router_has_popular_experts_and_idle_ones():
    skewed = WORKLOADS["moe-lora-skewed"]
    shape = skewed.shape.with_fields(**SMALL_SIZES, moe_intermediate_size=8)
    shape = shape.with_fields(hidden_size=128, vocab_size=2048)
    skewed = replace(skewed, shape=shape, batch_size=4, seq_len=256)
    uneven, even = measure_routing(skewed), measure_routing(replace(skewed, router_skew=0))
    assert all(3 < load < 7 for load in uneven["busiest_expert_loads"])
    assert all(0.05 < share < 0.3 for share in uneven["idle_expert_shares"])
    assert max(even["busiest_expert_loads"]) < 2.5
    assert even["idle_expert_shares"] == [0, 0]


@pytest.mark.any_device
def test_unsloth_is_given_a_stock_folder_and_the_same_weights_and_adapters(monkeypatch):
    """Stock Transformers and peft stand in for Unsloth, whose pins rule it out of our extras."""

    def from_pretrained(folder, max_seq_length, dtype, load_in_4bit):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True
        )
        assert not any(info.values()) and not load_in_4bit
        return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer

    def get_peft_model(model, use_gradient_checkpointing, **settings):
        return peft.get_peft_model(model, peft.LoraConfig(**settings))

    loader = SimpleNamespace(from_pretrained=from_pretrained, get_peft_model=get_peft_model)
    monkeypatch.setattr(
        unsloth_peer, "import_unsloth", lambda: SimpleNamespace(FastLanguageModel=loader)
    )
    workload = shrunk("moe-lora-skewed")
    theirs, plain = run("unsloth", workload), run("pytorch", workload)
    assert theirs["losses"][0] == pytest.approx(plain["losses"][0], rel=TOLERANCE)
    assert theirs["trainable_parameters"] == plain["trainable_parameters"]


@pytest.mark.any_device
def test_overbrim_trains_flux_as_stock_peft_does():
    workload = WORKLOADS["tiny-flux-lora"]
    stock, ours = run("peft", workload), run("overbrim", workload)
    assert ours["losses"] == pytest.approx(stock["losses"], rel=TOLERANCE)
    assert ours["losses"][-1] < ours["losses"][0]
    assert ours["trainable_parameters"] == stock["trainable_parameters"]
    assert torch.cuda.is_available() or ours["stats"]["plan"]["streamed_parameters"] > 0


def test_flux_trains_without_cudnns_attention(monkeypatch):
    enabled, attend = set(), torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **kwargs):
        enabled.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    measure("peft", WORKLOADS["tiny-flux-lora"], 0, 1, lambda facts: None)
    assert enabled == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_flux_blocks_flops_are_those_that_torch_counts():
    def flops(layers):
        flux = WORKLOADS["flux-lora"]
        shape = flux.shape.with_fields(num_layers=layers, num_single_layers=layers)
        workload, meta = replace(flux, shape=shape), torch.device("meta")
        with meta:
            model = models.stock_model(workload, torch.float32).requires_grad_(False)
        [batch] = models.training_batches(workload, meta, packed=False)
        batch["hidden_states"].requires_grad_()
        with FlopCounterMode(display=False) as counter:
            models.loss_of(model, batch).backward()
        return torch.tensor([counter.get_total_flops(), flops_per_step(workload)])

    counted, ours = (flops(2) - flops(1)).tolist()
    assert ours == pytest.approx(counted, rel=1e-3)


def test_a_llamas_flops_are_its_matmuls_and_causal_attention():
    hidden, mlp, kv_width, layers, vocabulary, tokens = 4096, 14336, 1024, 32, 128256, 1 << 16
    weights = layers * hidden * (2 * hidden + 2 * kv_width + 3 * mlp) + hidden * vocabulary
    scores = layers * hidden * tokens
    assert flops_per_step(WORKLOADS["context-64k"]) == 6 * tokens * (weights + scores)
