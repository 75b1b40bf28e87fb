"""Replayed decode steps against stock ``generate``. A CPU replays recorded operators."""

import copy
import functools
import logging
import sys
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import overbrim
from tests.support import mixtures, quantized
from tests.support.architectures import small_model
from tests.support.graphs import replayer_of, replaying
from tests.support.models import gpt2, llama
from tests.support.sampling import (
    assert_samples_alike,
    prompts,
    sample,
    sharpened,
    step_both,
    twins,
)
from tests.support.training import on_ranks, place, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device


@pytest.fixture(autouse=True)
def _replaying():
    with replaying():
        yield


def with_lora(**options):
    return quantized.with_lora(llama(), **options)


def sliding(kind):
    model = small_model(kind)
    model.config.sliding_window = 4
    return model


BUILDS = {
    "llama": llama,
    "gpt2": gpt2,
    "lora": with_lora,
    "experts": mixtures.qwen,
    "adapted experts": mixtures.adapted,
    "sinks and windows": mixtures.gpt_oss,
    "window": functools.partial(sliding, "mistral"),
    "shared keys": functools.partial(sliding, "gemma4_text"),
}


def counts(model):
    return replayer_of(model).captures, replayer_of(model).replays


def replays_through_training(name, **options):
    with replaying():
        ours, theirs = twins(BUILDS[name], **options)
        for step, length in enumerate((5, 3, 8)):
            # Ranks stop at different times.
            assert_samples_alike(ours[0], theirs[0], length, new=6 + place()[0], do_sample=step > 0)
            step_both(ours, theirs, step)
        assert counts(ours[0]) == (1, 3 * (5 + place()[0]))


@pytest.mark.parametrize("name", BUILDS)
def test_one_graph_serves_new_lengths_and_new_weights(name):
    replays_through_training(name)


@pytest.mark.parametrize("count", [1, 2])
def test_state_on_the_host_and_recomputation(ranks, count):
    on_ranks(ranks, count, replays_through_training, "llama", state="host", activations="recompute")


def test_the_cache_grows_past_its_buffers_and_is_returned_whole(monkeypatch):
    monkeypatch.setattr("overbrim.ops.decoding.cache_buffers.SPARE_TOKENS", 3)
    (model, _), (plain, _) = twins(functools.partial(sliding, "gemma3_text"))
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "return_dict_in_generate": True}
    ours, theirs = (each.generate(**prompts(), **settings) for each in (model, plain))
    name = "cache" if "cache" in ours else "past_key_values"
    held = [
        [(x.keys, x.values, x.get_seq_length()) for x in o[name].layers] for o in (ours, theirs)
    ]
    torch.testing.assert_close(*held, rtol=1e-4, atol=1e-4)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert counts(model) == (1, 11)

    more = torch.cat([ours.sequences, ours.sequences[:, :2]], 1)
    mask = torch.ones_like(more)
    mask[0, :2] = 0
    again = [
        each.generate(more, attention_mask=mask, max_new_tokens=5, **{name: output[name]})
        for each, output in ((model, ours), (plain, theirs))
    ]
    assert torch.equal(*again)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "do_sample": False},
        {"num_return_sequences": 2, "top_p": 0.8, "repetition_penalty": 1.3},
        {"min_new_tokens": 0, "eos_token_id": list(range(3, 20))},
        {"guidance_scale": 1.5},  # Its processor calls the model, with a cache of its own.
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_loop_is_stock_codes(options):
    (model, _), (plain, _) = twins(llama)
    assert_samples_alike(model, plain, **options)
    assert counts(model)[1] > 0


def test_streamers_stopping_criteria_and_hidden_states():
    def run(model):
        seen = []
        streamer = hf.generation.streamers.BaseStreamer()
        streamer.put, streamer.end = seen.append, lambda: None

        def stop(ids, scores):
            return torch.full((len(ids),), ids.size(1) == 9, device=ids.device)

        output = model.generate(
            **prompts(),
            max_new_tokens=20,
            streamer=streamer,
            stopping_criteria=hf.StoppingCriteriaList([stop]),
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        return seen, output.sequences, [torch.stack(each)[:, 1:] for each in output.hidden_states]

    (model, _), (plain, _) = twins(llama)
    torch.testing.assert_close(run(model), run(plain), rtol=1e-4, atol=1e-4)
    assert counts(model) == (1, 3)


def test_dropout_draws_what_stock_code_draws():
    (model, _), (plain, _) = twins(functools.partial(with_lora, lora_dropout=0.3))
    for _ in range(2):
        assert_samples_alike(model.train(), plain.train())
    assert counts(model) == (1, 10)
    assert_samples_alike(model.eval(), plain.eval())


def test_adapters_that_change_between_calls():
    (model, _), (plain, _) = twins(with_lora)
    for _ in range(2):
        assert_samples_alike(model, plain)
        with model.disable_adapter(), plain.disable_adapter():
            assert_samples_alike(model, plain)
    assert counts(model) == (2, 20)


@pytest.mark.parametrize("number", [float, np.float64, torch.tensor])
def test_a_scale_that_changes_between_calls(number):
    (model, _), (plain, _) = twins(with_lora)
    for scale in (1.0, 3.0):
        for layer in (*model.modules(), *plain.modules()):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scaling["default"] = number(scale)
        assert_samples_alike(model, plain)


def test_a_function_that_is_patched_between_calls(monkeypatch):
    (model, _), (plain, _) = twins(llama)
    sample(model)
    monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: x * 3)
    assert_samples_alike(model, plain)
    assert counts(model) == (1, 5)


