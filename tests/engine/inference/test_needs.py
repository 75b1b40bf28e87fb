"""What is read from a config, and from the arguments of ``generate``."""

import pytest
import torch
import transformers as hf

from overbrim.engine.inference.needs import CacheShape, Sampling
from tests.support.architectures import small_model
from tests.support.models import MODELS, llama


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_the_estimates_bound_the_real_cache(kind):
    model = small_model(kind)
    output = model(torch.zeros(2, 200, dtype=torch.int64), use_cache=True)
    layers = output.get("cache", output.get("past_key_values")).layers
    tensors = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
    real_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    shape = CacheShape.of(model.config, 4, 4)
    assert 0 < shape.least_bytes(2, 200) <= 1.01 * real_bytes <= shape.most_bytes(2, 200)


def test_arguments_come_before_the_given_config_and_the_models():
    model, ids = llama(), torch.zeros(3, 7, dtype=torch.int64)
    model.generation_config.max_length = 30
    given = hf.GenerationConfig(max_new_tokens=9, num_beams=2)
    calls = [
        Sampling.of(model, (ids,), {}),
        Sampling.of(model, (ids, given), {}),
        Sampling.of(model, (), {"input_ids": ids, "generation_config": given, "max_new_tokens": 4}),
    ]
    sizes = [(call.rows, call.prompt_length, call.new_tokens) for call in calls]
    assert sizes == [(3, 7, 23), (6, 7, 9), (6, 7, 4)]


def test_sound_is_not_counted_as_tokens():
    call = Sampling.of(MODELS["whisper"].build(), (torch.zeros(2, 32000),), {})
    assert (call.rows, call.prompt_length, call.has_media) == (2, 1, True)
