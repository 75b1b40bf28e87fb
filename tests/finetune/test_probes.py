"""The probes of which tokens see which."""

import pytest
import torch
from torch import nn

from overbrim.finetune.probes import keeps_records_apart, looks_ahead
from tests.support.architectures import VOCAB, small_model
from tests.support.training import STREAMED, adamw, prepare
from tests.support.training_cases import device


def faint_leak(model):
    """Far below what a comparison of bf16 logits could show."""
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: y + 1e-12 * y.roll(1, 1))


def hashed_neighbours(model):
    model.hashes = nn.Embedding(VOCAB, 32)

    def add(_, args, output):
        return output + model.hashes(nn.functional.pad(args[0], (1, -1)))

    model.model.embed_tokens.register_forward_hook(add)


def zero_convolution(model):
    model.model.layers[0].conv = nn.Conv1d(32, 32, 2)


@pytest.mark.any_device
@pytest.mark.parametrize("change", [None, faint_leak, hashed_neighbours, zero_convolution])
def test_any_leak_is_found_in_bf16_and_no_gradient_is_left(change):
    model = small_model("llama", 2).eval()
    if change is not None:
        change(model)
    prepare(model, adamw(model), precision="bf16", activations="recompute", **STREAMED)
    assert keeps_records_apart(model, device(), VOCAB - 1, 128) == (change is None)
    assert all(param.grad is None for param in model.parameters())


def test_a_model_that_sees_later_tokens_is_found():
    model, cpu = small_model("llama", 2).eval(), torch.device("cpu")
    assert not looks_ahead(model, cpu, VOCAB - 1)
    model.model.layers[1].self_attn.is_causal = False
    assert looks_ahead(model, cpu, VOCAB - 1)


def test_chunked_attention_packs_only_rows_of_one_chunk():
    model, cpu = small_model("llama4_text", 2).eval(), torch.device("cpu")
    size = model.config.attention_chunk_size
    assert [keeps_records_apart(model, cpu, 9, size + more) for more in (0, 1)] == [True, False]
