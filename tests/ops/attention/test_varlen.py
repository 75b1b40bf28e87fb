import copy
from unittest import mock

import pytest
import torch
import transformers as hf

import overbrim
from overbrim.ops.attention import kernel, sequences, varlen
from tests.finetune import small_models
from tests.support import models
from tests.support.architectures import small_config, small_model
from tests.support.small_sizes import counting_graphs
from tests.support.training import STREAMED, adamw, prepare
from tests.support.training_cases import device

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": models.VOCAB}
PLACES = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 0], [0, 1, 2, 3, 4, 5, 6, 0, 1, 2]])
CALLS = {
    "packed": {"position_ids": PLACES},
    "whole rows": {},
    "padded": {"attention_mask": (torch.arange(10) >= torch.tensor([[0], [3]])).long()},
}


def _results(model, call):
    ids = models.tokens(torch.Generator().manual_seed(0), 10)
    call = {name: value.to(device()) for name, value in call.items()}
    loss = model(input_ids=ids, labels=ids, use_cache=False, **call).loss
    loss.backward()
    return loss, torch.cat([p.grad.float().flatten() for p in model.parameters()])


def maskless_calls():
    return mock.patch.object(varlen, "attend", wraps=varlen.attend)


def _pair(window):
    torch.manual_seed(0)
    plain = hf.MistralForCausalLM(hf.MistralConfig(**SIZES, sliding_window=window)).to(device())
    ours = copy.deepcopy(plain)
    varlen.use_where_possible(ours)
    return plain, ours


@pytest.mark.any_device
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("call", CALLS)
def test_it_equals_stock_attention_and_needs_a_mask_only_for_short_padded_rows(call, window):
    plain, ours = _pair(window)
    prepare(ours, adamw(ours), activations="recompute", **STREAMED)
    with maskless_calls() as calls:
        torch.testing.assert_close(_results(ours, CALLS[call]), _results(plain, CALLS[call]))
    assert calls.called == (call == "packed" or (call == "whole rows" and window is not None))


def test_generation_is_unchanged():
    plain, ours = _pair(4)
    ids = models.tokens(torch.Generator().manual_seed(0))
    assert torch.equal(*(model.generate(ids, max_new_tokens=4) for model in (plain, ours)))


def by_name(model):
    varlen.register()
    model.set_attn_implementation("varlen")
    return model


_ONES = torch.ones_like(PLACES)
_HOLES = torch.tensor([[1] * 9 + [0], [0, 1, 1, 0, 1, 1, 1, 1, 1, 1]])


@pytest.mark.any_device
@pytest.mark.parametrize("kind", ["mistral", "gemma4_text"])  # The second is moved to SDPA.
@pytest.mark.parametrize(
    "call", [{}, {"attention_mask": _ONES}, {"attention_mask": _HOLES, "use_cache": False}]
)
def test_sequences_stay_apart_whatever_the_cache_and_the_mask(kind, call):
    plain, ids = small_model(kind).to(device()), torch.arange(20, device=device()).view(2, 10)
    call = {k: v.to(device()) if k == "attention_mask" else v for k, v in call.items()}
    ours, _ = prepare(by_name(copy.deepcopy(plain)))
    places, mask = PLACES.to(device()), call.get("attention_mask", _ONES.to(device()))
    for _ in range(2):
        found = ours(input_ids=ids, position_ids=places, **call).logits
        for row, part in ((0, slice(3, 9)), (1, slice(0, 7)), (1, slice(7, 10))):
            alone = plain(ids[None, row, part], attention_mask=mask[None, row, part]).logits[0]
            real = mask[row, part].bool()
            torch.testing.assert_close(found[row, part][real], alone[real])


def test_where_overbrim_chose_it_a_cache_joins_sequences_as_in_stock_code():
    plain, ours = _pair(None)
    call = {"input_ids": PLACES.to(device()), "position_ids": PLACES.to(device())}
    torch.testing.assert_close(ours(**call).logits, plain(**call).logits)


def test_padded_prompts_are_not_taken_for_sequences():
    plain, _ = _pair(4)
    call = {"input_ids": PLACES.to(device()), "attention_mask": _HOLES.flip(1).to(device())}
    pair = plain, by_name(copy.deepcopy(plain))
    assert torch.equal(*(model.generate(**call, max_new_tokens=3) for model in pair))


def test_sequences_that_cannot_stay_apart_are_refused():
    call = {"input_ids": PLACES, "position_ids": PLACES}
    for model in (small_model("lfm2_moe"), small_model("mamba"), small_models.build("qwen2_vl")):
        with pytest.raises(overbrim.Unsupported, match="a row of its own"):
            prepare(by_name(model))[0](
                **{k: v.to(device()) for k, v in call.items()}, use_cache=False
            )
    model = by_name(small_model("llama"))
    with pytest.raises(overbrim.Unsupported, match="earlier tokens"):
        model(**call, past_key_values=model(PLACES).past_key_values)


def _dense_kernel(query, key, value, starts, key_starts, *longest, scale, window_size, **groups):
    """What ``varlen_attn`` is documented to compute. It is NaN unless told the longest sequence."""
    query = torch.where(starts.diff().max().clamp(min=2) == longest[0], query, torch.nan)
    places = torch.arange(len(query), device=query.device)
    rows, columns = (torch.bucketize(places, x, right=True) for x in (starts, key_starts))
    behind, (left, right) = places[:, None] - places, window_size
    allowed = (rows[:, None] == columns) & (behind >= -right) & ((behind <= left) | (left < 0))
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, allowed, scale=scale, **groups).transpose(0, 1)


