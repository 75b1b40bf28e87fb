import copy

import pytest
import torch
import transformers as hf

import overbrim
from overbrim.ops.attention import kernel, varlen
from tests.finetune import small_models
from tests.support import models
from tests.support.architectures import small_model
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
    masks = []
    ours.model.layers[0].register_forward_pre_hook(
        lambda module, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    prepare(ours, adamw(ours), activations="recompute", **STREAMED)
    torch.testing.assert_close(_results(ours, CALLS[call]), _results(plain, CALLS[call]))
    assert isinstance(masks[0], torch.Tensor) == (call == "padded")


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
def test_records_stay_apart_whatever_the_cache_and_the_mask(kind, call):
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


def test_where_overbrim_chose_it_a_cache_joins_records_as_in_stock_code():
    plain, ours = _pair(None)
    call = {"input_ids": PLACES.to(device()), "position_ids": PLACES.to(device())}
    torch.testing.assert_close(ours(**call).logits, plain(**call).logits)


def test_padded_prompts_are_not_taken_for_records():
    plain, _ = _pair(4)
    call = {"input_ids": PLACES.to(device()), "attention_mask": _HOLES.flip(1).to(device())}
    pair = plain, by_name(copy.deepcopy(plain))
    assert torch.equal(*(model.generate(**call, max_new_tokens=3) for model in pair))


def test_records_that_cannot_stay_apart_are_refused():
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
    """What ``varlen_attn`` is documented to compute."""
    places = torch.arange(len(query), device=query.device)
    rows, columns = (torch.bucketize(places, x, right=True) for x in (starts, key_starts))
    behind, (left, right) = places[:, None] - places, window_size
    allowed = (rows[:, None] == columns) & (behind >= -right) & ((behind <= left) | (left < 0))
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, allowed, scale=scale, **groups).transpose(0, 1)


@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize(("window", "takes_groups"), [(None, True), (4, False)])
def test_the_kernel_is_called_rightly_from_one_graph(monkeypatch, window, takes_groups):
    monkeypatch.setattr(kernel, "takes", lambda *_: True)
    monkeypatch.setattr(kernel, "varlen_attn", _dense_kernel)
    monkeypatch.setattr(kernel, "_TAKES_GROUPS", takes_groups)
    plain, ours = _pair(window)
    prepare(ours, adamw(ours), compile=True)
    with counting_graphs() as graphs:
        torch.testing.assert_close(*(_results(m, CALLS["packed"]) for m in (ours, plain)))
    assert len(graphs) == 1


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
