"""``state_dict()`` means what it does in PyTorch."""

import copy
import gc
import io
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import overbrim
from overbrim.engine.preparation.api import engine_of
from tests.support.training import PLANS, STREAMED, on_ranks, place, prepare
from tests.support.twins import WIDTH, assert_alike, autocast, batch, layers, sgd, train

pytestmark = pytest.mark.any_device


def _train(model, optimizer):
    """Without autocast in fp32, where Overbrim does not round either."""
    with autocast(model.in_bf16):
        loss = model(batch()).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def edits(model, optimizer):
    seen = []
    for edit in (
        lambda x: x.mul_(0.999),
        lambda x: x.data.copy_(torch.eye(WIDTH)),
        lambda x: x.T[1].add_(0.25),
        lambda x: torch.add(x, 0.001, out=x),
    ):
        edit(model.state_dict()["0.weight"])
        seen.append(model[0].weight.detach().clone())
        _train(model, optimizer)
    return seen


def edit_through_numpy(model, optimizer):
    value = model.state_dict()["0.weight"]
    if value.is_cuda:  # The twin's.
        value[0] = 0.5
    else:
        value.numpy()[0] = 0.5
    del value
    output = model[0](batch()).detach() if not model.in_bf16 else model[0].weight.detach().clone()
    _train(model, optimizer)
    return output


def kept_values(model, optimizer):
    live, seen = model.state_dict(), []
    row = live["2.weight"][1]
    for _ in range(3):
        _train(model, optimizer)
        seen += [copy.deepcopy(live), row.clone()]
        model[2].weight.data.mul_(0.999)
        seen.append(torch.tensor(row.tolist()))
    return seen


def both_directions(model, optimizer):
    value, view = model.state_dict()["0.weight"], model[0].weight.detach()
    value.add_(0.001)
    first = view.clone()
    view.add_(0.001)
    return first, value.clone()


def new_data(model, optimizer):
    """Values keep the memory that the parameter leaves, and follow it if it returns."""
    value, old = model.state_dict()["0.weight"], model[0].weight.data
    model[0].weight.data = old * 2
    _train(model, optimizer)
    left = value.clone()
    model[0].weight.data = old
    _train(model, optimizer)
    return left, value


def savers(model, optimizer):
    live = model.state_dict()
    _train(model, optimizer)
    torch.save(live, file := io.BytesIO())
    _train(model, optimizer)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return loaded, safetensors.torch.load(safetensors.torch.save(live))


def check(program, precision):
    def build():
        (model := layers()).in_bf16 = precision == "bf16"
        return model

    for options in (PLANS["device-resident"], STREAMED):
        assert_alike(program, options | {"precision": precision}, build)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "program", [edits, edit_through_numpy, kept_values, both_directions, new_data, savers]
)
def test_values_are_the_models_own(ranks, count, precision, program):
    on_ranks(ranks, count, check, program, precision)


def test_a_move_to_the_cpu_copies_a_value_that_stands_for_a_gpus():
    model = layers()
    _, optimizer = prepare(model, sgd(model), precision="bf16")
    value = model.state_dict()["0.weight"]
    if not torch.cuda.is_available():
        assert value.cpu() is value
        value._overbrim_mirror.stands_for_gpu = True
    expected, best = value.clone(), [value.cpu(), value.detach().to("cpu")]
    train(model, optimizer)
    assert not torch.equal(value, expected) and all(torch.equal(x, expected) for x in best)


def test_buffers_are_the_models_own_too():
    def program(model, optimizer):
        live = model.state_dict()
        live["0.running_mean"].add_(1)
        model(batch())
        return live

    assert_alike(program, {"precision": "fp32"}, lambda: nn.Sequential(nn.BatchNorm1d(WIDTH)))


def check_one_rank_alone(options):
    def program(model, optimizer):
        train(model, optimizer)
        live = model.state_dict() if place()[0] == 0 else {}
        first = copy.deepcopy(live)
        dist.barrier()
        train(model, optimizer)
        return first, live

    assert_alike(program, options | {"timeout": 20})
    dist.barrier()


@pytest.mark.parametrize("plan", PLANS)
def test_one_rank_may_call_it_alone(ranks, plan):
    ranks(2).run(check_one_rank_alone, PLANS[plan])


def check_federated_average():
    model = layers()
    prepare(model, precision="bf16", weights="resident")
    expected = model[0].weight.detach() + 0.0015
    model[0].weight.data.add_(0.001 * (place()[0] + 1))
    for value in model.state_dict().values():
        dist.all_reduce(value)
        value.div_(2)
    torch.testing.assert_close(model[0].weight.detach(), expected, rtol=0, atol=1e-7)


def test_a_collective_on_its_values_reaches_the_model(ranks):
    ranks(2).run(check_federated_average)


@pytest.mark.parametrize("steps", [0, 1])
def test_values_outlive_the_model_and_then_let_it_go(steps):
    model = layers()
    _, optimizer = prepare(model, sgd(model), precision="bf16", **STREAMED)
    live, engine = model.state_dict(), weakref.ref(engine_of(model, ""))
    train(model, optimizer, steps)
    expected = {name: param.detach().clone() for name, param in model.named_parameters()}
    del _, model, optimizer
    gc.collect()
    assert (engine() is not None) == bool(steps)
    torch.testing.assert_close(live, expected, rtol=0, atol=0, check_device=False)
    assert engine() is None


def test_an_edit_of_a_quantized_value_is_refused():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2)))
    prepare(model, quantize="int8")
    model.state_dict()["0.0.weight"].data.mul_(2)
    with pytest.raises(overbrim.Unsupported, match="quantized weight cannot be changed"):
        model(torch.ones(64))
