import copy

import pytest
import torch
import transformers as hf

from overbrim.fusion import varlen, varlen_kernel
from tests.fusion.small_sizes import counting_graphs
from tests.support import models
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
    monkeypatch.setattr(varlen_kernel, "takes", lambda *_: True)
    monkeypatch.setattr(varlen_kernel, "varlen_attn", _dense_kernel)
    monkeypatch.setattr(varlen_kernel, "_TAKES_GROUPS", takes_groups)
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
