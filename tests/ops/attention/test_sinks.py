"""A prepared model with sinks, or a Gemma 4, needs no dense mask, and equals its own code."""

import copy
import functools
from contextlib import contextmanager, nullcontext
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from transformers.models.gpt_oss import modeling_gpt_oss

import overbrim
from overbrim.blocks.huggingface import has_fused_attention
from overbrim.finetune import probes
from overbrim.ops.attention import sequences, sinks, varlen
from tests.ops.attention.test_padding import _call, any_length
from tests.ops.attention.test_varlen import CALLS, PLACES, by_name, maskless_calls
from tests.support import models
from tests.support.architectures import VOCAB, small_settings
from tests.support.metered import on_cpu, small_gpu
from tests.support.small_sizes import counting_graphs
from tests.support.training import STREAMED, Loop, adamw, check, on_ranks, prepare
from tests.support.training_cases import Case, device

IDS = torch.arange(3, 23).view(2, 10)
BATCHES = CALLS | {name: _call(name) for name in ("right", "holes")}
WITH_SINKS = ["gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash", "flint"]


def build(kind="gpt_oss", **changes):
    """A small model whose window is shorter than the rows, and whose sinks matter."""
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip(f"This Transformers has no {kind}.")
    settings = small_settings(kind, 2)
    text = settings.get("text_config") or settings
    text |= {"sliding_window": 4, "num_key_value_heads": 2, **changes}
    torch.manual_seed(0)
    config = hf.CONFIG_MAPPING[kind].from_dict(settings)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, param in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(param)
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            torch.nn.init.normal_(param, std=0.2)
    return model.to(device())


def _pair(plain, **settings):
    ours = copy.deepcopy(plain)
    prepare(ours, adamw(ours), **settings)
    return ours, plain


def _results(model, call, **options):
    call = {"input_ids": IDS, "labels": IDS, **call}
    model.zero_grad()
    output = model(**{k: v.to(device()) for k, v in call.items()}, **options)
    output.loss.backward()
    grads = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
    return output.logits.float(), grads


@contextmanager
def no_dense_mask():
    dense = mock.Mock(side_effect=AssertionError("a dense mask was made"))
    stock = varlen._stock["mask"]

    def only_causal(**options):  # SDPA's mask for whole rows is None.
        return None if stock(**options) is None else dense()

    with (
        mock.patch.dict(varlen._stock, mask=only_causal, eager_mask=dense),
        mock.patch.object(sinks, "dense_mask", dense),
        mock.patch.object(varlen, "dense_mask", dense),
        mock.patch.object(sequences, "dense_mask", dense),
    ):
        yield


def _long_if_gemma_is_padded(kind, call):
    """On short padded rows its sliding layers keep SDPA's mask, which is faster there."""
    return any_length() if "gemma" in kind and "attention_mask" in call else nullcontext()


def fused_calls():
    return mock.patch.object(sinks, "attend", wraps=sinks.attend)


@pytest.mark.any_device
@pytest.mark.parametrize("kind", [*WITH_SINKS, "gemma4_text", "gemma4", "gemma4_unified"])
def test_every_kind_of_batch_has_stocks_results_and_no_mask(kind):
    ours, plain = _pair(build(kind), activations="recompute", **STREAMED)
    for name, call in BATCHES.items():
        expected = _results(plain, call, use_cache=False)
        # MiMo's layers without a sink run their own code on padded rows.
        keeps_mask = kind == "mimo_v2_flash" and "attention_mask" in call
        with fused_calls() if keeps_mask else no_dense_mask(), _long_if_gemma_is_padded(kind, call):
            found = _results(ours, call, use_cache=False)
        torch.testing.assert_close(found, expected, msg=f"{name}: {{}}".format)
    assert ours.config._attn_implementation == plain.config._attn_implementation


@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text"])
def test_blocks_compile_whole(kind, use_cache):
    ours, plain = _pair(build(kind), compile=True, activations="recompute")
    call = CALLS["padded" if use_cache else "packed"]
    expected = _results(plain, call, use_cache=use_cache)
    with counting_graphs() as graphs, no_dense_mask(), _long_if_gemma_is_padded(kind, call):
        torch.testing.assert_close(_results(ours, call, use_cache=use_cache), expected)
    # Gemma's layers all differ: in their heads, or in whether they make or read shared keys.
    assert len(graphs) == (1 if kind == "gpt_oss" else 4)
    assert "overbrim.attention" in graphs[0].code
    assert all(map(has_fused_attention, ours.model.layers))


def _loss(model, generator, step, rank):
    ids = models.tokens(generator, 10) % VOCAB
    call = {k: v.to(device()) for k, v in [*BATCHES.values()][step + 2 * rank].items()}
    return model(input_ids=ids, labels=ids, use_cache=False, **call).loss


def _with_lora():
    lora = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(build(), lora)


def _train(builder):
    with fused_calls() as calls:
        check(Case("", "", builder, _loss), STREAMED | {"activations": "offload"}, Loop(steps=2))
    return calls.called


@pytest.mark.any_device
@pytest.mark.parametrize(("builder", "count"), [(build, 2), (_with_lora, 1)])
def test_training_equals_plain_pytorchs(ranks, builder, count):
    assert all(on_ranks(ranks, count, _train, builder))


