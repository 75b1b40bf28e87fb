import functools
import gc
import random
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import overbrim
from overbrim import rng
from overbrim.blocks import rng_state
from overbrim.memory import pinned_pool
from overbrim.memory.runtime import runtime_for
from tests.support import training
from tests.support.training_cases import Case, _regress, device

pytestmark = pytest.mark.any_device
both = pytest.mark.parametrize("offload", [False, True])
Pair = namedtuple("Pair", "left right")


@dataclass
class Box:
    content: object


def directly(fn, *args, **kwargs):
    return fn(*args, **kwargs)


def noisy(layer, x):
    x = F.dropout(layer(x), 0.3)
    for name in ("a", "b", "a"):
        with rng.use(name):
            x = F.dropout(x.sin(), 0.3)
    return x * (1 + random.random())


def in_streams(call, layer, x):
    for _ in range(3):
        x = call(noisy, layer, x)
    return x


def in_the_current_stream(call, layer, x):
    rng_state.switch("a")
    x = call(noisy, layer, x)
    rng_state.switch("b")
    return x


def under_autocast(call, layer, x):
    with torch.autocast(device().type, torch.bfloat16):
        return call(noisy, layer, x).float()


def nested_values(call, layer, x):
    def fn(pair, *, named):
        same = pair.left is named["box"].content[0]
        return {"out": [layer(pair.left).sin() * pair.right * same, None], "n": named["n"]}

    return call(fn, Pair(x, x.cos()), named={"box": Box([x]), "n": 3})["out"][0]


def nested_calls(call, layer, x):
    return call(lambda x: in_streams(call, layer, x.sin()).cos(), x)


def within_torch_checkpoint(call, layer, x):
    return checkpoint(lambda x: call(lambda h: layer(h).sin(), x.sin()), x, use_reentrant=False)


def strided(call, layer, x):
    return call(lambda a, b: (a @ layer.weight).sin().sum(1) * b, x.T[1:, :], x[0, :1].expand(7))


def no_input_gradient(call, layer, x):
    return call(noisy, layer, x.detach())


def edited_inside(call, layer, x):
    return call(lambda h: layer(h.mul_(2)).sin(), x + 1)


def edited_afterwards(call, layer, x):
    x = x + 1
    x += call(lambda h: layer(h * 2).sin(), x)
    return x


def own_generator(call, layer, x):
    generator = torch.Generator().manual_seed(1)
    return call(lambda h: layer(h) * torch.rand(8, generator=generator).to(h.device), x)


def gradient_inside(call, layer, x):
    def fn(h):
        return torch.autograd.grad(layer(h).sin().sum(), h, create_graph=True)[0].sin()

    return call(fn, x)


def with_buffers(call, layer, x):
    norms = nn.Sequential(nn.utils.parametrizations.spectral_norm(layer), nn.BatchNorm1d(8))
    layer.norm = norms[1].to(device())
    x = call(norms, x)
    norms.eval()
    return x


def backward(loss, leaves):
    loss.backward()


def twice(loss, leaves):
    loss.backward(retain_graph=True)
    loss.backward()


def second_order(loss, leaves):
    slopes = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    sum(slope.square().sum() for slope in slopes).backward()


def outcome(scenario, call, differentiate):
    torch.manual_seed(0)
    random.seed(0)
    rng.reset()
    rng.add("a", 1)
    rng.add("b", 2)
    layer = nn.Linear(8, 8).to(device())
    x = torch.randn(8, 8, device=device(), requires_grad=True)
    out = scenario(call, layer, x)
    leaves = [x, *layer.parameters()]
    differentiate(out.square().sum(), leaves)
    grads = [leaf.grad for leaf in leaves]
    return out, grads, list(layer.buffers()), rng_state.snapshot(), random.random()


