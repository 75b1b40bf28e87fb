"""``add_param_group``, and parameters that were frozen at ``prepare``, against plain PyTorch."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import overbrim
from tests.engine.optimizer.test_generic_optimizers import CLOSE, Net, backward, train
from tests.engine.placement.test_replanning import STATE_BYTES, WIDTH, network
from tests.support.metered import on_cpu, small_gpu
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, on_ranks, place, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
ADAMW = partial(optim.AdamW, lr=0.01, eps=1e-4)
KINDS = {"AdamW": ADAMW, "Adafactor": optim.Adafactor, "Prodigy": OPTIMIZERS["Prodigy"]}
OPTIONS = PLANS | {"auto": {"chunk_size": 4000}, "disk": ALL_ON_DISK}


def build(kind, options=None):
    """``first`` is frozen and in the optimizer, ``rare`` frozen and not, ``gain`` merely not."""
    model = Net() if options else Net().to(device())
    model.first.requires_grad_(False), model.rare.requires_grad_(False)
    optimizer = KINDS[kind]([*model.last.parameters(), *model.first.parameters()])
    return prepare(model, optimizer, **options) if options else (model, optimizer)


def unfreeze_gradually(model, optimizer, players):
    results = [train(model, optimizer, range(2), players)]
    model.first.weight.requires_grad_(True)
    results.append(train(model, optimizer, range(2, 4), players))
    backward(model, 0, players)  # Gradients that have accumulated survive it.
    added = [model.gain, model.rare.weight.requires_grad_(True)]
    optimizer.add_param_group({"params": added, "weight_decay": 0.2})
    return [*results, train(model, optimizer, range(4, 6), players)]


def check_gradual(kind, plan):
    rank, count = place()
    ours = unfreeze_gradually(*build(kind, OPTIONS[plan]), [rank])
    torch.testing.assert_close(ours, unfreeze_gradually(*build(kind), range(count)), **CLOSE)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("kind", "plan"),
    [*(("AdamW", plan) for plan in OPTIONS), ("Adafactor", "host-resident"), ("Prodigy", "auto")],
)
def test_gradual_unfreezing_matches_plain_pytorch(ranks, count, kind, plan):
    on_ranks(ranks, count, check_gradual, kind, plan)


def check_resume(kind, folder):
    results = []
    for options, players in [(STREAMED, [place()[0]]), (None, range(place()[1]))]:
        model, optimizer = build(kind, options)
        model.first.requires_grad_(True)
        train(model, optimizer, range(2), players)
        model.zero_grad()
        if options:
            overbrim.save(folder, model, optimizer)
            model, optimizer = build(kind, PLANS["device-resident"])
            overbrim.load(folder, model, optimizer)
            model.first.requires_grad_(True)
        results.append(train(model, optimizer, range(2, 4), players))
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize(("kind", "count"), [("AdamW", 2), ("Prodigy", 1)])
def test_a_load_keeps_the_state_of_what_is_frozen_again(ranks, tmp_path, kind, count):
    on_ranks(ranks, count, check_resume, kind, tmp_path)


def test_two_optimizers_share_an_unfrozen_chunk():
    results = []
    for options in ({"chunk_size": 4000, "state": "host"}, None):
        model, adamw = build("AdamW", None)
        sgd = optim.SGD([model.gain], lr=0.1, momentum=0.9)
        if options:
            prepare(model, [adamw, sgd], **options)
        model.requires_grad_(True)
        sgd.add_param_group({"params": model.rare.parameters()})
        for step in range(3):
            backward(model, step, [0])
            adamw.step(), sgd.step(), model.zero_grad()
        results.append(dict(model.state_dict()))
        if options:
            with pytest.raises(overbrim.Unsupported, match=r"last\.weight belongs to AdamW"):
                sgd.add_param_group({"params": [model.last.weight]})
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"moments": "int8"}, {"state": "host"}])
def test_bf16_goes_on_as_if_it_had_been_trainable_from_the_start(options):
    results = []
    for frozen in (True, False):
        model = Net().bfloat16()
        model.first.requires_grad_(not frozen)
        _, optimizer = prepare(model, ADAMW(model.parameters()), precision="bf16", **options)
        model.requires_grad_(True)
        results.append(train(model, optimizer, range(1 if "moments" in options else 3)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's budget includes activations")
def test_the_plan_makes_room_or_refuses_with_nothing_changed():
    budgets = {"device_memory": 5000, "chunk_size": 600}
    model, optimizer = build("AdamW", budgets)
    before = overbrim.stats(model)
    ours = unfreeze_gradually(model, optimizer, [0])
    torch.testing.assert_close(ours, unfreeze_gradually(*build("AdamW"), [0]), **CLOSE)
    after = overbrim.stats(model)
    assert after.device_bytes <= 5000 and after.host_bytes > before.host_bytes

    model, optimizer = build("AdamW", budgets | {"host_memory": before.host_bytes + 100})
    with pytest.raises(overbrim.DoesNotFit, match=r"no room to train rare\.weight"):
        optimizer.add_param_group({"params": model.rare.requires_grad_(True).parameters()})
    model.rare.requires_grad_(False)
    assert len(optimizer.param_groups) == 1
    torch.testing.assert_close(train(model, optimizer, range(2)), ours[0], **CLOSE)


def check_new_parameter():
    results = []
    for options in (STREAMED, None):
        model, optimizer = build("AdamW", options)
        model.shift = nn.Parameter(torch.ones(7, device=device()))
        model.last.register_forward_hook(lambda _, args, out, shift=model.shift: out + shift)
        optimizer.add_param_group({"params": [model.shift]})
        results.append(train(model, optimizer, range(3)))
    torch.testing.assert_close(*results, **CLOSE)


def check_refusals_on_ranks():
    with pytest.raises(overbrim.Unsupported, match="made after prepare"):
        check_new_parameter()
    model, optimizer = build("AdamW", PLANS["device-resident"])
    model.rare.requires_grad_(True)
    backward(model, 1, [place()[0]])
    with pytest.raises(overbrim.Unsupported, match="not averaged"):
        optimizer.add_param_group({"params": model.rare.parameters()})


def test_a_parameter_made_after_prepare_trains_in_a_single_process(ranks):
    check_new_parameter()
    ranks(2).run(check_refusals_on_ranks)


def test_a_gradient_from_before_the_group_was_added_counts():
    results = []
    for options in (STREAMED, None):
        model, optimizer = build("AdamW", options)
        model.rare.requires_grad_(True)
        backward(model, 1, [0])
        optimizer.add_param_group({"params": model.rare.parameters()})
        results.append(train(model, optimizer, [1]))
    torch.testing.assert_close(*results, **CLOSE)


@on_cpu
@pytest.mark.parametrize("kind", ["AdamW", "Prodigy"])
def test_the_plan_is_fitted_again_to_the_activations_of_more_layers(kind):
    capacity, results, host_bytes = int(0.7 * STATE_BYTES), [], []
    batch = torch.randn(48, WIDTH)
    for ours in (True, False):
        model = network()
        model[:10].requires_grad_(False)
        optimizer = KINDS[kind](model.parameters())
        with small_gpu(capacity if ours else 10 * capacity) as allocator:
            if ours:
                overbrim.prepare(model, optimizer, overbrim.Config(device_memory=capacity))
            for step in range(4):
                model.requires_grad_(True) if step == 2 else None
                with allocator:
                    model(batch).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
                host_bytes += [overbrim.stats(model).host_bytes] if ours else []
        results.append(dict(model.state_dict()))
    torch.testing.assert_close(*results, **CLOSE)
    assert host_bytes[1] == 0 < host_bytes[3]
