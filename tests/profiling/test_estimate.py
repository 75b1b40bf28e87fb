import pytest
import torch
import transformers
from torch import nn

import overbrim
from overbrim.profiling.estimate import Estimate


@pytest.mark.parametrize("word", ["recompute", "keep"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "gpt_neox"])
def test_the_estimate_leans_high_of_a_rehearsal(kind, word):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=6, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tokens = torch.zeros(32, 512, dtype=torch.long)
    rehearsed = overbrim.plan(
        model,
        torch.optim.AdamW(model.parameters()),
        overbrim.Config(activations=word, device_memory="900GiB"),
        example_inputs={"input_ids": tokens, "labels": tokens},
    )
    assert 1 < sum(Estimate(model, word, 2).need([tokens])) / rehearsed.activation_bytes < 4


def test_only_tokens_and_feature_vectors_count_as_rows():
    estimate = Estimate(nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16)), "auto", 4)
    tokens = torch.zeros(2, 5, dtype=torch.long)
    ragged = torch.nested.as_nested_tensor(
        [torch.ones(9, 8), torch.ones(7, 8)], layout=torch.jagged
    )
    others = [torch.ones(50, 50).bool(), torch.ones(4, 50, 50), torch.ones(4, 3, 8, 8)]
    others += [ragged, torch.ones(()), torch.ones(3, 0)]
    assert estimate.need([tokens, *others]) == estimate.need([torch.ones(10, 8)]) > (0, 0)
    assert estimate.need(others) == estimate.need([]) == (0, 0)
    assert Estimate(nn.Linear(8, 16), "auto", 4).need([tokens]) == (0, 0)
