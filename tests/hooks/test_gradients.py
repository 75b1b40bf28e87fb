import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from overbrim import InvalidInput, Unsupported, hooks
from tests.support.training_cases import CASES, device


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).to(device())


def rows():
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(1)).to(device())


def reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=True)


def assert_fires_once_with_plain_gradients(model, loss):
    """The hook doubles each gradient; a repeat, a miss or a partial sum would all show."""
    plain = copy.deepcopy(model)
    loss(plain).backward()
    expected = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    names, seen, calls = {p: name for name, p in model.named_parameters()}, {}, Counter()

    def double(parameter, gradient):
        calls[names[parameter]] += 1
        seen[names[parameter]] = gradient.clone()
        return 2 * gradient

    with hooks.on_gradient(model, double):
        for _ in range(2):
            loss(model).backward()
    assert calls == dict.fromkeys(expected, 2)
    assert_close(seen, expected)
    stored = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert_close(stored, {name: 4 * gradient for name, gradient in expected.items()})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_awkward_models(case):
    torch.manual_seed(0)
    assert_fires_once_with_plain_gradients(
        case.build().to(device()), lambda m: case.loss(m, torch.Generator().manual_seed(1), 0, 0)
    )


def _autocast(m):
    with torch.autocast(device().type, torch.bfloat16):
        return m[1](m(rows())).float().square().sum()


class _Recompute(torch.autograd.Function):
    """A checkpoint under another name."""

    @staticmethod
    def forward(ctx, function, x, visibly):
        ctx.save_for_backward(x)
        ctx.kept = function if visibly else [function]
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            (ctx.kept if callable(ctx.kept) else ctx.kept[0])(x).backward(gradient)
        return None, x.grad, None


LOSSES = {
    "autocast": _autocast,
    "outside_then_inside": lambda m: m[1](reentrant(m[1], m[0](rows()))).square().sum(),
    "inside_then_outside": lambda m: reentrant(m[0], m[0](rows())).square().sum(),
    "functional": lambda m: m[2](reentrant(lambda x: x @ m[2].weight, m[0](rows()))).sum(),
    "nested": lambda m: m[1](reentrant(lambda x: m[1](reentrant(m, x)), m[0](rows()))).sum(),
    "only_inside": lambda m: reentrant(m, reentrant(m, rows().requires_grad_())).sum(),
    "checkpoint_is_root": lambda m: reentrant(lambda x: m(x).sum(), m[0](rows())),
    "non_reentrant": lambda m: m(checkpoint(m, rows(), use_reentrant=False)).sum(),
    "own_checkpoint": lambda m: m[1](_Recompute.apply(m[1], m[0](rows()), True)).sum(),
    "disguised_checkpoint": lambda m: _Recompute.apply(m, m[0](rows()), False).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_uses_in_several_places(name):
    assert_fires_once_with_plain_gradients(mlp(), LOSSES[name])


def test_sparse_partial_gradients():
    model = nn.Embedding(5, 4, sparse=True).to(device())
    tokens, seen = torch.arange(5, device=device()), []
    hooks.on_gradient(model, lambda p, g: seen.append(g.to_dense()))
    reentrant(lambda x: x + model(tokens), model(tokens)).sum().backward()
    assert_close(seen, [torch.full_like(model.weight, 2)])


def test_a_late_partial_gradient_that_nothing_announced_is_an_error():
    model = mlp()
    hooks.on_gradient(model, lambda p, g: None)
    with pytest.raises(Unsupported, match="_RecomputeBackward"):
        model[1](_Recompute.apply(model[1], model[0](rows()), False)).sum().backward()


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = 2.0
        return x * ctx.scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale


def test_gradients_are_stored_as_backward_goes():
    model, stored = mlp(), []
    hooks.on_gradient(model, lambda p, g: None)
    hidden = _Kernel.apply(model[0](rows()))
    hidden.register_hook(lambda g: stored.extend(each.weight.grad is not None for each in model))
    checkpoint(model[1:], hidden, use_reentrant=False).sum().backward()
    assert stored == [False, True, True]


@pytest.mark.parametrize("name", ["non_reentrant", "nested"])
def test_hooks_compose_with_each_other_and_with_torchs(name):
    model, plain = mlp(), mlp()
    LOSSES[name](plain).backward()
    for parameter in model.parameters():
        parameter.register_hook(lambda g: None if g is None else 3 * g)
    hooks.on_gradient(model, lambda p, g: g + 1)
    hooks.on_gradient(model, lambda p, g: 2 * g)
    LOSSES[name](model).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, 2 * (3 * theirs.grad + 1))


def test_removal_reaches_existing_graphs_and_hooks_can_return():
    model, calls = mlp(), []
    for round_ in range(1, 3):
        handle = hooks.on_gradient([*model.parameters()] * 2, lambda p, g: calls.append(p))
        loss = model(rows()).sum()
        loss.backward(retain_graph=True)
        handle.remove()
        handle.remove()
        loss.backward()
        assert len(calls) == 6 * round_


def test_hooks_outlive_a_cast_and_skip_frozen_parameters_and_autograd_grad():
    model, seen = mlp(), []
    model[0].requires_grad_(False)
    hooks.on_gradient(model, lambda p, g: seen.append(g.dtype))
    torch.autograd.grad(model(rows()).sum(), model[1].weight)
    assert not seen
    model.double()(rows().double()).sum().backward()
    assert seen == [torch.float64] * 4


def test_a_failed_backward_leaves_nothing_behind():
    model, plain, seen, partial_gradients = mlp(), mlp(), {}, []

    def fail(gradient):
        raise MemoryError

    model[1].weight.register_hook(lambda g: partial_gradients.append(weakref.ref(g)))
    hooks.on_gradient(model, seen.__setitem__)
    hidden = model[0](rows())
    failure = hidden.register_hook(fail)
    loss = reentrant(model[1:], hidden).sum()
    with pytest.raises(MemoryError):
        loss.backward(retain_graph=True)
    assert [each() for each in partial_gradients] == [None]
    assert not seen and all(p.grad is None for p in model.parameters())
    failure.remove()
    loss.backward()
    plain(rows()).sum().backward()
    assert_close([seen[p] for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_a_dropped_model_is_freed_with_its_hooks():
    model = mlp()
    hooks.on_gradient(model, lambda p, g: None)
    LOSSES["nested"](model).backward()
    weight = weakref.ref(model[1].weight)
    del model
    gc.collect()
    assert weight() is None


def test_bad_input():
    model = mlp()
    with pytest.raises(InvalidInput, match="named_parameters"):
        hooks.on_gradient(model.named_parameters(), print)
    with pytest.raises(InvalidInput, match="callable"):
        hooks.on_gradient(model, None)
    hooks.on_gradient(model[0].weight, lambda p, g: g.sum())
    with pytest.raises(InvalidInput, match=r"given \(4, 4\) .* returned \(\)"):
        model(rows()).sum().backward()
