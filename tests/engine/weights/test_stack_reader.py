"""Frozen stacks of experts, fetched and dequantized in pieces."""

import warnings
from functools import partial
from unittest import mock

import peft
import pytest
import torch

import overbrim
from overbrim.chunks.chunk import Chunk
from overbrim.engine.preparation.api import engine_of
from tests.ops.experts.test_layers import SHORT, loss_and_gradients, tokens, twins
from tests.support.architectures import small_model
from tests.support.mixtures import (
    IN_PIECES,
    adapted,
    case,
    gpt_oss,
    lora_config,
    qwen,
    stacks_of,
    with_rounded_base,
)
from tests.support.training import (
    ALL_ON_DISK,
    STREAMED,
    adamw,
    assert_same,
    on_ranks,
    prepare,
    train,
)

pytestmark = pytest.mark.any_device
PLANS = {
    "resident": {},
    "streamed": STREAMED | {"activations": "recompute"},
    "disk": ALL_ON_DISK | {"host_memory": "64KiB"},
}


def _train_with_no_whole_stack(plan, kind):
    """Return the names of the stacks that had a whole buffer."""
    plain = train(case(with_rounded_base, adapted, kind) if kind else case(adapted), SHORT)
    names, real = set(), Chunk.attach

    def attach(chunk, buffer):
        names.update(slot.name for slot in chunk.slots if len(slot.shape) == 3)
        real(chunk, buffer)

    with mock.patch.object(Chunk, "attach", attach):
        ours = train(case(adapted), SHORT, IN_PIECES | PLANS[plan] | {"quantize": kind})
    assert_same(ours, plain)
    return names


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("plan", "kind"),
    [("resident", "nf4"), ("streamed", "int8"), ("streamed", None), ("disk", "nf4")],
)
def test_no_stack_is_ever_whole_on_the_device(ranks, count, plan, kind):
    assert not any(on_ranks(ranks, count, _train_with_no_whole_stack, plan, kind))


def test_experts_that_do_not_divide_among_the_ranks_travel_whole(ranks):
    assert all(ranks(3).run(_train_with_no_whole_stack, "streamed", "nf4"))


def test_a_budget_smaller_than_one_stack_is_enough():
    model = adapted(partial(qwen, num_experts=64), target_parameters=None)
    budget_bytes = stacks_of(model)[1].nbytes // 2
    with warnings.catch_warnings(action="error"):
        prepare(model, adamw(model), **IN_PIECES, device_memory=budget_bytes, quantize="nf4")
        loss_and_gradients(model)
    assert overbrim.stats(model).peak_device_bytes <= budget_bytes


def test_backward_reuses_the_pieces_that_a_recomputation_fetched():
    model, _ = twins(adapted, activations="recompute")
    fetcher = engine_of(model, "").param_fetcher
    # Room for all the pieces of one block, but not of two.
    fetcher.window_bytes = int(1.5 * sum(stack.nbytes for stack in stacks_of(model)[:2]))
    loss_and_gradients(model)
    loss = model(tokens(), labels=tokens()).loss
    with mock.patch.object(fetcher, "_fetch", wraps=fetcher._fetch) as fetch:
        loss.backward()
    pieces = [call.args[0] for call in fetch.call_args_list if not call.args[0].slots]
    assert pieces and len(pieces) == len(set(pieces))


def _edit_between_steps(precision):
    def program(model):
        found, (first, second, *_) = [loss_and_gradients(model)], stacks_of(model)
        with torch.no_grad():
            first.mul_(2)
        second.data[3:] = 0
        found.append(loss_and_gradients(model))
        model.load_state_dict({name: 0.5 * x.clone() for name, x in model.state_dict().items()})
        return [*found, loss_and_gradients(model)]

    model, plain = twins(adapted, precision=precision)
    if precision != "fp32":  # The reference is then a model that uses its stacks whole.
        plain, _ = twins(adapted, precision=precision, chunk_size=1 << 22)
    torch.testing.assert_close(program(model), program(plain))


@pytest.mark.parametrize(("count", "precision"), [(1, "fp32"), (2, "fp32"), (1, "bf16")])
def test_edits_reach_the_pieces(ranks, count, precision):
    on_ranks(ranks, count, _edit_between_steps, precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_edit_before_backward_raises(precision):
    model, _ = twins(adapted, precision=precision)
    loss = model(tokens(), labels=tokens()).loss
    with torch.no_grad():
        stacks_of(model)[-1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def _unfreeze():
    results = []
    for prepared in (True, False):
        torch.manual_seed(0)
        model = adapted().to(tokens().device)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        if prepared:
            prepare(model, optimizer, **IN_PIECES | STREAMED)
        for step in range(3):
            if step == 1:
                optimizer.add_param_group({"params": [stacks_of(model)[0].requires_grad_()]})
            loss_and_gradients(model)
            optimizer.step()
        results.append({name: x.cpu().clone() for name, x in model.state_dict().items()})
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("count", [1, 2])
def test_an_unfrozen_stack_trains(ranks, count):
    on_ranks(ranks, count, _unfreeze)


def _hybrid():
    model = small_model("qwen3_5_moe_text")
    return peft.get_peft_model(model, lora_config(target_modules=["in_proj_qkv", "q_proj"]))


@pytest.mark.parametrize(
    ("build", "kind"),
    [(adapted, "nf4"), (partial(adapted, gpt_oss), "mxfp4"), (_hybrid, "int8")],
    ids=["qwen", "gpt_oss", "hybrid"],
)
def test_a_resumed_run_goes_on_exactly(build, kind, tmp_path):
    def start():
        torch.manual_seed(0)
        model = build()
        return prepare(model, adamw(model), **IN_PIECES, precision="bf16", quantize=kind)

    def step(model, optimizer):
        found = loss_and_gradients(model)
        optimizer.step()
        return found

    first, second = start(), start()
    step(*first)
    overbrim.save(tmp_path / "run", *first)
    overbrim.load(tmp_path / "run", *second)
    for _ in range(2):
        torch.testing.assert_close(step(*second), step(*first), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_pieces_that_were_fetched_before_an_edit_are_dropped(precision):
    model, _ = twins(adapted, precision=precision)
    whole, _ = twins(adapted, precision=precision, chunk_size=1 << 22)
    engine = engine_of(model, "")
    engine.param_fetcher.window_bytes = 1 << 22  # Pieces stay beside the whole stack.
    for each in (model, whole):
        each(tokens())
        with torch.no_grad():
            stack = stacks_of(each)[0].mul_(2)
        if each is model:
            chunk = engine.slot_of(stack).chunk
            others = [c for c in engine.param_fetcher._transfers.by_index if c is not chunk]
            engine.param_fetcher.evict_one(spare=others)
    torch.testing.assert_close(model(tokens()).logits, whole(tokens()).logits)


def _step_between_forward_and_backward():
    torch.manual_seed(0)
    model = adapted()
    model, optimizer = prepare(model, adamw(model), **IN_PIECES | STREAMED, precision="bf16")
    with torch.no_grad():
        stacks_of(model)[0].mul_(2)
    loss = model(tokens(), labels=tokens()).loss
    optimizer.step()  # It has no gradient, and only merges the ranks' edits.
    loss.backward()
    found = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(found, loss_and_gradients(model)[1])


def test_an_edit_before_forward_may_be_merged_after_it(ranks):
    ranks(2).run(_step_between_forward_and_backward)