@both
@pytest.mark.parametrize("differentiate", [backward, twice, second_order])
@pytest.mark.parametrize(
    "scenario",
    [
        in_streams,
        in_the_current_stream,
        under_autocast,
        nested_values,
        nested_calls,
        within_torch_checkpoint,
        strided,
        no_input_gradient,
        edited_inside,
        edited_afterwards,
        own_generator,
        gradient_inside,
        with_buffers,
    ],
)
def test_equals_the_plain_run_bit_for_bit(scenario, differentiate, offload):
    ours = outcome(scenario, functools.partial(overbrim.recompute, offload=offload), differentiate)
    torch.testing.assert_close(ours, outcome(scenario, directly, differentiate), rtol=0, atol=0)


@both
def test_memory_is_freed(offload):
    storages = []

    def fn(x):
        hidden = x.sin()
        storages.extend(StorageWeakRef(each.untyped_storage()) for each in (x, hidden))
        return hidden.sin()

    out = overbrim.recompute(
        fn, torch.ones(9, device=device(), requires_grad=True) * 2, offload=offload
    )
    assert [storage.expired() for storage in storages] == [offload, True]
    out.sum().backward()
    assert [storage.expired() for storage in storages] == [True] * 4


@both
def test_a_graph_that_is_dropped_needs_no_collector(offload):
    gc.disable()
    try:
        x, notes = torch.ones(9, device=device(), requires_grad=True) * 2, []
        storage = StorageWeakRef(x.untyped_storage())
        overbrim.recompute(lambda x, notes: notes.append(x.sin()), x, notes, offload=offload)
        del x, notes
        assert storage.expired()
    finally:
        gc.enable()


def chain(numel, fn=torch.sin):
    x = torch.ones(numel, device=device(), requires_grad=True)
    for _ in range(3):
        x = overbrim.recompute(fn, x, offload=True)
    return x.sum()


def test_host_buffers_are_exact_and_used_again(monkeypatch):
    sizes, allocate = [], pinned_pool.host_zeros
    monkeypatch.setattr(pinned_pool, "host_zeros", lambda n, *a: sizes.append(n) or allocate(n, *a))
    for numel in (1001, 1001, 500, 2002, 1001):
        chain(numel).backward()
    assert sizes == [4004] * 3 + [8008] * 3
    assert runtime_for(torch.empty(0, device=device()).device).pinned.nbytes == 3 * 8008


def test_inputs_are_sent_for_one_call_ahead(monkeypatch):
    events = []
    loss = chain(4, lambda x: events.append("run") or x.sin())
    stream = runtime_for(loss.device).reload_stream
    run = stream.run
    monkeypatch.setattr(stream, "run", lambda *a: events.append("up") or run(*a))
    loss.backward()
    assert events[3:] == ["up", "up", "run", "up", "run", "run"]


class Stack(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(nn.Linear(7, 7) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = self.call(lambda h, w, layer=layer: layer(h).tanh() @ w, x, layer.weight.T)
        return x


@both
@pytest.mark.parametrize("options", [{"state": "device"}, training.STREAMED | {"chunk_size": 64}])
def test_on_a_prepared_model(options, offload):
    def run(call, options):
        return training.train(
            Case("", "", lambda: Stack(call), _regress), training.Loop(2), options
        )

    ours = run(functools.partial(overbrim.recompute, offload=offload), options)
    training.assert_same(ours, run(directly, None))


def test_another_course_is_an_error():
    lengths = iter([2, 3])
    out = overbrim.recompute(lambda x: x[: next(lengths)].sin(), torch.ones(4, requires_grad=True))
    with pytest.raises(overbrim.Unsupported, match="another course"):
        out.sum().backward()


def test_a_weight_edited_before_backward_is_an_error():
    layer = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    out = overbrim.recompute(layer, torch.ones(2))
    with torch.no_grad():
        layer[0].bias.add_(1)
    with pytest.raises(overbrim.Unsupported, match="inplace"):
        out.sum().backward()


def test_an_edit_that_plain_pytorch_refuses_is_refused():
    out = overbrim.recompute(lambda x: x.exp().add_(1), torch.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_bad_arguments():
    with pytest.raises(overbrim.InvalidInput, match="function or module"):
        overbrim.recompute(torch.ones(1))
    with pytest.raises(overbrim.InvalidInput, match="True or False"):
        overbrim.recompute(torch.sin, torch.ones(1), offload="cpu")
