"""Prepared hybrids: packed rows, caches, compiled blocks, and when the model's own code runs."""

import copy
import pickle
import sys
import types
from unittest import mock

import pytest
import torch

import overbrim
from overbrim.ops.linear_attention import functions, layers, operators, stock
from tests.ops.attention.test_varlen import by_name
from tests.ops.linear_attention import hybrids
from tests.ops.linear_attention.hybrids import assert_equal, each_alone, pair, results, tokens
from tests.ops.linear_attention.samples import own_code
from tests.support.small_sizes import counting_graphs
from tests.support.training import STREAMED, adamw, prepare
from tests.support.twins import autocast

pytestmark = pytest.mark.any_device
both_kinds = pytest.mark.parametrize("kind", hybrids.KINDS)


def _packed(model, ids, **call):
    return model(input_ids=ids, position_ids=hybrids.positions(), **call).logits


@both_kinds
@pytest.mark.parametrize(
    ("options", "call"),
    [({}, {}), (STREAMED | {"activations": "offload"}, {"use_cache": False})],
    ids=["cache", "offload"],
)
def test_packed_sequences_train_as_they_would_alone(kind, options, call):
    (plain, model), ids = pair(kind, by_name, **options), tokens()
    found = results(model, _packed(model, ids, **call), ids)
    assert_equal(found, results(plain, each_alone(plain, ids), ids))


def test_packed_rows_may_be_padded_and_checkpointed():
    (plain, model), ids = pair("qwen3_5_text", by_name), tokens()
    model.gradient_checkpointing_enable()
    real = torch.ones_like(ids).index_fill(1, torch.arange(70, 75).to(ids), 0)
    found = results(model, _packed(model, ids, attention_mask=real)[:, :70], ids[:, :70])
    assert_equal(found, results(plain, each_alone(plain, ids)[:, :70], ids[:, :70]))


def test_a_packed_row_may_be_shorter_than_the_convolution():
    (plain, model), ids = pair("bamba", by_name), tokens(3, rows=1)
    found = model(input_ids=ids, position_ids=torch.tensor([[0, 0, 1]]).to(ids)).logits
    assert_equal(found[:, 1:], plain(input_ids=ids[:, 1:]).logits)


@both_kinds
def test_on_sdpa_the_state_runs_on_as_in_stock_code(kind):
    (plain, model), ids = pair(kind), tokens()
    assert_equal(*(_packed(each, ids, use_cache=False) for each in (model, plain)))


def test_a_layer_that_cannot_restart_refuses_packed_rows():
    (plain, model), ids = pair("qwen3_5_text", by_name, {"hidden_act": "gelu"}), tokens()
    with pytest.raises(overbrim.Unsupported, match="other than SiLU"):
        _packed(model, ids)
    assert_equal(model(ids).logits, plain(ids).logits)


@both_kinds
def test_generation_goes_on_from_our_prefill(kind):
    ids = tokens(9)
    call = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "output_logits": True}
    call["attention_mask"][0, :3] = 0
    outputs = (m.eval().generate(ids, **call, return_dict_in_generate=True) for m in pair(kind))
    assert_equal(*(each.logits for each in outputs))


@both_kinds
def test_like_blocks_share_a_graph_and_fill_the_cache(kind):
    plain, model = pair(kind, by_name, compile=True, activations="recompute", **STREAMED)
    ids, found = tokens(), []
    with counting_graphs() as graphs:
        for each in (model, plain):
            output = each(input_ids=ids)
            cache = output.past_key_values
            counts = [getattr(layer, "cumulative_length_linear", 0) + 0 for layer in cache.layers]
            found.append([results(each, output.logits, ids), counts])
            with torch.no_grad():
                found[-1] += [
                    each(more, past_key_values=cache).logits for more in (tokens(3), ids[:, :1])
                ]
    assert_equal(*found)
    assert len(graphs) == 2


def test_packed_rows_through_inductor():
    kinds = {"layer_types": ["linear_attention"] * 2, "num_hidden_layers": 2}
    plain, model = pair("qwen3_5_text", by_name, kinds, compile=True, activations="recompute")
    ids = tokens()
    with hybrids.scans() as scans:
        found = results(model, _packed(model, ids, use_cache=False), ids)
    assert_equal(found, results(plain, each_alone(plain, ids), ids))
    assert scans.call_count == 2 * 3  # Each layer's forward, its recomputation and its backward.


