"""Parameters that are views of one another train as in PyTorch."""

import contextlib

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import overbrim
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, on_ranks, prepare
from tests.support.training_cases import device
from tests.support.twins import WIDTH, assert_alike, autocast, batch, layers, train

pytestmark = pytest.mark.any_device


def transposed():
    model = layers().to(device())
    model[2].weight = nn.Parameter(model[0].weight.detach().T)
    return model


def overlapping():
    model, flat = layers().to(device()), torch.randn(WIDTH * 3, WIDTH, device=device()) / 3
    model[0].weight, model[2].weight = nn.Parameter(flat[2:10]), nn.Parameter(flat[6:14])
    model[0].bias = nn.Parameter(flat[7], requires_grad=False)
    return model


def adamw(model):
    """With decay, the order of the two updates matters."""
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(trained, 0.05, eps=0.01, weight_decay=1.0, foreach=False)


def check_views(build, plans, folder):
    def program(model, optimizer):
        train(model, optimizer, steps=2)
        model[2].weight.data.mul_(0.999)
        if hasattr(optimizer, "engine"):
            overbrim.save(folder, model, optimizer)
            train(model, optimizer)
            overbrim.load(folder, model, optimizer)
        train(model, optimizer)
        with autocast():
            return model(batch()).detach()

    for options in plans:
        assert_alike(program, options, build, adamw, tolerance=1e-5)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("build", [transposed, overlapping])
def test_views_train_save_and_resume(ranks, count, build, tmp_path):
    plans = [*PLANS.values(), ALL_ON_DISK] if count == 1 else [PLANS["device-resident"], STREAMED]
    on_ranks(ranks, count, check_views, build, plans, tmp_path)


class OwnStep(torch.optim.SGD):
    """Overbrim runs a ``step`` that it does not know on paged tensors."""

    def step(self):
        return super().step()


def check_frozen_view():
    def build():
        model = transposed()
        model[2].weight.requires_grad_(False)
        return model

    def optimizer_for(model):
        return OwnStep([param for param in model.parameters() if param.requires_grad], 0.05)

    def program(model, optimizer):
        train(model, optimizer, steps=3)
        return model[2].weight.detach().clone()

    for options in (PLANS["device-resident"], STREAMED):
        assert_alike(program, options, build, optimizer_for, tolerance=1e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_a_frozen_view_follows_the_step_of_a_generic_optimizer(ranks, count):
    on_ranks(ranks, count, check_frozen_view)


def test_lazy_views_train_as_eager_ones():
    results = []
    for context in (contextlib.nullcontext, overbrim.lazy_init):
        torch.manual_seed(0)
        with context():
            model = layers()
            model[2].weight = nn.Parameter(model[0].weight.detach().T)
        train(*prepare(model, adamw(model), precision="bf16", **STREAMED))
        assert torch.equal(model[0].weight, model[2].weight.T)
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def check_peft(options):
    def build():
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
        config = hf.LlamaConfig(
            **sizes, num_hidden_layers=2, num_attention_heads=2, tie_word_embeddings=True
        )
        with torch.device(device()):  # A move would untie them.
            adapters = peft.LoraConfig(
                target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True
            )
            return peft.get_peft_model(hf.LlamaForCausalLM(config), adapters).train()

    def program(model, optimizer):
        ids = torch.arange(32, device=device()).view(2, 16)
        for _ in range(3):
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_alike(program, options | {"precision": "fp32"}, build, adamw, tolerance=1e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_pefts_ensure_weight_tying(ranks, count):
    on_ranks(ranks, count, check_peft, STREAMED | {"activations": "recompute"})


class OwnSGD(torch.optim.SGD):
    def step(self):
        super().step()


def test_views_that_would_come_apart_are_refused():
    with pytest.raises(overbrim.Unsupported, match=r"an optimizer from torch.optim"):
        prepare(model := transposed(), OwnSGD(model.parameters(), 0.1))
    with pytest.raises(overbrim.Unsupported, match="neither ignored nor quantized"):
        prepare(model, adamw(model), ignore=["0.weight"])
