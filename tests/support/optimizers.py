"""Optimizers from other packages, and our own, each of which breaks one shortcut."""

import abc
import enum
from collections import deque
from contextlib import contextmanager
from functools import partial

import torch
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch.optim import Optimizer
from transformers.optimization import Adafactor


class Base(abc.ABC, Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    def params(self):
        return [p for group in self.param_groups for p in group["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                self.update(p, self.state[p], group["lr"])


class Preconditioned(Base):
    """It needs whole matrices, and makes square state from nothing but a shape."""

    def update(self, p, state, lr):
        grad = p.grad.reshape(len(p) if p.dim() else 1, -1)
        if not state:
            state["left"] = [torch.eye(len(grad), out=grad.new(len(grad), len(grad)))]
        state["left"][0] += grad @ grad.T
        p -= lr * torch.linalg.solve(state["left"][0], grad).view_as(p)


class GloballyScaled(Base):
    """One sum couples all parameters, and it edits the gradients as it goes."""

    @torch.no_grad()
    def step(self):
        params = [p for p in self.params() if p.grad is not None]
        grads = [p.grad for p in params]
        torch._foreach_add_(grads, params, alpha=0.01)
        total = torch.stack(torch._foreach_norm(grads)).norm()
        torch._foreach_add_(params, torch._foreach_div(grads, total + 1), alpha=-0.1)


class Outside(Base):
    """It keeps all in attributes: a count, views of one buffer, and a table by ``id``."""

    def __init__(self, params):
        super().__init__(params)
        self.count, self.flat = 0, self.params()[0].new_zeros(sum(p.numel() for p in self.params()))
        parts = self.flat.split([p.numel() for p in self.params()])
        self.views = {p: part.view(p.shape) for p, part in zip(self.params(), parts, strict=True)}
        self.recent = {}

    def step(self):
        self.count += 1
        self.flat.mul_(0.5)
        super().step()

    def update(self, p, state, lr):
        recent = self.recent.setdefault(id(p), deque(maxlen=2))
        recent.append(p.grad)  # No clone: it outlives zero_grad.
        self.views[p] += sum(recent)
        p -= lr / self.count * self.views[p]


class Stage(enum.Enum):
    PLAIN = 1
    FACTORED = 2


class Projector:
    def __init__(self, grad):
        self.basis = torch.ones_like(grad).cumsum(-1).cos()


class Changing(Base):
    """Its first steps look element-wise. Then its state grows, and it rebinds ``.data``."""

    def update(self, p, state, lr):
        state["step"] = state.get("step", 0) + 1
        if state.setdefault("stage", Stage.PLAIN) is Stage.PLAIN or p.dim() < 2:
            p.data = p.data - lr * p.grad
            state["stage"] = Stage.PLAIN if state["step"] < 2 else Stage.FACTORED
            return
        if "projector" not in state:
            state |= {"projector": Projector(p.grad), "rows": p.grad.square().sum(1)}
            state["rows"].unsqueeze_(1)
        earlier, state["earlier"] = state.get("earlier", p.data), p.data
        change = p.grad * state["projector"].basis / (state["rows"] + 1)
        p.data = p.data - lr * change + 0.3 * (p.data - earlier)


class Averaging(Base):
    """It evaluates with an average, by swapping memory with the weights."""

    training = True

    def update(self, p, state, lr):
        p -= lr * p.grad
        state.setdefault("average", p.clone()).lerp_(p, 0.5)

    def _swap(self, training):
        for p, state in self.state.items() if training != self.training else ():
            p.data, state["average"] = state["average"], p.data
        self.training = training

    def train(self):
        self._swap(True)

    def eval(self):
        self._swap(False)

    @contextmanager
    def averaged(self):
        self._swap(False)
        yield
        self._swap(True)


class Noisy(Base):
    """It draws random numbers, from a generator of its own."""

    def __init__(self, params):
        super().__init__(params)
        self.generator = torch.Generator().manual_seed(3)

    def update(self, p, state, lr):
        p -= lr * p.grad + 1e-3 * torch.randn(p.shape, generator=self.generator).to(p.device)


class Halved(torch.Tensor):
    """A tensor subclass around narrower values, as torchao's quantized moments are."""

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=values.device)
        tensor.values_in_half = values
        return tensor

    def __tensor_flatten__(self):
        return ["values_in_half"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["values_in_half"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*(x.values_in_half.float() if isinstance(x, cls) else x for x in args))


class Compressed(Base):
    def update(self, p, state, lr):
        if not state:
            state["count"] = Halved(torch.zeros_like(p, dtype=torch.float16))
        state["count"].values_in_half += 1
        p -= lr * p.grad / state["count"]


class Centralized(torch.optim.AdamW):
    """A subclass that edits gradients, and then calls torch's step."""

    def step(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            if p.grad is not None and p.dim() > 1:
                p.grad.data = p.grad.data - p.grad.data.mean(1, keepdim=True)
        super().step()


class Lookahead(Optimizer):
    """It wraps another optimizer, and never calls ``Optimizer.__init__``."""

    def __init__(self, params):
        self.inner = torch.optim.AdamW(params, lr=0.01, eps=1e-4, fused=True)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.defaults, self.count = self.inner.defaults, 0
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self):
        self.inner.step()
        self.count += 1
        for p, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            if self.count % 2 == 0:
                p.data.copy_(slow.lerp_(p.data, 0.5))


OPTIMIZERS = {
    "Lion": partial(Lion, lr=1e-3, weight_decay=0.1, decoupled_weight_decay=False),
    "Prodigy": partial(Prodigy, d0=1e-2, eps=1e-4, slice_p=3),
    "AdamWScheduleFree": partial(AdamWScheduleFree, lr=0.02, eps=1e-4, weight_decay=0.1),
    "Adafactor": partial(Adafactor, beta1=0.5, eps=(1e-8, 1e-3)),
    "Centralized": partial(Centralized, lr=0.01, eps=1e-4),
    "Compressed": Compressed,
    **{
        kind.__name__: kind
        for kind in (Preconditioned, GloballyScaled, Outside, Changing, Averaging, Noisy, Lookahead)
    },
}