@both_kinds
def test_bf16_gradients_are_as_close_to_fp32_as_with_the_own_code(kind):
    """The rest of the model rounds too, which moves either error by a few percent."""
    plain, model = pair(kind, precision="bf16")
    with mock.patch.object(layers, "fuse"):
        _, unfused = pair(kind, precision="bf16")
    errors = {model: 0, unfused: 0}
    for ids in (tokens(seed=seed) for seed in range(4)):
        exact = results(plain, plain(ids).logits, ids)[1]
        for each in errors:
            with autocast():
                logits = each(ids).logits
            found = results(each, logits, ids)[1]
            errors[each] += sum((found[name] - x).norm() / x.norm() for name, x in exact.items())
    assert errors[model] < 1.1 * errors[unfused]


@both_kinds
def test_second_derivatives(kind):
    found = []
    for model in pair(kind):
        model.set_attn_implementation("eager")
        embeddings = model.get_input_embeddings()(tokens(9)).detach().requires_grad_()
        loss = hybrids.loss_of(model(inputs_embeds=embeddings).logits, tokens(9))
        (first,) = torch.autograd.grad(loss, embeddings, create_graph=True)
        found.append(torch.autograd.grad(first.norm(), embeddings)[0])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4 * found[0].abs().max())


def test_copies_and_other_models_run_their_own_code():
    plain, model = pair("qwen3_5_text")
    with hybrids.scans() as scans:
        for each in (plain, copy.deepcopy(model), pickle.loads(pickle.dumps(plain))):
            each(tokens(9))
        assert not scans.called
        model(tokens(9))
        assert scans.call_count == 2


def test_a_pretrained_model_stays_fused_through_eval_and_train(tmp_path):
    (built := hybrids.build("qwen3_5_text")).save_pretrained(tmp_path)
    model = type(built).from_pretrained(tmp_path)
    prepare(model, adamw(model))
    with hybrids.scans() as scans:
        model.train().eval()(tokens(9))
    assert scans.call_count == 2


def _file_with(name, change):
    """Return a copy of Qwen3.5's file in which a function is still Transformers', but changed."""
    real, file = (
        sys.modules[type(hybrids.build("qwen3_5_text")).__module__],
        types.ModuleType("file"),
    )
    for each in ("causal_conv1d_fn", layers.DELTA_RULE):
        own = own_code(real, each)
        names = own.__globals__ | (change if each == name else {})
        setattr(file, each, types.FunctionType(own.__code__, names, each, own.__defaults__))
    return file


def test_a_function_that_differs_from_ours_stays_in_charge():
    assert stock.intercept(_file_with(None, {}))
    file = _file_with(
        layers.DELTA_RULE, {"l2norm": lambda x, **_: torch.nn.functional.normalize(x, dim=-1)}
    )
    before = dict(vars(file))
    with pytest.warns(UserWarning, match="own linear attention runs"):
        assert not stock.intercept(file)
    assert vars(file) == before


def test_a_working_library_keeps_the_calls_that_it_can_take():
    library, ours = mock.Mock(return_value="library"), mock.Mock(return_value="ours")
    with (
        mock.patch.object(stock, "_has_working_library", return_value=True),
        mock.patch.dict(stock._OURS, {layers.DELTA_RULE: ours}),
    ):
        choose = stock._in_front(layers.DELTA_RULE, library, functions.delta_rule)
    calls = (None, True), (hybrids.positions(), True), (None, False)
    found = [choose(**{layers.CALL: layers.LayerCall(*each)}) for each in calls]
    assert found == ["library", "ours", "ours"]


def test_a_forward_of_the_users_is_left_alone():
    model = hybrids.build("qwen3_5_text")
    first, second = (layer.linear_attn for layer in model.model.layers[:2])
    first.forward = lambda *args, **kwargs: type(first).forward(first, *args, **kwargs)
    prepare(by_name(model), adamw(model))
    assert not layers.is_fused(first) and layers.is_fused(second)
    with pytest.raises(overbrim.Unsupported, match="a row of its own"):
        _packed(model, tokens())


@both_kinds
def test_a_forecast_runs_our_operators(kind):
    model, ids = hybrids.build(kind), tokens().cpu()
    with mock.patch.object(operators, "_scan_scratch_numel", return_value=1) as backward:
        overbrim.plan(model, adamw(model), example_inputs={"input_ids": ids, "labels": ids})
    assert backward.call_count == sum(map(layers.has_known_scan, model.modules()))
    assert not any(map(layers.is_fused, model.modules()))
