"""Where Overbrim leaves out SDPA's mask by itself, none of the user's code can tell."""

import copy
import functools
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

import overbrim
from overbrim.ops.attention import masks
from tests.ops.attention.test_padding import _call
from tests.ops.attention.test_varlen import _results, by_name, maskless_calls
from tests.support import models
from tests.support.architectures import small_model, small_settings
from tests.support.metered import on_cpu, small_gpu
from tests.support.training import adamw, prepare

pytestmark = on_cpu
PADDED = _call("left")
IDS = torch.arange(3, 23).view(2, 10)


@pytest.fixture(autouse=True)
def _ten_tokens_are_long(monkeypatch):
    monkeypatch.setattr(masks, "LONG_ROW", 10)


def _prepared_pair(plain=None, **settings):
    plain = models.llama() if plain is None else plain
    ours = copy.deepcopy(plain)
    prepare(ours, adamw(ours), **settings)
    return plain, ours


def _is_maskless(plain, ours):
    """Check the results against stock, and return whether any layer ran without a mask."""
    with maskless_calls() as calls:
        torch.testing.assert_close(_results(ours, PADDED), _results(plain, PADDED))
    assert ours.config._attn_implementation == "sdpa"
    return calls.called


def _spy(function, seen):
    @functools.wraps(function)
    def spy(*args, **kwargs):
        result = function(*args, **kwargs)
        seen.extend([*args, *kwargs.values(), result])
        return result

    return spy


class _Wrapper(torch.nn.Module):
    def __init__(self, inner, seen):
        super().__init__()
        self.call = _spy(inner, seen)

    def forward(self, *args, **kwargs):
        return self.call(*args, **kwargs)


class _Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def _observe(how, layer, patch, seen):
    def hook(module, args, kwargs):
        seen.extend(kwargs.values())

    attention, mask = (
        hf.AttentionInterface._global_mapping,
        hf.AttentionMaskInterface._global_mapping,
    )
    tables = {"attention function": attention, "mask function": mask}
    attributes = {
        "forward of an instance": (layer.self_attn, "forward"),
        "forward of a class": (modeling_llama.LlamaAttention, "forward"),
        "mask builder": (modeling_llama, "create_causal_mask"),
        "torch's sdpa": (F, "scaled_dot_product_attention"),
    }
    if how in tables:
        patch.setitem(tables[how], "sdpa", _spy(tables[how]["sdpa"], seen))
    elif how in attributes:
        patch.setattr(*attributes[how], _spy(getattr(*attributes[how]), seen))
    elif how == "local attention function":
        local = modeling_llama.ALL_ATTENTION_FUNCTIONS._local_mapping
        patch.setitem(local, "sdpa", _spy(attention["sdpa"], seen))
    elif how == "wrapper":
        patch.setitem(layer._modules, "self_attn", _Wrapper(layer.self_attn, seen))
    else:
        module = layer if how == "layer hook" else layer.self_attn
        patch.setattr(module, "_forward_pre_hooks", module._forward_pre_hooks.copy())
        module.register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize(
    "how",
    [
        *("attention function", "local attention function", "mask function", "mask builder"),
        *("forward of an instance", "forward of a class", "wrapper", "torch's sdpa"),
        *("layer hook", "attention hook"),
    ],
)
def test_the_users_code_gets_the_dense_mask_for_as_long_as_it_looks(how):
    (plain, ours), seen = _prepared_pair(), []
    assert _is_maskless(plain, ours)
    with pytest.MonkeyPatch.context() as patch, maskless_calls() as calls:
        _observe(how, ours.model.layers[-1], patch, seen)
        ours(IDS, **PADDED)
    assert not calls.called
    assert any(getattr(each, "shape", None) == (2, 1, 10, 10) for each in seen)
    assert _is_maskless(plain, ours)


def test_a_function_mode_sees_stock_operators():
    plain, ours = _prepared_pair()
    with _Mode():
        assert not _is_maskless(plain, ours)


def test_code_that_never_gets_the_mask_does_not_bring_it_back():
    lora = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False)
    _, ours = _prepared_pair(peft.get_peft_model(models.llama(), lora))
    decoder = ours.get_base_model().model
    layer = decoder.layers[0]
    for module in (ours, decoder, decoder.embed_tokens, layer.mlp, layer.self_attn.q_proj):
        module.register_forward_hook(lambda *_: None)
    with maskless_calls() as calls, torch.device("cpu"):
        ours(IDS, **PADDED, output_hidden_states=True)
    assert calls.called


def test_a_model_that_shares_the_config_and_a_mask_built_by_the_user_stay_stock():
    _, ours = _prepared_pair()
    with maskless_calls() as calls:
        expected = hf.LlamaForCausalLM(ours.config)(IDS, **PADDED)
        embeddings = torch.zeros(2, 10, 1)
        mask = hf.masking_utils.create_causal_mask(
            ours.config, embeddings, *PADDED.values(), past_key_values=None
        )
        assert ours(IDS, mask).logits.shape == expected.logits.shape
    assert mask.shape == (2, 1, 10, 10) and not calls.called