@pytest.mark.any_device
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text"])
def test_bf16_is_as_near_to_fp32_as_autocast(kind):
    # With every expert chosen, rounding cannot change a route.
    every_expert = {"num_experts_per_tok": 4} if kind == "gpt_oss" else {}
    ours, plain = _pair(build(kind, **every_expert), precision="bf16")

    def gradients(model, call):
        return torch.cat([x.flatten() for x in _results(model, call, use_cache=False)[1].values()])

    for call in CALLS.values():
        exact = gradients(plain, call)
        with torch.autocast(device().type, torch.bfloat16):
            found, stock = (gradients(model, call) for model in (ours, plain))
        assert (found - exact).norm() < 1.5 * (stock - exact).norm()


@on_cpu
@pytest.mark.parametrize("how", ["hook", "eager function", "softmax"])
def test_the_users_code_sees_the_weights_for_as_long_as_it_looks(how):
    (ours, _), seen = _pair(build()), []

    def spy(function):
        return functools.wraps(function)(lambda *a, **k: seen.append(function(*a, **k)) or seen[-1])

    owner, name = torch.nn.functional, "softmax"
    if how == "eager function":
        owner, name = modeling_gpt_oss, "eager_attention_forward"
    attention = ours.model.layers[1].self_attn
    with (
        attention.register_forward_hook(lambda _, __, output: seen.append(output))
        if how == "hook"
        else mock.patch.object(owner, name, spy(getattr(owner, name)))
    ):
        ours(IDS)
    assert (2, 4, 10) in [(x[1] if isinstance(x, tuple) else x).shape[:3] for x in seen]
    with no_dense_mask():
        ours(IDS)


@on_cpu
@pytest.mark.parametrize("kind", WITH_SINKS)
def test_output_attentions_gives_stocks_weights(kind):
    pair = _pair(build(kind))
    found = [m(IDS, **CALLS["padded"], output_attentions=True).attentions for m in pair]
    for model in pair:
        model.config.output_attentions = True
    found += [model(IDS).attentions for model in pair]
    assert len(found[0]) == len(found[2]) == 2
    torch.testing.assert_close(found[::2], found[1::2])


@on_cpu
def test_dropout_draws_as_in_stock_code():
    found = []
    for model in _pair(build(attention_dropout=0.5).train()):
        torch.manual_seed(0)
        found.append(_results(model, BATCHES["holes"]))
    torch.testing.assert_close(*found)


@on_cpu
def test_a_model_that_was_not_prepared_and_a_transform_keep_stock_code():
    ours, plain = _pair(build("granite_swa"))
    with fused_calls() as calls:
        plain(IDS)
        with torch.autograd.forward_ad.dual_level():
            ours(IDS)
        assert not calls.called
        with torch.no_grad():
            without = ours(IDS).logits
        assert calls.called and torch.equal(without, ours(IDS).logits)


@on_cpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text"])
def test_generation_is_stock(kind, cache):
    call = CALLS["padded"] | {"max_new_tokens": 3, "cache_implementation": cache}
    call |= {"output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*(m.generate(IDS, **call).logits for m in _pair(build(kind))))


@on_cpu
@pytest.mark.parametrize("named", [False, True])
def test_gemma_4_may_drop_queries_before_its_shared_layers(named):
    plain = build("gemma4_text")
    ours = copy.deepcopy(plain)
    prepare(by_name(ours) if named else ours, adamw(ours))
    for call in CALLS.values():
        with any_length():
            outputs = [
                m.model(IDS, **call, use_cache=False, logits_to_keep=3) for m in (ours, plain)
            ]
        torch.testing.assert_close(*(output.last_hidden_state for output in outputs))


@on_cpu
def test_on_short_padded_rows_only_gemmas_global_layers_lose_their_mask():
    ours, plain = _pair(build("gemma4_text"))
    with maskless_calls() as calls:
        torch.testing.assert_close(*(_results(m, BATCHES["holes"]) for m in (ours, plain)))
    assert [call.args[0].window for call in calls.call_args_list] == [None, None]


@on_cpu
def test_a_bidirectional_gemma_4_stays_so():
    pair = _pair(build("gemma4_text", use_bidirectional_attention="all", sliding_window=64))
    torch.testing.assert_close(*(model(IDS).logits for model in pair))


@on_cpu
def test_gemma_4_needs_its_mask_only_for_images():
    ours, plain = _pair(build("gemma4", use_bidirectional_attention="vision"))
    text, image = ({"mm_token_type_ids": (least < IDS % 10).long()} for least in (9, 5))
    torch.testing.assert_close(_results(ours, image), _results(plain, image))
    expected = _results(plain, text)
    with no_dense_mask():
        torch.testing.assert_close(_results(ours, text), expected)


@on_cpu
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text", "gemma4"])
def test_finetune_can_pack(kind):
    plain = build(kind).eval()
    varlen.use_for_packing(ours := copy.deepcopy(plain))
    prepare(ours, adamw(ours))
    alone = plain(IDS[:1, 3:9]).logits[0]
    with no_dense_mask():
        assert probes.keeps_records_apart(ours, device(), 20, 48)
        packed = ours(IDS, position_ids=PLACES, use_cache=False).logits
    torch.testing.assert_close(packed[0, 3:9], alone)


@on_cpu
def test_a_forecast_has_no_mask_either():
    model = build()
    with fused_calls() as calls:
        overbrim.plan(model, example_inputs={"input_ids": IDS, "labels": IDS})
    assert calls.called


@on_cpu
def test_memory_is_linear_in_the_length():
    rises = []
    for length in 2048, 4096:
        model, _ = _pair(build(), activations="keep")
        ids = torch.randint(3, VOCAB, (1, length))
        with small_gpu(1 << 40) as allocator, allocator:
            model(ids, labels=ids).loss.backward()
        rises.append(allocator.highest)
    assert rises[1] < 2.1 * rises[0]
