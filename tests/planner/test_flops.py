import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from overbrim.planner.profile.flops import flops_per_token

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_only_the_routed_experts_count(kind, frozen):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_local_experts=8)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.model.layers.requires_grad_(not frozen)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(8)[None]).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    counted = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    assert 8 * flops_per_token([model]) == counted


def test_only_the_routed_experts_adapters_count():
    config = transformers.AutoConfig.for_model("mixtral", **SIZES, num_local_experts=8)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    frozen = flops_per_token([model])
    lora = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"])
    adapted = flops_per_token([peft.get_peft_model(model, lora)])
    layers, top_k, rank = 2, 2, 4
    assert adapted - frozen == 6 * layers * top_k * rank * (48 + 32)
