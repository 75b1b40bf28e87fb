"""What writes to or aliases a weight, a gradient or optimizer state is carried out, or raises."""

from collections import Counter
from itertools import product

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import overbrim
from tests.engine.edits.programs import VIEWS, WRITERS, check_program
from tests.engine.test_loop import WIDTH, Pair
from tests.support.training import PLANS, STREAMED, adamw, on_ranks
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
TWO_PLANS = [PLANS["device-resident"], STREAMED]


def check_programs(seeds, precision):
    outcomes = Counter(check_program(seed, precision) for seed in seeds)
    assert outcomes["matched"] > 4 * outcomes["refused"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("count", "seeds"), [(1, range(280)), (2, range(280, 301))])
def test_random_programs_match_plain_pytorch_or_raise(ranks, count, seeds, precision):
    assert {"set_", "t_", "__imul__"} <= dict(WRITERS).keys() and "view" in dict(VIEWS)
    on_ranks(ranks, count, check_programs, seeds, precision)


@pytest.mark.parametrize("seed", [4530, 4760])
def test_programs_that_once_went_wrong(seed):
    assert check_program(seed, "bf16") == "matched"


def check_gradient_buffer(options):
    pair, flats = Pair(options), {}

    def assign(model, optimizer):
        sizes = [param.numel() for param in model.parameters()]
        flats[model] = torch.zeros(sum(sizes), device=device())
        for param, part in zip(model.parameters(), flats[model].split(sizes), strict=True):
            param.grad = part.view_as(param)

    pair.both(assign)
    for _ in range(3):
        pair.backward()
        pair.backward()
        pair.both(lambda model, optimizer: flats[model].mul_(0.5))
        pair.both(lambda model, optimizer: (optimizer.step(), flats[model].zero_()))
    pair.both(lambda model, optimizer: model.state_dict())


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("options", TWO_PLANS)
def test_a_flat_buffer_as_the_gradients_is_added_to_and_read(ranks, count, options):
    on_ranks(ranks, count, check_gradient_buffer, options)


@pytest.mark.parametrize("options", TWO_PLANS)
def test_assignment_to_a_parametrized_weight(options):
    def build():
        inner = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), inner)

    pair = Pair(options, build=build)
    for _ in range(2):
        pair.both(lambda model, _: setattr(model[1], "weight", torch.eye(WIDTH, device=device())))
        pair.backward()
        pair.backward()
        pair.step()


@pytest.mark.parametrize("options", TWO_PLANS)
def test_a_graph_keeps_the_weights_that_data_replaced(options):
    def perturbed_backward(model, optimizer):
        clean = [param.data.clone() for param in model.parameters()]
        for param in model.parameters():
            param.data.add_(0.1)
        loss = model(pair.batch(0)).square().mean()
        for param, values in zip(model.parameters(), clean, strict=True):
            param.data = values
        loss.backward()

    pair = Pair(options)
    pair.both(perturbed_backward)
    pair.step()


@pytest.mark.parametrize("options", TWO_PLANS)
def test_a_resized_weight_is_refused(options):
    weight = (pair := Pair(options)).ours[2].weight
    weight.data = weight.new_ones(WIDTH + 1, WIDTH)
    for use in (lambda: weight.sum().backward(), pair.optimizer.step):
        with pytest.raises(overbrim.Unsupported, match="another shape"):
            use()


@pytest.mark.parametrize("options", TWO_PLANS)
def test_the_gradient_of_a_reshaped_weight_waits_for_its_shape(options):
    pair = Pair(options)
    pair.backward()
    weight, other = pair.ours[2].weight, pair.ours[0][0].weight
    earlier = weight.data
    weight.data = earlier[None]
    with pytest.raises(overbrim.Unsupported, match="another shape"):
        weight.grad.view(torch.int32)
    with pytest.raises(overbrim.Unsupported, match="another shape"):
        weight.grad.data = earlier.clone()
    weight.data = earlier
    pair.both(lambda model, _: model[2].weight.grad.view(torch.int32).view(torch.float32).mul_(2))
    weight.data = earlier[None]
    other.grad.view(torch.int32)  # Which would send the first one back to its shards.
    weight.data = earlier
    pair.step()


def _two_squares():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def _swap(a, b):
    a.data, b.data = b.data, a.data


def _tie(a, b):
    b.data = a.data


def _tie_to_a_third(a, b):
    a.data = b.data = a.detach() * 0.5


def check_views_follow(options, change):
    pair, views = Pair(options, build=_two_squares), {}

    def rebind(model, _):
        views[model] = [model[0].weight.detach(), model[2].weight.detach()[1]]
        with torch.no_grad():
            change(model[0].weight, model[2].weight)

    pair.both(rebind)
    for _ in range(2):
        pair.backward(), pair.step()
        pair.both(lambda model, _: views[model])


