import copy
import weakref
from collections import Counter, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from overbrim import InvalidInput, hooks
from tests.support.training_cases import CASES, device

MOMENTS = {
    "before_forward": "f(",
    "after_forward": "f)",
    "before_backward": "b(",
    "after_backward": "b)",
}


def record(model, modules=None):
    """Return a list that fills with entries such as ``b(0``, and the handle."""
    names, log = {module: name or "root" for name, module in model.named_modules()}, []
    callbacks = {
        moment: lambda call, sign=sign: log.append(sign + names[call.module])
        for moment, sign in MOMENTS.items()
    }
    return log, hooks.on_modules(modules or model, **callbacks)


def backward_of(log):
    return " ".join(entry[1:] for entry in log if entry[0] == "b")


def pair(*between):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *between, nn.Linear(4, 4)).to(device())


def rows():
    return torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(1)).to(device())


def test_order_with_inputs_that_need_no_gradient():
    model = pair()
    log, _ = record(model)
    model(rows()).sum().backward()
    assert " ".join(log) == "f(root f(0 f)0 f(1 f)1 f)root b(root b(1 b)1 b(0 b)0 b)root"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_awkward_models_get_balanced_hooks_and_plain_gradients(case):
    torch.manual_seed(0)
    model = case.build().to(device())
    plain = copy.deepcopy(model)
    log, _ = record(model)
    for each in model, plain:
        case.loss(each, torch.Generator().manual_seed(1), 0, 0).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    counts = Counter(log)
    for name, module in model.named_modules():
        f_in, f_out, b_in, b_out = (counts[sign + (name or "root")] for sign in MOMENTS.values())
        assert f_in == f_out >= b_in == b_out
        if f_in and any(p.grad is not None for p in module.parameters()):
            assert b_in


@pytest.mark.parametrize(
    "name", ["plain", "module_called_twice", "side_loss", "dataclass_output", "frozen_adapter"]
)
def test_weights_are_needed_only_between_the_hooks(name):
    """The use that matters most: a module's weights are poisoned whenever it is not running."""
    (case,) = (each for each in CASES if each.name == name)
    torch.manual_seed(0)
    model = case.build().to(device())
    plain = copy.deepcopy(model)
    values = {p: p.detach().clone() for p in model.parameters()}

    def fetch(call):
        for parameter in call.module.parameters(recurse=False):
            parameter.data.copy_(values[parameter])

    def release(call):
        for parameter in call.module.parameters(recurse=False):
            parameter.data.fill_(torch.nan)

    hooks.on_modules(
        model,
        before_forward=fetch,
        after_forward=release,
        before_backward=fetch,
        after_backward=release,
    )
    for each in model, plain:
        case.loss(each, torch.Generator().manual_seed(1), 0, 0).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert next(model.parameters()).isnan().all()


@dataclass(slots=True)
class Slotted:
    value: object


