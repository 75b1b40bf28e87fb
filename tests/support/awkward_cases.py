"""More models of the kinds in ``training_cases``, under the same contract."""

import functools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.support.training_cases import (
    WIDTH,
    Case,
    Recomputed,
    Routed,
    _around,
    _block,
    _classify,
    _error,
    _follow,
    _linear,
    _mlp,
    _regress,
    _rows,
)


class Custom(nn.Module):
    """Holds the given parts, and runs ``function(self, x)``."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def inside(function, parts=lambda: {"a": _linear(), "b": _linear()}):
    return _around(lambda: Custom(function, **parts()))


def matrix():
    return nn.Parameter(0.3 * torch.randn(WIDTH, WIDTH))


class SavedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


class NoWeightGradient(SavedMatmul):
    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[1], None


def by_other_methods(model, generator, step, rank):
    hidden = model[1].forward(model[0][0].forward(_rows(generator)))
    return _error(F.linear(hidden, model[2].weight, model[2].bias), generator)


def function_outside_forward(model, generator, step, rank):
    hidden = SavedMatmul.apply(_rows(generator), model[2].weight)
    return _error(model(hidden), generator)


def input_penalty(model, generator, step, rank):
    x = _rows(generator).requires_grad_()
    loss = _error(model(x), generator)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + 10 * slope.square().sum()


def weight_gradient_penalty(model, generator, step, rank):
    loss = _regress(model, generator, step, rank)
    slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + sum(slope.square().sum() for slope in slopes)


def probe_gradient(model, generator, step, rank):
    loss = _regress(model, generator, step, rank)
    (slope,) = torch.autograd.grad(loss, model[0][0].weight, retain_graph=True)
    return loss / (1 + slope.norm())


def flat_penalty(model, generator, step, rank):
    flat = nn.utils.parameters_to_vector(model.parameters())
    return _regress(model, generator, step, rank) + 0.1 * flat.norm()


def inference_first(model, generator, step, rank):
    with torch.inference_mode():
        for _ in range(1 + rank):
            x = model(_rows(generator))
    return _error(model(x.clone()), generator)


def whole_checkpoint(model, generator, step, rank):
    return _error(checkpoint(model, _rows(generator), use_reentrant=False), generator)


def saved_on_cpu(model, generator, step, rank):
    with torch.autograd.graph.save_on_cpu():
        return _regress(model, generator, step, rank)


def edit_between_steps(edit):
    """The edit is made once a step on each rank, and making it twice would show."""

    def loss(model, generator, step, rank):
        if getattr(model, "edited_at", None) != step:
            model.edited_at = step
            with torch.no_grad():
                for param in model.parameters():
                    edit(param)
        return _regress(model, generator, step, rank)

    return loss


def rebind(param):
    param.data = param.data * 0.9


def swap_rows(param):
    param.data[:2] = param.data[:2].flip(0)


def swap_in_and_out(model, generator, step, rank):
    backups = [param.data for param in model.parameters()]
    for param in model.parameters():
        param.data = torch.full_like(param.data, 0.1)
    with torch.no_grad():
        x = model(_rows(generator))
    for param, backup in zip(model.parameters(), backups, strict=True):
        param.data = backup
    return _error(model(x), generator)


def lasting_view(self, x):
    if not hasattr(self, "view"):
        self.view = self.a.weight.detach()
    return self.a(x @ self.view)


def pruned():
    return prune.l1_unstructured(_linear(), "weight", 0.3)


def frozen_checkpoint(reentrant):
    return Recomputed(nn.Sequential(_block(), _block().requires_grad_(False)), reentrant)


def half_frozen_layer():
    layer = _linear()
    layer.weight.requires_grad_(False)
    return layer


def odd_parameters():
    return {
        "empty": nn.Parameter(torch.empty(0, WIDTH)),
        "turned": nn.Parameter(torch.randn(WIDTH, WIDTH).T * 0.3),
        "strided": nn.Parameter(torch.randn(WIDTH, 2)[:, 0]),
        "mask": nn.Parameter(torch.arange(WIDTH) > 1, requires_grad=False),
        "phase": nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64)),
    }


def use_odd_parameters(self, x):
    x = (x @ self.turned + self.strided + self.empty.sum(0)) * self.mask
    return (x * self.phase).real


def holders():
    return {
        "listed": nn.ParameterList(matrix() for _ in range(3)),
        "named": nn.ParameterDict({"last": matrix()}),
    }


def use_holders(self, x):
    for weight in self.listed:
        x = (x @ weight.T).tanh()
    return torch.einsum("bi,oi->bo", x, self.named["last"])


def boxed():
    inner = Custom(lambda self, x: SimpleNamespace(get=iter([self.a(x)]).__next__), a=_linear())
    return {"inner": inner}


def convolution():
    net = nn.Sequential(nn.Unflatten(1, (1, 1, WIDTH)), nn.Conv2d(1, 2, (1, 3), padding=(0, 1)))
    net.extend([nn.Conv2d(2, 1, (1, 3), padding=(0, 1)), nn.Flatten()])
    return net.to(memory_format=torch.channels_last)


def flattening_gru(self, x):
    self.gru.flatten_parameters()
    return self.gru(x)[0]


def reentrant_and_outside(self, x):
    return self.a(checkpoint(self.a, self.a(x).tanh(), use_reentrant=True).tanh())


def checkpointed_function(self, x):
    return checkpoint(lambda h: self.b((h @ self.a.weight.T).tanh()), x, use_reentrant=False)


def embedder(**options):
    return lambda: nn.Sequential(nn.Embedding(11, WIDTH, **options), nn.Linear(WIDTH, 11))


def all_tokens(model, generator, step, rank):
    model(torch.arange(11, device=model[1].weight.device))
    return _classify(model, generator, step, rank)


@functools.cache
def scripted_add():
    return torch.jit.CompilationUnit("def add(x, bias):\n    return (x * bias).tanh()\n").add


def functional_slope(model, generator, step, rank):
    slope = torch.func.grad(lambda x: model(x).sin().sum())(_rows(generator))
    return _error(slope, generator) + _regress(model, generator, step, rank)


_BY_MODEL = {
    "scripted_function": inside(lambda self, x: scripted_add()(self.a(x), self.b.bias)),
    "holders": inside(use_holders, holders),
    "odd_parameters": inside(use_odd_parameters, odd_parameters),
    "output_edited": inside(lambda self, x: self.b(self.a(x).relu_()).mul_(0.5)),
    "opaque_output": inside(lambda self, x: self.inner(x).get(), boxed),
    "saving_function": inside(lambda self, x: SavedMatmul.apply(self.b(x), self.a.weight)),
    "gradient_is_none": inside(lambda self, x: NoWeightGradient.apply(self.a(x), self.a.weight)),
    "sliced_weight": inside(lambda self, x: self.b(x[:, :3] @ self.a.weight[2:5])),
    "lasting_view": inside(lasting_view),
    "checkpoint": lambda: Recomputed(_block(), reentrant=False),
    "nested_checkpoints": lambda: Recomputed(Recomputed(_block(), False), reentrant=True),
    "checkpointed_function": inside(checkpointed_function),
    "reentrant_and_outside": inside(reentrant_and_outside),
    "frozen_checkpoint": lambda: frozen_checkpoint(reentrant=False),
    "frozen_reentrant": lambda: frozen_checkpoint(reentrant=True),
    "half_frozen_layer": _around(half_frozen_layer),
    "pruned": _around(pruned),
    "orthogonal": _around(lambda: parametrizations.orthogonal(_linear(), orthogonal_map="cayley")),
    "channels_last": _around(convolution),
    "flattening_gru": inside(flattening_gru, lambda: {"gru": nn.GRU(WIDTH, WIDTH)}),
}
_BY_LOSS = {
    "other_methods": by_other_methods,
    "function_outside_forward": function_outside_forward,
    "input_penalty": input_penalty,
    "weight_gradient_penalty": weight_gradient_penalty,
    "probe_gradient": probe_gradient,
    "flat_penalty": flat_penalty,
    "inference_first": inference_first,
    "whole_checkpoint": whole_checkpoint,
    "saved_on_cpu": saved_on_cpu,
    "edit_no_grad": edit_between_steps(lambda param: param.mul_(0.9)),
    "edit_data": edit_between_steps(lambda param: param.data.neg_()),
    "edit_rebinding": edit_between_steps(rebind),
    "edit_swapping_rows": edit_between_steps(swap_rows),
    "swap_in_and_out": swap_in_and_out,
}
_BY_ROUTE = {
    "early_exit": lambda step, rank: [0, 1, 2, 3][: (step + 2 * rank) % 5],
    "opposite_orders": lambda step, rank: [0, 1, 2, 3][:: 1 if rank % 2 else -1],
}
CASES = [
    *(Case(name, "", build, _regress) for name, build in _BY_MODEL.items()),
    *(Case(name, "", _mlp, loss) for name, loss in _BY_LOSS.items()),
    *(Case(name, "", Routed, _follow(route)) for name, route in _BY_ROUTE.items()),
    Case("functional_slope", "", _around(lambda: nn.LayerNorm(WIDTH)), functional_slope),
    Case("max_norm", "Forward renormalises rows in place.", embedder(max_norm=1.0), all_tokens),
]
