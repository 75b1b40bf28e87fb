"""Tiny models with awkward constructors, for comparing deferred with eager initialisation.

Seed torch and call the builder. Deferred initialisation should give the same parameters,
buffers (persistent or not), plain attributes, dtypes, ``requires_grad`` flags and sharing.
Each model maps a ``(batch, WIDTH)`` float32 tensor to a tensor, using all the state it made.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

WIDTH = 6


def _linear() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH)


class Pair(nn.Module):
    """Two stock layers: the control, and the base that most cases tamper with."""

    def __init__(self) -> None:
        super().__init__()
        self.a = _linear()
        self.b = _linear()

    def forward(self, x: Tensor) -> Tensor:
        h = self.a(x.to(self.a.weight.dtype)).tanh()
        return self.b(h.to(self.b.weight.dtype))


class ViewWrites(Pair):
    def __init__(self) -> None:
        super().__init__()
        with torch.no_grad():
            self.a.weight[:2].zero_()
            self.a.weight.T[1].normal_()
            self.b.weight.diagonal().add_(1.0)
            self.b.weight.view(-1)[::5] = 0.25
            for part, value in zip(self.b.bias.chunk(3), (-1.0, 0.0, 1.0), strict=False):
                part.fill_(value)


class DataAssignment(Pair):
    def __init__(self) -> None:
        super().__init__()
        self.a.weight.data = 0.1 * torch.randn(WIDTH, WIDTH)
        self.b.weight.data = self.b.weight.data[:3].clone()  # The shape changes too.
        self.b.bias.data = torch.ones(3)


class ParentReinit(Pair):
    def __init__(self) -> None:
        super().__init__()
        self.apply(self._init)
        self.b.weight.data /= 2.0

    @staticmethod
    def _init(module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            module.weight.data.normal_(std=0.02)
            module.bias.data.zero_()


class Tied(Pair):
    def __init__(self) -> None:
        super().__init__()
        self.b.weight = self.a.weight
        nn.init.xavier_uniform_(self.b.weight)


class SpecialInits(Pair):
    def __init__(self) -> None:
        super().__init__()
        nn.init.orthogonal_(self.a.weight)
        nn.init.eye_(self.b.weight)


class TruncatedNormal(Pair):
    def __init__(self) -> None:
        super().__init__()
        nn.init.trunc_normal_(self.a.weight, std=0.5, a=-0.6, b=0.6)


class BareParameters(Pair):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(0.1 * torch.ones(WIDTH))
        self.shift = nn.Parameter(torch.tensor(0.5), requires_grad=False)
        self.nothing = nn.Parameter(torch.empty(0))
        self.legacy = nn.Parameter(torch.Tensor(WIDTH).uniform_())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.gain + self.shift + self.nothing.sum() + self.legacy


class DerivedBuffers(Pair):
    rates: Tensor
    mask: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rates", 100.0 ** -(torch.arange(WIDTH) / WIDTH), persistent=False)
        self.register_buffer("mask", torch.ones(WIDTH, WIDTH, dtype=torch.bool).tril())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((x * self.rates).cos()) @ self.mask.float()


class PlainAttributes(Pair):
    def __init__(self) -> None:
        super().__init__()
        self.offset = torch.randn(WIDTH)
        self.tables = {"scales": [torch.full((WIDTH,), 2.0)]}

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x + self.offset.to(x)) * self.tables["scales"][0].to(x)


class ReadsValues(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.slopes = [value.item() for value in torch.linspace(0.1, 0.3, 2)]
        sizes = (WIDTH + torch.arange(3)).tolist()
        self.layers = nn.ModuleList(nn.Linear(i, o) for i, o in itertools.pairwise(sizes))

    def forward(self, x: Tensor) -> Tensor:
        for layer, slope in zip(self.layers, self.slopes, strict=False):
            x = nn.functional.leaky_relu(layer(x), slope)
        return x


class FromNumpy(Pair):
    def __init__(self) -> None:
        super().__init__()
        scratch = np.linspace(-1.0, 1.0, WIDTH, dtype=np.float32)
        self.a.bias = nn.Parameter(torch.from_numpy(scratch.copy()))
        self.b.bias.data.copy_(torch.from_numpy(scratch))
        scratch[:] = 9.0  # Reused after the copy: a late replay would read this.


class DeepCopies(nn.Sequential):
    """Copies start equal and keep their inner tie, but share nothing with one another."""

    def __init__(self) -> None:
        template = Tied()
        copies = [copy.deepcopy(template) for _ in range(3)]
        super().__init__(*copies)
        copies[1].a.weight.data.mul_(0.5)


class Casts(Pair):
    def __init__(self) -> None:
        super().__init__()
        self.a.to(torch.bfloat16)
        self.b.half().double()  # The rounding in the middle has to survive.


class OwnGenerator(Pair):
    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(7)
        nn.init.normal_(self.b.weight, generator=generator)
        nn.init.uniform_(self.a.weight, generator=generator)


LAZY_CASES: dict[str, Callable[[], nn.Module]] = {
    "plain": Pair,
    "view_writes": ViewWrites,
    "data_assignment": DataAssignment,
    "parent_reinit": ParentReinit,
    "tied": Tied,
    "orthogonal_eye": SpecialInits,
    "trunc_normal": TruncatedNormal,
    "bare_parameters": BareParameters,
    "derived_buffers": DerivedBuffers,
    "plain_attributes": PlainAttributes,
    "item_tolist": ReadsValues,
    "from_numpy": FromNumpy,
    "deepcopy": DeepCopies,
    "casts": Casts,
    "own_generator": OwnGenerator,
    "weight_norm": lambda: parametrizations.weight_norm(_linear()),
    "batch_norm": lambda: nn.Sequential(_linear(), nn.BatchNorm1d(WIDTH)),
    "transformer_layer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0),
}
