"""Small mixtures of experts, with adapters on their stacks."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import peft
import torch
import transformers as hf

from overbrim.ops.experts import layers
from overbrim.ops.experts.forward import RoutedForward
from tests.support.models import VOCAB, language_loss
from tests.support.quantized import rounded
from tests.support.training_cases import Case

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# A stack of the models below is then a chunk of its own, in several pieces.
IN_PIECES = {"chunk_size": 1024}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": VOCAB, "use_cache": False}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def qwen(**changes):
    experts = {"moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**_SIZES | experts | changes))


def gpt_oss():
    """Its stacks are transposed, and have biases."""
    experts = {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    model = hf.GptOssForCausalLM(hf.GptOssConfig(**_SIZES | experts, sliding_window=4))
    for name, param in model.named_parameters():
        if name.endswith("_proj_bias"):
            torch.nn.init.normal_(param, std=0.02)
    return model


def lora_config(**options):
    """The adapters start at random, so that every one has a gradient in the first step."""
    targets = {"target_modules": ["q_proj"], "target_parameters": STACKS}
    return peft.LoraConfig(
        **{"r": 2, "lora_alpha": 3, "init_lora_weights": False} | targets | options
    )


def adapted(build=qwen, **options):
    return peft.get_peft_model(build(), lora_config(**options))


def with_rounded_base(build, kind):
    """Round what ``Config.quantize`` rounds in the models above."""
    model = build()
    for name, param in model.named_parameters():
        is_matrix = name.endswith(("_proj", "_proj.weight", "base_layer.weight"))
        if is_matrix and not param.requires_grad:
            param.data = rounded(param, kind)
    return model


def case(build, *args, **kwargs):
    return Case("", "", partial(build, *args, **kwargs), language_loss)


def stacks_of(model):
    return [stack for layer in layers.layers_among(model.modules()) for stack in layer.stacks()]


@contextmanager
def routed_calls():
    """Yield a list that grows with each eager call of ``RoutedForward``."""
    calls, real = [], RoutedForward.run
    with mock.patch.object(RoutedForward, "run", lambda *a: calls.append(1) or real(*a)):
        yield calls
