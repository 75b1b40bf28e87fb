import pytest
import torch
import transformers
from torch import nn

import overbrim
from overbrim.engine import estimator_for
from overbrim.ops.fused_loss import fuse_losses
from overbrim.ops.sliced_loss import slice_losses
from overbrim.planner.activation_profile import Block, Mode, peak_bytes
from tests.support.quantized import wide_llama, with_lora


def _profile(estimator, inputs, labelled=False):
    return estimator.for_rows(estimator.batch_shape(inputs)[0], labelled=labelled)


@pytest.mark.parametrize("activations", ["recompute", "keep"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "gpt_neox"])
def test_the_estimate_leans_high_of_a_meta_run(kind, activations):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=6, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tokens = torch.zeros(32, 512, dtype=torch.long)
    forecast = overbrim.plan(
        model,
        torch.optim.AdamW(model.parameters()),
        overbrim.Config(activations=activations, device_memory="900GiB", compile=False),
        example_inputs={"input_ids": tokens, "labels": tokens},
    )
    slice_losses(model, activations, 0)
    fuse_losses(model)
    profile = _profile(estimator_for(model, 2), [tokens], labelled=True)
    assert 1 < peak_bytes(profile, [Mode(activations)] * 6) / forecast.activation_bytes < 4


def test_only_tokens_and_feature_vectors_count_as_rows():
    estimator = estimator_for(nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16)), 4)
    tokens = torch.zeros(2, 5, dtype=torch.long)
    ragged = torch.nested.as_nested_tensor(
        [torch.ones(9, 8), torch.ones(7, 8)], layout=torch.jagged
    )
    others = [torch.ones(50, 50).bool(), torch.ones(4, 50, 50), torch.ones(4, 3, 8, 8)]
    others += [ragged, torch.ones(()), torch.ones(3, 0)]
    profile = _profile(estimator, [tokens, *others])
    assert profile == _profile(estimator, [torch.ones(10, 8)])
    assert profile.base_bytes > 0
    assert _profile(estimator, others).base_bytes == _profile(estimator, []).base_bytes == 0
    assert _profile(estimator_for(nn.Linear(8, 16), 4), [tokens]).base_bytes == 0


def test_each_block_saves_twice_its_widths_and_holds_its_input():
    blocks = [nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(3)]
    profile = _profile(estimator_for(nn.Sequential(*blocks), 4), [torch.ones(10, 8)])
    assert profile.blocks == (Block(10 * 2 * 64 * 4, 10 * 8 * 4, 0),) * 3
    assert profile.floor_bytes == 10 * 5 * 64 * 4
    assert profile.base_bytes == profile.floor_bytes + 3 * 10 * 8 * 4


def test_adapters_widen_no_block():
    model, tokens = wide_llama(), torch.zeros(2, 5, dtype=torch.long)
    before = _profile(estimator_for(model, 2), [tokens])
    assert _profile(estimator_for(with_lora(model), 2), [tokens]) == before
