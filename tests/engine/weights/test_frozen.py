"""Frozen weights keep the values that they came with, and are used as autocast would use them."""

import copy

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import overbrim
from tests.support.architectures import small_model
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, adamw, on_ranks, prepare
from tests.support.training_cases import device
from tests.support.twins import WIDTH, assert_alike, autocast, batch, layers, sgd, train

pytestmark = pytest.mark.any_device
EXACTLY = {"rtol": 0, "atol": 0, "check_device": False}


def half_frozen(seed=0):
    torch.manual_seed(seed)
    (model := layers())[0].requires_grad_(False)
    return model


def check_values_are_kept(precision, folder):
    for number, options in enumerate([*PLANS.values(), ALL_ON_DISK]):
        model, other, path = half_frozen(), half_frozen(1), folder / str(number)
        expected = copy.deepcopy(model[0].state_dict())
        _, optimizer = prepare(model, sgd(model), precision=precision, **options)
        optimizer.backward(model(batch()).float().mean() / 1024)
        optimizer.step()
        torch.testing.assert_close(dict(model[0].named_parameters()), expected, **EXACTLY)
        model[0].weight.data.mul_(1 - 1e-4), expected["weight"].mul_(1 - 1e-4)
        overbrim.export(path / "exported", model)
        exported = load_file(path / "exported/model.safetensors")
        torch.testing.assert_close(exported["0.weight"], expected["weight"], **EXACTLY)
        overbrim.save(path / "saved", model, optimizer)
        other.bfloat16().float()  # It needs no room for exact values until it loads some.
        overbrim.load(path / "saved", *prepare(other, sgd(other), precision=precision, **options))
        torch.testing.assert_close(other[0].state_dict(), expected, **EXACTLY)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_through_reading_editing_saving_and_export(ranks, count, precision, tmp_path):
    on_ranks(ranks, count, check_values_are_kept, precision, tmp_path)


def check_unfreezing():
    def program(model, optimizer):
        train(model, optimizer)
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
        train(model, optimizer, steps=2)

    for options in (PLANS["device-resident"], STREAMED):
        assert_alike(program, options, half_frozen)


@pytest.mark.parametrize("count", [1, 2])
def test_an_unfrozen_weight_starts_from_its_exact_values(ranks, count):
    on_ranks(ranks, count, check_unfreezing)


@pytest.mark.parametrize("lazily", [False, True])
def test_values_that_are_exact_in_bf16_cost_nothing(lazily, tmp_path):
    config = hf.LlamaConfig(
        vocab_size=4096, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=2,
    )  # fmt: skip
    source = hf.LlamaForCausalLM(config).bfloat16()
    source.save_pretrained(tmp_path)
    load = overbrim.from_pretrained if lazily else hf.LlamaForCausalLM.from_pretrained
    costs = []
    for dtype in (torch.bfloat16, torch.float32):
        model = load(tmp_path, dtype=dtype).requires_grad_(False)
        prepare(model, precision="bf16")
        overbrim.save(tmp_path / str(dtype), model)
        files = (tmp_path / str(dtype)).rglob("*.safetensors")
        costs.append((overbrim.stats(model), sum(file.stat().st_size for file in files)))
        assert model.dtype == dtype
        assert torch.equal(model.lm_head.weight.cpu(), source.lm_head.weight.to(dtype))
    assert costs[0] == costs[1]


def test_the_plan_counts_the_exact_values():
    with pytest.raises(overbrim.DoesNotFit, match="raise host_memory"):
        prepare(model := half_frozen(), precision="bf16", host_memory=100)
    torch.testing.assert_close(model.state_dict(), half_frozen().state_dict(), **EXACTLY)


class Fourier(nn.Module):
    def __init__(self, frequencies):
        super().__init__()
        self.frequencies = nn.Parameter(frequencies, requires_grad=False)

    def forward(self, x):
        return (2 * torch.pi * self.frequencies * x[:, :1]).sin()


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.randn(4, WIDTH) * 100)

    def forward(self, x):
        return self.table(torch.arange(4, device=x.device)).sin()


FEATURES = {
    "random": lambda: Fourier(torch.randn(WIDTH) * 16),
    "exact in bf16": lambda: Fourier(2.0 ** torch.arange(WIDTH)),
    "matrix": lambda: Fourier(torch.randn(4, WIDTH) * 16),
    "table": Table,
}


@pytest.mark.parametrize("kind", FEATURES)
def test_what_autocast_would_use_in_fp32_is_used_in_fp32(kind):
    def program(model, optimizer):
        train(model, optimizer, steps=2)
        return model[0](batch())

    assert_alike(program, STREAMED, lambda: nn.Sequential(FEATURES[kind](), layers()))


def test_an_ignored_layer_keeps_its_dtype_and_multiplies_as_under_autocast():
    def program(model, optimizer):
        train(model, optimizer, steps=2)
        with autocast(not hasattr(optimizer, "engine")):
            return model(batch()).detach()

    assert_alike(program, {"ignore": ["0.weight", "2.weight", "2.bias"]})


class Rotated(nn.Module):
    """Its queries come out in fp32 and its values in bf16, which attention refuses."""

    def __init__(self):
        super().__init__()
        self.angles, self.value = FEATURES["random"](), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query = self.angles(x)[None]
        return nn.functional.scaled_dot_product_attention(query, query, self.value(x)[None])


def test_a_program_without_autocast_may_mix_them_with_bf16():
    model = Rotated().to(device())
    with autocast():
        expected = model(batch())
    prepare(model, sgd(model), precision="bf16")
    torch.testing.assert_close(model(batch()), expected)


def test_code_that_refuses_autocasts_mixtures_still_runs_and_recomputes():
    model, ids = small_model("xmod").eval().requires_grad_(False), torch.arange(16)[None]
    expected = model(ids, labels=ids).loss
    model.roberta.encoder.layer[0].attention.self.requires_grad_(True)
    prepare(model, sgd(model), precision="bf16", activations="recompute")
    (loss := model(ids, labels=ids, use_cache=False).loss).backward()
    torch.testing.assert_close(loss.cpu(), expected, rtol=0.01, atol=0)


def test_after_an_fp32_embedding_exact_vectors_are_used_in_fp32_too():
    """Doge fills a product with such a vector, which starts as zeros, with the stream's minimum."""
    model = small_model("doge").to(device()).eval().requires_grad_(False)
    ids = torch.arange(16, device=device())[None]
    with autocast():
        expected = model(ids).logits
    prepare(model, precision="bf16")
    torch.testing.assert_close(model(ids).logits, expected)


@pytest.mark.parametrize("activations", ["keep", "recompute"])
@pytest.mark.parametrize("kind", ["gpt2", "qwen3"])
def test_lora_on_an_fp32_base_gives_autocasts_result(kind, activations):
    torch.manual_seed(0)
    base, ids = small_model(kind).eval(), torch.arange(16, device=device())[None]
    for param in base.parameters():
        param.data.add_(torch.randn_like(param), alpha=0.01)
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, adapters).to(device())
    plain = copy.deepcopy(model)
    prepare(model, adamw(model), precision="bf16", activations=activations, **STREAMED)
    with autocast():
        expected = plain(ids, labels=ids).loss
    found = model(ids, labels=ids).loss
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    for loss in (found, expected):
        loss.backward()
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        for each in (model, plain)
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **EXACTLY)