def _transpose(a, _):
    a.t_()


@pytest.mark.parametrize("change", [_swap, _transpose])
@pytest.mark.parametrize("count", [1, 2])
def test_views_follow_a_weight_that_is_rebound_within_its_chunk(ranks, count, change):
    for options in TWO_PLANS:
        on_ranks(ranks, count, check_views_follow, options | {"chunk_size": 4096}, change)


def check_tied_by_data(options, tie):
    pair = Pair(options, build=_two_squares)
    pair.both(lambda model, _: tie(model[0].weight, model[2].weight))
    pair.backward()
    with pytest.raises(overbrim.Unsupported, match=r"\d.weight and \d.weight .* the same memory"):
        pair.optimizer.step()
    pair.both(lambda model, _: setattr(model[2].weight, "data", model[2].weight.data.clone()))
    pair.step()


@pytest.mark.parametrize("tie", [_tie, _tie_to_a_third])
@pytest.mark.parametrize("count", [1, 2])
def test_a_step_on_weights_that_were_tied_by_data_is_refused(ranks, count, tie):
    for options, chunk_size in product(TWO_PLANS, (64, 4096)):
        on_ranks(ranks, count, check_tied_by_data, options | {"chunk_size": chunk_size}, tie)


SOURCES = {
    "weight": lambda param, _: param.data,
    "grad": lambda param, _: param.grad,
    "state": lambda param, optimizer: optimizer.state[param]["momentum_buffer"],
}
TARGETS = {
    "weight": lambda param, _, x: setattr(param, "data", x),
    "grad": lambda param, _, x: setattr(param, "grad", x),
    "state": lambda param, optimizer, x: optimizer.state[param].update(momentum_buffer=x),
}


@pytest.mark.parametrize("options", TWO_PLANS)
@pytest.mark.parametrize(
    ("target", "source"),
    [("weight", "state"), ("grad", "weight"), ("grad", "state"), *product(["state"], SOURCES)],
)
def test_a_step_on_aliased_tensors_is_refused_until_one_is_cloned(options, target, source):
    def assign(model, optimizer, *, clone=True):
        values = SOURCES[source](model[0].weight, optimizer)
        TARGETS[target](model[2].weight, optimizer, values.clone() if clone else values)

    pair = Pair(options, build=_two_squares)
    pair.backward(), pair.step(), pair.backward()
    assign(pair.ours, pair.optimizer, clone=False)
    with pytest.raises(overbrim.Unsupported, match="clone"):
        pair.optimizer.step()
    pair.both(assign)
    pair.step()


@pytest.mark.parametrize("options", TWO_PLANS)
def test_a_frozen_weight_follows_the_one_whose_data_it_was_given(options):
    def build():
        (model := _two_squares())[2].requires_grad_(False)
        return model

    pair = Pair(options, build=build)
    pair.both(lambda model, _: _tie(model[0].weight, model[2].weight))
    for _ in range(3):
        pair.backward(), pair.step()


@pytest.mark.parametrize("options", TWO_PLANS)
def test_a_huge_finite_gradient_is_stepped(options):
    pair = Pair(options)
    pair.both(lambda model, _: (model(pair.batch(0)).square().mean() * 1e25).backward())
    pair.both(lambda model, _: [p.grad.mul_(1e-25).norm() for p in model.parameters()])
    pair.step()


def check_state_mapping(options, folder):
    def halve(model, optimizer):
        for state in optimizer.state.values():
            state["exp_avg"].detach_().mul_(0.5)

    def move(model, optimizer):
        optimizer.state = {p: dict(state) for p, state in optimizer.state.items()}

    pair, kept = Pair(options, adamw), {}
    for act in (
        lambda model, optimizer: (len(optimizer.state), bool(optimizer.state)),
        lambda model, optimizer: kept.setdefault(model, optimizer.state[model[2].weight]),
        lambda model, optimizer: get_optimizer_state_dict(model, optimizer)["state"],
        halve,
        lambda model, optimizer: kept[model],
        lambda model, optimizer: optimizer.state.pop(model[2].bias),
        move,
    ):
        pair.both(act)
        pair.backward()
        pair.step()
    pair.both(halve)
    overbrim.save(folder, pair.ours, pair.optimizer)
    pair.optimizer.state.clear()
    overbrim.load(folder, pair.ours, pair.optimizer)
    pair.both(lambda model, optimizer: optimizer.state_dict()["state"])


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("options", TWO_PLANS)
def test_optimizer_state_is_a_true_mapping(ranks, count, options, tmp_path):
    on_ranks(ranks, count, check_state_mapping, options, tmp_path)