def use_dense_kernel(monkeypatch, takes_groups=True):
    monkeypatch.setattr(sequences, "_has_flash_attention", lambda _: True)
    monkeypatch.setattr(kernel, "takes", lambda *_: True)
    monkeypatch.setattr(kernel, "varlen_attn", _dense_kernel)
    monkeypatch.setattr(kernel, "_TAKES_GROUPS", takes_groups)


def _packings():
    """Each has another count of sequences, and another longest one."""
    return [{"position_ids": (torch.arange(10) % n).expand(2, -1)} for n in (5, 3, 7, 2, 1, 9)]


@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize(("window", "takes_groups"), [(None, True), (4, False)])
def test_the_kernel_is_called_rightly_from_two_graphs(monkeypatch, window, takes_groups):
    use_dense_kernel(monkeypatch, takes_groups)
    plain, ours = _pair(window)
    prepare(ours, adamw(ours), compile=True)
    with counting_graphs() as graphs:
        for call in _packings():
            torch.testing.assert_close(*(_results(m, call) for m in (ours, plain)))
            ours.zero_grad(), plain.zero_grad()
    assert len(graphs) == 2  # static for the first batch, and dynamic for all the others


@pytest.mark.parametrize(
    ("capability", "enabled", "runs"),
    [((7, 5), True, False), ((8, 0), True, True), ((9, 0), False, False)],
)
def test_the_kernel_needs_ampere_and_flash_attention(monkeypatch, capability, enabled, runs):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "flash_sdp_enabled", lambda: enabled)
    assert sequences._has_flash_attention(torch.device("cuda", 0)) == runs


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("ampere", [False, True])
def test_any_card_is_as_near_to_fp32_for_any_longest_sequence(monkeypatch, ampere, window):
    plain, ours = _pair(window)
    stock, ours = copy.deepcopy(plain).half(), ours.half()
    if not ampere:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
        monkeypatch.setattr(kernel, "varlen_attn", mock.Mock(side_effect=AssertionError))
    for call in _packings():
        with maskless_calls() as calls:
            exact, *rounded = (_results(m, call)[1] for m in (plain, ours, stock))
        assert calls.called
        assert (rounded[0] - exact).norm() < 1.5 * (rounded[1] - exact).norm()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize(("window", "compiled"), [(None, False), (4, False), (4, True)])
def test_the_kernel_is_as_near_to_fp32_as_stock_attention(window, compiled):
    plain, ours = _pair(window)
    stock = copy.deepcopy(plain).bfloat16()
    prepare(ours, adamw(ours), precision="bf16", compile=compiled)
    with counting_graphs(generate_code=True) as graphs:
        exact, *rounded = (_results(m, CALLS["packed"])[1] for m in (plain, ours, stock))
    assert len(graphs) == compiled
    assert (rounded[0] - exact).norm() < 1.5 * (rounded[1] - exact).norm()


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2", "openai_privacy_filter"])
@pytest.mark.parametrize("call", CALLS)
def test_by_name_it_keeps_sinks_and_soft_caps(kind, call):
    config = small_config(kind, 2)
    config.attn_logit_softcapping, config.initializer_range = 0.1, 0.5
    plain = hf.AutoModel.from_config(config, attn_implementation="eager").eval()
    call = {"input_ids": PLACES + 3, "use_cache": False, **CALLS[call]}
    found = by_name(copy.deepcopy(plain))(**call)[0]
    if kind == "gpt_oss" and "position_ids" in call:  # Stock 5.17 would join the sequences.
        build = hf.masking_utils.create_masks_for_generate
        call["attention_mask"] = build(plain.config, found, None, None, PLACES)
    torch.testing.assert_close(found, plain(**call)[0])


@pytest.mark.parametrize("argument", [{"softcap": 0.1}, {"s_aux": torch.ones(4)}])
@pytest.mark.parametrize("call", CALLS)
def test_by_name_what_sdpa_would_drop_reaches_the_models_eager_code(monkeypatch, argument, call):
    plain, _ = _pair(None)
    code, call = hf.models.mistral.modeling_mistral, {"use_cache": False, **CALLS[call]}
    plain.cpu().set_attn_implementation("eager")
    expected = plain(PLACES, **call).logits
    monkeypatch.setattr(
        code, "eager_attention_forward", mock.Mock(wraps=code.eager_attention_forward)
    )
    torch.testing.assert_close(by_name(plain)(PLACES, **call, **argument).logits, expected)
    assert argument.keys() <= code.eager_attention_forward.call_args.kwargs.keys()


@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_by_name_a_block_with_a_stock_mask_compiles(kind):
    plain = small_model(kind, 1).to(device())
    ours = by_name(copy.deepcopy(plain))
    if kind == "gemma2":  # Stock SDPA may drop its soft cap.
        plain.set_attn_implementation("eager")
    prepare(ours, adamw(ours), compile=True)
    with counting_graphs() as graphs:
        torch.testing.assert_close(*(_results(m, CALLS["padded"]) for m in (ours, plain)))
    assert len(graphs) == 1