def test_the_choice_is_the_same_without_gradients_and_after_an_interrupt():
    plain, ours = _prepared_pair()
    hook = ours.model.layers[0].mlp.register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt))
    with hook, pytest.raises(KeyboardInterrupt):
        ours(IDS, **PADDED)
    with maskless_calls() as calls:
        ours(IDS[:, :9], PADDED["attention_mask"][:, :9])
        assert not calls.called
        with torch.no_grad():
            without = ours(IDS, **PADDED).logits
        assert calls.called and torch.equal(without, ours(IDS, **PADDED).logits)
    assert _is_maskless(plain, ours)


@pytest.mark.parametrize("by", ["overbrim", "transformers", "reentrant", "whole model"])
def test_a_recomputation_repeats_its_own_forward_among_long_and_short_ones(by):
    plain = models.llama().train()
    if by in ("transformers", "reentrant"):
        plain.gradient_checkpointing_enable({"use_reentrant": by == "reentrant"})
    gradients = []
    for model in _prepared_pair(plain, activations="recompute" if by == "overbrim" else "keep"):

        def loss(length, model=model):
            ids, mask = IDS[:, -length:], PADDED["attention_mask"][:, -length:]
            return model(ids, mask, labels=ids, use_cache=False).loss

        run = functools.partial(checkpoint, loss, use_reentrant=False) if "whole" in by else loss
        with maskless_calls() as calls:
            sum(map(run, (9, 10, 8))).backward()
        gradients.append([param.grad.float() for param in model.parameters()])
    assert calls.call_count == 2 * len(plain.model.layers)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_from_a_long_prompt_is_stock(cache, named):
    plain = small_model("mistral", 2)
    plain.config.sliding_window = 4
    ours = by_name(copy.deepcopy(plain)) if named else _prepared_pair(plain)[1]
    ours(IDS, **PADDED)
    call = PADDED | {"max_new_tokens": 3, "cache_implementation": cache}
    assert torch.equal(*(model.generate(IDS, **call) for model in (plain, ours)))


def _paligemma():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1}
    text = hf.GemmaConfig(**sizes, num_key_value_heads=1, head_dim=16, vocab_size=32)
    vision = hf.SiglipVisionConfig(**sizes, image_size=8, patch_size=4)
    config = hf.PaliGemmaConfig(text_config=text, vision_config=vision, projection_dim=16)
    return hf.PaliGemmaForConditionalGeneration(config)


def _molmo(kind):
    settings = small_settings(kind, 2)
    settings["adapter_config"]["vision_feature_layer"] = [1, 0]
    return hf.AutoModelForImageTextToText.from_config(hf.CONFIG_MAPPING[kind].from_dict(settings))


_PARENTS = {
    "paligemma": _paligemma,
    "gemma3": lambda: small_model("gemma3", 2),
    "molmo2": lambda: _molmo("molmo2"),
    "molmo3": lambda: _molmo("molmo3"),
    "hrm_text": lambda: small_model("hrm_text", 2),
}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("kind", _PARENTS)
def test_a_parent_may_build_the_mask(kind, named):
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip(f"This Transformers has no {kind}.")
    plain = _PARENTS[kind]().eval()
    ours = copy.deepcopy(plain)
    prepare(by_name(ours) if named else ours, adamw(ours))
    for call in (PADDED, {"position_ids": IDS % 4}):
        with maskless_calls() as calls:
            logits = (m(input_ids=IDS, use_cache=False, **call).logits for m in (ours, plain))
            torch.testing.assert_close(*logits)
        # PaliGemma's own file has no attention code, so nothing shows that it passes a mask on.
        assert calls.called == (named or kind != "paligemma")


def test_a_block_that_the_user_compiled_whole_gets_a_mask_that_it_can_trace():
    plain, ours = models.llama(), models.llama()
    ours.load_state_dict(plain.state_dict())
    ours.model.layers[0].compile(backend="eager", fullgraph=True)
    prepare(ours, adamw(ours))
    call = {"position_ids": (torch.arange(10) % 4)[None]}
    torch.testing.assert_close(_results(ours, call), _results(plain, call))


def test_a_forecast_leaves_the_mask_out_too():
    with maskless_calls() as calls:
        overbrim.plan(models.llama(), example_inputs={"input_ids": IDS, "labels": IDS, **PADDED})
    assert calls.called


@pytest.mark.parametrize("activations", ["auto", "offload"])
def test_the_hooks_that_overbrim_adds_on_a_gpu_do_not_bring_the_mask_back(activations):
    with small_gpu(1 << 30) as allocator:
        plain, ours = _prepared_pair(activations=activations)
        with allocator:
            assert _is_maskless(plain, ours)
