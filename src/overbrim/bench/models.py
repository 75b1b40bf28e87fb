"""A workload's model with random weights, its adapters, its batches, its loss and its FLOPs."""

from __future__ import annotations

import math
import random
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from overbrim.bench import flux
from overbrim.bench.workloads import Workload
from overbrim.planner.profile.flops import flops_per_token

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_MLP = ["gate_proj", "up_proj", "down_proj"]
_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
_FIRST_WORD = 3  # Padding, the unknown word and the end token come before it.
Batch = dict[str, Tensor]


def working_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def stock_model(workload: Workload, dtype: torch.dtype) -> Any:
    """Build the model, with its library's default attention and experts."""
    shape = workload.shape
    if shape.is_flux:
        return flux.build_model(workload, dtype)
    config = AutoConfig.for_model(
        shape.model_type, **shape.fields, tie_word_embeddings=False, use_cache=False
    )
    config.max_position_embeddings = max(config.max_position_embeddings, workload.seq_len)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if workload.router_skew is not None:
        _skew_routing(model, workload.router_skew)
    return model.train()


def recomputing_model(workload: Workload, dtype: torch.dtype) -> Any:
    """Build the model, with Transformers' checkpointing of each block if the workload asks."""
    model = stock_model(workload, dtype)
    if workload.recompute:
        # transformers renamed this method, and newer releases warn about the old name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model


@torch.no_grad()
def _skew_routing(model: Any, skew: float) -> None:
    """Scale the weights so that each token picks its own experts, and some experts are popular.

    With the stock initialization, attention's average swamps the small embeddings, and a
    sequence's tokens pick nearly the same experts. Larger embeddings and a smaller output
    projection prevent that. Each row of a router then gets a log-normal scale: a larger row has
    more widely spread scores, so it reaches the top k more often.
    """
    layers = model.model.layers
    model.get_input_embeddings().weight.div_(model.config.initializer_range)
    for layer in layers:
        layer.self_attn.o_proj.weight.div_(math.sqrt(2 * len(layers)))
        [router] = (part.weight for part in layer.mlp.children() if part is not layer.mlp.experts)
        router.mul_(torch.randn(len(router), 1).mul_(skew).exp_())


def lora_settings(workload: Workload) -> dict[str, Any]:
    """Return the arguments of ``peft.LoraConfig``: attention, and the MLP or the experts."""
    assert workload.lora_rank is not None
    settings = {"r": workload.lora_rank, "lora_alpha": 2 * workload.lora_rank}
    if workload.shape.is_flux:
        return settings | {"target_modules": [*flux.ATTENTION]}
    if workload.shape.has_experts:
        return settings | {"target_modules": [*_ATTENTION], "target_parameters": [*_EXPERTS]}
    return settings | {"target_modules": _ATTENTION + _MLP}


def with_adapters(model: Any, workload: Workload) -> nn.Module:
    """Add the workload's adapters, if it has any."""
    if workload.lora_rank is None:
        return model
    import peft

    if not workload.shape.is_flux:  # As peft's recipe does, so all blocks do the same work.
        model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(**lora_settings(workload)))


def random_tokens(workload: Workload) -> Tensor:
    """Return a step's tokens on the CPU, by micro-batch, row and position."""
    size = workload.micro_batches, workload.batch_size, workload.seq_len
    generator = torch.Generator().manual_seed(0)
    return torch.randint(workload.shape.vocabulary, size, generator=generator)


def training_batches(workload: Workload, device: torch.device, packed: bool) -> list[Batch]:
    """Every step sees the same batches, so the loss must fall though they are random."""
    if workload.shape.is_flux:
        batches = flux.random_batches(workload, working_dtype(device))
        return [{name: value.to(device) for name, value in each.items()} for each in batches]
    tokens = random_tokens(workload).to(device)
    extra = {}
    if packed and workload.record_len:
        places = torch.arange(workload.seq_len, device=device) % workload.record_len
        extra["position_ids"] = places.repeat(workload.batch_size, 1)
    return [{"input_ids": each, "labels": each, **extra} for each in tokens]


def example_inputs(workload: Workload) -> Batch:
    """Return a micro-batch for the planner. Packed sequences cost as much as rows."""
    if workload.shape.is_flux:
        return flux.model_inputs(flux.random_batches(workload, torch.bfloat16)[0])
    tokens = random_tokens(workload)[0].view(-1, workload.record_len or workload.seq_len)
    return {"input_ids": tokens, "labels": tokens}


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss if "labels" in batch else flux.loss(model, batch)


def flops_per_step(workload: Workload) -> float:
    """Count the FLOPs of a step's matmuls and attention, with no recomputation."""
    if workload.shape.is_flux:
        return workload.tokens_per_step * flux.flops_per_token(workload)
    with torch.device("meta"):
        model = with_adapters(stock_model(workload, torch.float32), workload)
    length = workload.record_len or workload.seq_len
    return workload.tokens_per_step * flops_per_token([model], length)


def random_prompts(vocabulary: int, count: int, shortest: int, longest: int) -> list[list[int]]:
    """Return prompts of random lengths, without padding or end tokens. The first is the longest."""
    chance = random.Random(0)
    lengths = [longest, *(chance.randint(shortest, longest) for _ in range(count - 1))]
    return [chance.choices(range(_FIRST_WORD, vocabulary), k=length) for length in lengths]


def word_tokenizer(vocabulary: int) -> Any:
    """Return a tokenizer whose words are w0, w1 and so on."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocabulary)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")
