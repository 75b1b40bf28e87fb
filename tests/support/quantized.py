"""Quantization worked out the slow way, and small models with adapters to try it on."""

import re
from dataclasses import replace
from functools import partial

import peft
import torch
import transformers as hf
from bitsandbytes.functional import get_4bit_type

from tests.support.models import MODELS, VOCAB, language_loss
from tests.support.training_cases import Case

KINDS = ("nf4", "int8", "fp8")
# The matrices of the blocks in these models. A router is not among them.
MATRICES = re.compile(r"\.(layers|h)\.\d+\.(?!.*(lora_|norm|ln_|bias|mlp\.gate\.))")


def levels(kind):
    """Return the values that a code can stand for."""
    if kind == "nf4":
        return get_4bit_type("nf4", device="cpu")
    if kind == "int8":
        return torch.arange(-127.0, 128.0)
    every = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float()
    return every[every.isfinite()]


def rounded(weight, kind):
    """Give each weight the nearest level, scaled by the largest of its run of 64."""
    flat, table = weight.detach().cpu().float().flatten(), levels(kind)
    runs = torch.cat([flat, torch.zeros(-len(flat) % 64)]).view(-1, 64, 1)
    choices = table * (runs.abs().amax(1) * (1 / table.max()))
    nearest = choices.gather(1, (runs - choices[:, None]).abs().argmin(2))
    return nearest.flatten()[: len(flat)].view(weight.shape).to(weight)


def round_matrices(model, kind):
    for name, param in model.named_parameters():
        if MATRICES.search(name):
            param.data = rounded(param, kind)
    return model


def with_lora(model, **options):
    """The adapters start at random, so that every one has a gradient in the first step."""
    targets = ["c_attn", "c_fc"] if isinstance(model, hf.GPT2LMHeadModel) else ".*\\.[qvo]_proj"
    options = {"target_modules": targets, "init_lora_weights": False} | options
    transposed = isinstance(model, hf.GPT2LMHeadModel)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=transposed, **options))


def wide_llama(**changes):
    """Its rows are whole runs of 64, as those of real models are."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCAB}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | heads | changes))


def odd_llama():
    """No matrix is a whole number of runs."""
    return wide_llama(hidden_size=12, intermediate_size=23, use_cache=False)


BASES = {"odd": odd_llama, "wide": wide_llama}
BASES |= {name: MODELS[name].build for name in ("llama_recomputed", "gpt2", "mixtral")}
BASES["experts"] = BASES["mixtral"]
# peft adapts these by a parametrization, which it adds and removes in every forward.
_OPTIONS = {"experts": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}}


def _adapted(name, kind=None):
    # peft's default alpha is 4 r here. The adapters would then swamp the quantized weights, and
    # plain PyTorch's own gradient norm would differ by 3e-5 between kinds of CPU.
    model = with_lora(BASES[name](), lora_alpha=2, **_OPTIONS.get(name, {}))
    return model if kind is None else round_matrices(model, kind)


def cases(name, kind):
    """Return a case for Overbrim to quantize, and the same on weights that are rounded already."""
    ours = Case(name, "", partial(_adapted, name), language_loss)
    return ours, replace(ours, build=partial(_adapted, name, kind))