def test_buffers_are_no_larger_than_the_call_and_die_with_their_views():
    def run(model):
        held = []

        def watch(module, args, kwargs):
            keys = kwargs.get("cache", kwargs.get("past_key_values")).layers[0].keys
            held.extend(() if keys is None else [weakref.ref(keys.untyped_storage())])
            assert not any(each() for each in held[:-1])

        model.register_forward_pre_hook(watch, with_kwargs=True)
        return model.generate(**prompts(), max_new_tokens=6, num_beams=2)

    (model, _), (plain, _) = twins(llama)
    output = model.generate(**prompts(), max_new_tokens=6, return_dict_in_generate=True)
    keys = output.get("cache", output.get("past_key_values")).layers[0].keys
    assert keys.untyped_storage().nbytes() <= keys.nbytes * 11 // 10
    assert torch.equal(run(model), run(plain))


def _rescale(model):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(3.0)


def _projection(model):
    return model.get_base_model().model.layers[0].mlp.up_proj


def _rebind(model):
    _projection(model).weight.data = _projection(model).weight.data * 2


CHANGES = {
    "a setting": _rescale,
    "a hook": lambda model: _projection(model).register_forward_hook(lambda *x: x[2] * 2),
    "a weight": lambda model: _projection(model).weight.mul_(2),
    "a weight's memory": _rebind,
    "a buffer": lambda model: model.get_base_model().model.rotary_emb.inv_freq.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_processor_that_changes_the_model(change):
    def run(model):
        def process(ids, scores):
            if ids.size(1) == 8:
                CHANGES[change](model)
            return scores

        return sample(model, new=8, logits_processor=[process]), sample(model)

    (model, _), (plain, _) = twins(with_lora)
    torch.testing.assert_close(run(model), run(plain), rtol=1e-4, atol=1e-4)
    assert counts(model)[1] >= 2


def test_a_hook_inside_sees_every_step():
    (model, _), (plain, _) = twins(llama)
    sample(model)
    seen = []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(1))
    assert_samples_alike(model, plain)
    assert (len(seen), counts(model)) == (6, (1, 5))


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 6},
        {"attn_implementation": "eager"},
    ],
    ids=["reads a value", "eager attention"],
)
def test_what_cannot_be_replayed_is_tried_once(changes, caplog):
    (model, _), (plain, _) = twins(functools.partial(llama, **changes))
    with caplog.at_level(logging.INFO, "overbrim.decoding"):
        for _ in range(3):
            assert_samples_alike(model, plain)
    assert counts(model) == (0, 0)
    assert 1 <= caplog.text.count("run as written") <= 2


def test_streamed_weights_are_not_replayed():
    (model, _), (plain, _) = twins(llama, weights="streamed")
    assert_samples_alike(model, plain)
    assert counts(model) == (0, 0)


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_bf16_on_a_quantized_base(experts, mode):
    torch.manual_seed(0)
    model = sharpened(
        mixtures.adapted() if experts else quantized.with_lora(quantized.wide_llama())
    )
    plain = mixtures.with_rounded_base(lambda: copy.deepcopy(model), "nf4").to(device()).eval()
    # Small chunks give each stack a chunk of its own, so that it is read in pieces.
    options = {"precision": "bf16", "quantize": "nf4", "chunk_size": "16KiB"}
    prepare(model.eval(), torch.optim.AdamW(model.parameters()), **options)
    with mode(), torch.autocast(device().type, torch.bfloat16):
        tokens, logits, _ = sample(model)
    assert counts(model) == (1, 5)
    assert_near_autocast(logits, plain, tokens)


def assert_near_autocast(logits, plain, tokens):
    """Each step's logits are about as near to fp32's as those of plain autocast are."""
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        exact = plain(tokens, **given).logits[:, 4:-1].transpose(0, 1)
        with torch.autocast(device().type, torch.bfloat16):
            rounded = plain(tokens, **given).logits[:, 4:-1].transpose(0, 1)
    assert (logits - exact).abs().median() < 3 * (rounded - exact).abs().median()


def test_bf16_after_a_resume(tmp_path):
    ours, theirs = twins(llama, precision="bf16")
    first = sample(ours[0])
    overbrim.save(tmp_path / "start", *ours)
    step_both(ours, theirs)
    tokens, logits, _ = sample(ours[0])
    theirs[0].load_state_dict(ours[0].state_dict())
    assert_near_autocast(logits, theirs[0], tokens)
    overbrim.load(tmp_path / "start", *ours)
    torch.testing.assert_close(sample(ours[0]), first, rtol=0, atol=0)
    assert counts(ours[0]) == (1, 15)