CONTAINERS = {
    "tuple": (lambda t: (None, "text", t), lambda c: c[2]),
    "namedtuple": (namedtuple("Named", "value"), lambda c: c.value),
    "dict": (lambda t: {"a": [{"b": t}]}, lambda c: c["a"][0]["b"]),
    "slots": (Slotted, lambda c: c.value),
    "object": (lambda t: SimpleNamespace(value=t), lambda c: c.value),
    "distribution": (lambda t: torch.distributions.Normal(t, 1.0), lambda c: c.rsample()),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_any_output_container(name):
    pack, unpack = CONTAINERS[name]

    class Packer(nn.Linear):
        def forward(self, x):
            return pack(super().forward(x))

    model = Packer(4, 4).to(device())
    log, _ = record(model)
    unpack(model(x=rows())).sum().backward()
    assert backward_of(log) == "(root )root"


def test_outputs_edited_in_place():
    model = pair(nn.ReLU(inplace=True), nn.Flatten(0, 1))
    log, _ = record(model, [model[0], model[1], model[3]])
    model(rows()).mul_(2)[0].add_(1).sum().backward()
    assert backward_of(log) == "(3 )3 (1 )1 (0 )0"


class Branches(nn.Module):
    """Owns parameters and a child. Its three results share no node."""

    def __init__(self):
        super().__init__()
        self.first, self.side = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        self.child = nn.Linear(4, 4)

    def forward(self, x):
        results = x * self.first, self.child(x)
        self.penalty = self.side.square().sum()
        return results


@pytest.mark.parametrize(
    ("used", "expected"),
    [((0, 1, 2), "(root (child )child )root"), ((0,), "(root )root"), ((2,), "(root )root")],
)
def test_one_pair_of_hooks_spans_whichever_branches_run(used, expected):
    model = nn.Sequential(nn.Linear(4, 4), Branches()).to(device())
    log, _ = record(model[1])
    hidden = model[0](rows())
    hidden.register_hook(lambda gradient: log.append("upstream"))
    results = (*model[1](hidden), model[1].penalty)
    (hidden.sum() + sum(results[index].sum() for index in used)).backward()
    assert backward_of(log) == expected
    assert log[-1] == "upstream"


def test_gradients_are_stored_between_the_backward_hooks():
    model, stored = pair(), []

    def look(call):
        stored.append([p.grad is not None for p in call.module.parameters()])

    hooks.on_modules(model.children(), before_backward=look, after_backward=look)
    model(rows()).sum().backward()
    assert stored == [[False, False], [True, True]] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_forward_hooks_only(reentrant):
    model = pair()
    log, _ = record(model)
    checkpoint(model, rows().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert backward_of(log) == "(root (1 )1 (0 )0 )root"
    assert log.count("f(1") == log.count("f)1") == 2


def test_partial_and_repeated_backwards():
    model = pair()
    log, _ = record(model, model.children())
    hidden = model[0](rows())
    loss = model[1](hidden).sum()
    for inputs, expected in (hidden, "(1 )1"), (model[0].weight, "(1 )1 (0 )0"):
        log.clear()
        torch.autograd.grad(loss, inputs, retain_graph=True)
        assert backward_of(log) == expected


def test_a_call_carries_its_values_in_forward_and_its_notes_to_backward():
    model, x, seen = pair()[0], rows(), []

    def after_forward(call):
        assert call.kwargs["input"] is x
        call.notes["shape"] = call.output.shape

    hooks.on_modules(model, after_forward=after_forward, after_backward=seen.append)
    model(input=x).sum().backward()
    assert [(c.notes, c.kwargs, c.output) for c in seen] == [({"shape": x.shape}, {}, None)]


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph(backward):
    model, calls = pair(nn.Tanh()), []
    hooks.on_modules(
        model, after_forward=lambda call: calls.append(weakref.ref(call)), after_backward=id
    )
    loss = model(rows()).sum()
    if backward:
        loss.backward()
    del loss
    assert [call() for call in calls] == [None] * 4


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_failures_leave_nothing_behind(error):
    def fail(*arguments):
        raise error

    model = pair()
    log, _ = record(model)
    with model[1].register_forward_pre_hook(fail), pytest.raises(error):
        model(rows())
    loss = model(rows()).sum()
    with model[1].weight.register_hook(fail), pytest.raises(error) as kept:
        loss.backward(retain_graph=True)
    log.clear()
    loss.backward()
    assert backward_of(log) == "(root (1 )1 (0 )0 )root", kept


def test_removal_reaches_existing_graphs_and_hooks_can_return():
    model = pair()
    for _ in range(2):
        log, handle = record(model, [model[0], model[0]])
        loss = model(rows()).sum()
        loss.backward(retain_graph=True)
        handle.remove()
        (loss + model(rows()).sum()).backward()
        assert log == ["f(0", "f)0", "b(0", "b)0"]


def test_a_compiled_model():
    model = pair()
    log, _ = record(model, model.children())
    torch.compile(model, backend="aot_eager")(rows()).sum().backward()
    assert backward_of(log) == "(1 )1 (0 )0"


def test_bad_input():
    with pytest.raises(InvalidInput, match="at least one hook"):
        hooks.on_modules(pair())
    with pytest.raises(InvalidInput, match="iterable of modules"):
        hooks.on_modules(pair().parameters(), before_forward=print)
