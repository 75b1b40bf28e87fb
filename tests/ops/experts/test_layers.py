"""Prepared mixtures against Transformers' and peft's own code."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize

from overbrim.ops.experts import adapters
from tests.blocks.test_long_batches import small_tiles
from tests.support.mixtures import (
    IN_PIECES,
    adapted,
    case,
    gpt_oss,
    lora_config,
    qwen,
    routed_calls,
    stacks_of,
)
from tests.support.training import (
    STREAMED,
    Loop,
    adamw,
    assert_same,
    check,
    on_ranks,
    prepare,
    train,
)
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
SHORT = Loop(steps=2, accumulate=1)
BUILDS = {
    "qwen": qwen,
    "gpt_oss": gpt_oss,
    "qwen-lora": adapted,
    "gpt_oss-lora": partial(adapted, gpt_oss),
    "router-loss": partial(qwen, output_router_logits=True, router_aux_loss_coef=0.5),
}


def tokens():
    return torch.randint(32, (2, 12), generator=torch.Generator().manual_seed(0)).to(device())


def twins(build, **options):
    torch.manual_seed(0)
    plain = build().to(device())
    model = copy.deepcopy(plain)
    prepare(model, adamw(model), **IN_PIECES | STREAMED | options)
    return model, plain


def loss_and_gradients(model):
    model.zero_grad()
    (loss := model(tokens(), labels=tokens()).loss).backward()
    return loss, {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def _train_with_no_changed_stack(name, options, tiled=False):
    plain = train(case(BUILDS[name]), SHORT)
    refuse = mock.patch.object(parametrize, "register_parametrization", side_effect=AssertionError)
    with refuse, routed_calls() as calls, small_tiles(4 if tiled else 4096) as parts:
        assert_same(train(case(BUILDS[name]), SHORT, IN_PIECES | options), plain)
    return len(calls), {type(part).__name__ for part in parts}


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize(
    ("count", "options"), [(1, {}), (2, STREAMED | {"activations": "recompute"})], ids=str
)
def test_training_is_plain_pytorchs(ranks, name, count, options):
    assert all(n for n, _ in on_ranks(ranks, count, _train_with_no_changed_stack, name, options))


@pytest.mark.parametrize(
    ("name", "part"),
    [("router-loss", "Qwen3MoeExperts"), ("gpt_oss-lora", "ParamWrapper")],
)
def test_experts_are_tiled(name, part):
    options = STREAMED | {"activations": "offload"}
    assert part in _train_with_no_changed_stack(name, options, tiled=True)[1]


@contextmanager
def without_generated_code():
    """Trace and partition blocks as usual, but run the graphs as they are. Yield a list of them."""
    from functorch.compile import make_boxed_func

    from overbrim.platform.torch_private import inductor

    graphs = []

    def without_code(graph, inputs, **_):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    partitioned = partial(inductor.compile_fx, inner_compile=without_code)
    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with mock.patch.object(inductor, "compile_fx", partitioned), uncached:
        yield graphs


@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize("name", ["qwen", "gpt_oss-lora"])
def test_all_blocks_share_one_graph_which_recomputes_no_routing(name):
    options = IN_PIECES | STREAMED | {"compile": True, "activations": "recompute"}
    with without_generated_code() as graphs:
        check(case(BUILDS[name]), options, SHORT)
    # A forward and a backward. Of gpt-oss's two blocks, one has a sliding window.
    assert len(graphs) == (4 if "gpt_oss" in name else 2)
    forward, backward = (each.code for each in graphs[-2:])
    assert "sort_choices" in forward and "aten.topk" in forward
    assert "sort_choices" not in backward and "aten.topk" not in backward
    # One for each projection, and one for what the bias adds to the gradient of routing weights.
    assert backward.count("overbrim.routed_linear") == 2 + ("gpt_oss" in name)


@pytest.mark.parametrize("name", ["qwen", "qwen-lora", "gpt_oss-lora"])
def test_bf16_is_as_near_to_fp32_as_autocast_is(name):
    def build():
        model = BUILDS[name]()
        for param in model.parameters():
            param.data = param.data.bfloat16().float()
        for layer in (m for m in model.modules() if hasattr(m, "top_k")):
            layer.top_k = len(layer.weight)  # Rounding then changes no choice.
        return model

    model, plain = twins(build, precision="bf16")
    exact = loss_and_gradients(plain)[1]
    plain.set_experts_implementation("eager")  # The grouped matmul ignores autocast.
    with torch.autocast(torch.device(device()).type, torch.bfloat16):
        found = [loss_and_gradients(each)[1] for each in (model, plain)]
    ours, autocast = (sum((g[n] - x).norm() / x.norm() for n, x in exact.items()) for g in found)
    assert ours < 1.5 * autocast


def test_adapters_may_be_switched_disabled_and_merged():
    pytest.importorskip("peft", "0.19", "older releases take one adapter on parameters")

    def build():
        model = adapted()
        model.add_adapter("other", lora_config(r=3))
        model.base_model.set_adapter(["default", "other"])
        return model

    def program(model):
        found = [loss_and_gradients(model)]
        model.set_adapter("other")
        found.append(loss_and_gradients(model))
        with model.disable_adapter():
            found.append(model(tokens()).logits)
        model.merge_adapter()
        found.append(model(tokens()).logits)
        with model.disable_adapter():  # Its forward unmerges.
            found.append(model(tokens()).logits)
        return [*found, model.merge_and_unload()(tokens()).logits]

    with routed_calls() as calls:
        torch.testing.assert_close(*map(program, twins(build)))
    assert len(calls) == 12


def test_a_hook_inside_the_wrappers_sees_the_adapted_stack():
    def program(model):
        seen, mlp = [], model.base_model.model.model.layers[0].mlp
        inner = mlp.experts.get_base_layer()
        inner.register_forward_hook(lambda m, args, out: seen.append((m.down_proj + 0, *args, out)))
        mlp.gate.register_forward_hook(lambda m, args, out: seen.append(out))
        return loss_and_gradients(model), seen

    torch.testing.assert_close(*map(program, twins(adapted)))


@pytest.mark.parametrize("change", ["implementation", "forward", "layout"])
def test_other_code_than_the_stock_one_runs_as_written(change):
    models = twins(adapted)
    for model in models:
        if change == "implementation":
            model.set_experts_implementation("eager")
        for layer in model.base_model.model.model.layers if change == "forward" else ():
            inner = layer.mlp.experts.get_base_layer()
            inner.forward = partial(lambda own, *args: 2 * own(*args), inner.forward)
    known = mock.patch.object(adapters, "_has_known_layout", lambda *_: change != "layout")
    with routed_calls() as calls, known:
        torch.testing.assert_close(*map(loss_and_gradients, models))
    assert not calls


def test_a_choice_past_the_last_expert_adds_nothing():
    model, plain = twins(qwen)
    hidden, weights = torch.randn(3, 64, device=device()), torch.rand(3, 2, device=device())
    chosen = torch.tensor([[0, 8], [8, 8], [7, 2]], device=device())
    found = model.model.layers[0].mlp.experts(hidden, chosen, weights)
    expected = plain.model.layers[0].mlp.experts(hidden, chosen % 8, weights * (chosen < 8))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 1 << 22, "weights": "resident"}], ids=str)
def test_merging_before_backward_raises(options):
    model, _ = twins(partial(adapted, target_modules=[]), **options)
    loss = model(tokens(), labels=tokens()).loss
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def _edit_through_data(edit, dtype, options):
    precision = "fp32" if dtype is torch.float32 else "bf16"
    model, _ = twins(lambda: adapted().to(dtype), precision=precision, **options)
    stack = stacks_of(model)[-1]
    wanted, earlier = loss_and_gradients(model)[1], stack.data

    model.zero_grad()
    loss = model(tokens(), labels=tokens()).loss
    assert stack.data.norm() > 0  # Reading is no edit.
    loss.backward()
    torch.testing.assert_close({n: model.get_parameter(n).grad.clone() for n in wanted}, wanted)

    loss = model(tokens(), labels=tokens()).loss
    if edit == "assign":
        stack.data = 3 * stack.data
    else:
        (earlier if edit == "earlier alias" else stack.data)[3:].mul_(3)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|A weight or buffer"):
        loss.backward()


@pytest.mark.parametrize("edit", ["in place", "earlier alias", "assign"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "resident"},
        {"chunk_size": 1 << 22},
        {"chunk_size": 1 << 22, "weights": "resident"},
        {"activations": "recompute"},
    ],
    ids=str,
)
def test_editing_an_adapted_stack_through_data_before_backward_raises(edit, dtype, options):
    """peft's own code saves a copy, so there the gradients are those of the unedited stack."""
    _edit_through_data(edit, dtype, options)


def test_on_two_ranks_an_edit_through_data_before_backward_raises(ranks):
    on_ranks(ranks, 2, _edit_through_data, "in place", torch.float32, {})


def test_decoding_runs_on_the_routed_rows():
    model, plain = twins(adapted)
    model.set_experts_implementation("batched_mm")  # As Transformers 5.17 does on a GPU.
    options = {"input_ids": tokens(), "max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    with routed_calls() as calls:
        assert torch.equal(model.generate(**options), plain.generate(**options))
    assert len(calls) == 2 * 3


def test_the_user_may_compile_a_block_with_adapted_experts():
    compiled, eager = (twins(adapted, precision="bf16")[0] for _ in range(2))
    for layer in compiled.base_model.model.model.layers:
        layer.compile(backend="eager")
    torch.testing.assert_close(*map(loss_and_gradients, (compiled, eager)))
