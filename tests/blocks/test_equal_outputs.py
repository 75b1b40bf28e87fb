"""Equal weights and inputs give equal bits: with or without gradients, and in a frozen copy."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import overbrim
from overbrim.platform.torch_private import compiler
from tests.blocks.test_long_batches import small_tiles
from tests.support import models
from tests.support.metered import on_cpu, small_gpu
from tests.support.small_sizes import counting_graphs
from tests.support.training import STREAMED, adamw, prepare
from tests.support.training_cases import device

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("error:.*cannot be compiled")]


def assert_all_equal(policy, reference, ids):
    def logits(model):
        return model(input_ids=ids, use_cache=False).logits.detach()

    with torch.no_grad():
        old, frozen = logits(policy), logits(reference.eval())
    new = logits(policy)
    assert torch.equal(old, new) and torch.equal(frozen, new)


def test_a_compiled_policy_agrees_with_itself_and_its_reference():
    torch.manual_seed(0)
    policy = models.llama(hidden_size=64, initializer_range=0.2)
    reference = prepare(copy.deepcopy(policy), precision="bf16", compile=True)[0]
    prepare(policy, adamw(policy), precision="bf16", compile=True, **STREAMED)
    with counting_graphs(generate_code=True) as graphs:
        assert_all_equal(policy, reference, models.tokens(torch.Generator().manual_seed(0), 32))
    assert len(graphs) == 3


def test_a_tiled_policy_agrees_with_itself_and_its_reference():
    torch.manual_seed(0)
    options = {"precision": "bf16", "compile": True, "activations": "recompute"}
    policy = models.llama(initializer_range=0.2)
    reference = prepare(copy.deepcopy(policy), **options)[0]
    prepare(policy, adamw(policy), **options)
    with small_tiles() as parts, counting_graphs() as graphs:
        assert_all_equal(policy, reference, models.tokens(torch.Generator().manual_seed(0), 13))
    assert not graphs and set(parts) >= {m.model.layers[0].mlp for m in (policy, reference)}


@on_cpu
@pytest.mark.parametrize(("length", "tiled"), [(64, False), (1024, True)])
def test_under_auto_the_three_calls_are_tiled_alike(length, tiled):
    policy, seen = models.llama(), []
    ids = torch.randint(models.VOCAB, (1, length))
    with small_gpu(1 << 20), small_tiles(16, always=False) as parts:
        config = overbrim.Config(device_memory=1 << 20)
        reference = overbrim.prepare(copy.deepcopy(policy), None, config)[0]
        overbrim.prepare(policy, adamw(policy), config)
        for model, with_grad in (reference, False), (policy, False), (policy, True):
            parts.clear()
            with torch.set_grad_enabled(with_grad):
                model(input_ids=ids, labels=ids, use_cache=False)
            seen.append(bool(parts))
    assert seen == [tiled] * 3


def test_the_order_of_a_sum_does_not_show_in_compiled_code():
    def statistics(x):
        normed = nn.functional.layer_norm(x, x.shape[-1:])
        return x.square().mean(-1), x.sum(-1), *torch.var_mean(x, -1), normed.amax(-1)

    torch.manual_seed(0)
    x = torch.randn(64, 1000, device=device()) + 3
    compiled = torch.compile(statistics, backend=compiler.inductor, fullgraph=True)
    torch.testing.assert_close(compiled(x), statistics(x))
    torch.testing.assert_close(compiled(x.flip(-1)), compiled(x), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gpt_neox", "lora"])
def test_layers_of_real_widths_under_default_settings(kind):
    """Only a GPU's wide reductions are tuned by timing, and split in ways that vary."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 32, "vocab_size": models.VOCAB, "pad_token_id": 0}
    sizes |= {"num_key_value_heads": 8, "attn_logit_softcapping": None}
    with device():
        config = hf.AutoConfig.for_model(kind.replace("lora", "llama"), **sizes)
        policy = hf.AutoModelForCausalLM.from_config(config).bfloat16()
    reference = prepare(copy.deepcopy(policy), precision="bf16")[0]
    if kind == "lora":  # A new adapter adds zero.
        policy = peft.get_peft_model(policy, peft.LoraConfig(target_modules="all-linear"))
    prepare(policy, adamw(policy), precision="bf16", **STREAMED)
    with counting_graphs(generate_code=True) as graphs:
        reference(torch.ones(3, 1000, dtype=torch.long), use_cache=False)  # Its shapes now vary.
        assert_all_equal(policy, reference, torch.randint(models.VOCAB, (2, 2048)))
    assert len(graphs) >= 4
