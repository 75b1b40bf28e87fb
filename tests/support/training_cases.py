"""Tiny, awkward but legal models that a sharded trainer must train like plain PyTorch.

Contract for a harness:

* Seed torch, call ``case.build()`` (it builds on the CPU) and place the model on ``device()``.
* ``case.loss(model, generator, step, rank)`` draws one batch from a CPU generator and returns
  a scalar. It never calls ``backward``, so accumulation and clipping belong to the harness.
* The reference is one process that averages the losses of all ranks. A parameter that no rank
  used in a step has no gradient, so AdamW leaves it, its moments and its step count alone.
* Compare losses and parameters. BatchNorm statistics are per rank and never reach a loss.
* AdamW all but cancels a constant factor on the gradients, so compare a gradient norm too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

WIDTH = 7  # Odd on purpose: nothing divides evenly between two ranks.
BATCH = 6
VOCAB = 11


@dataclass(frozen=True)
class Case:
    """A model, the way it is trained, and the assumption it puts under strain."""

    name: str
    why: str
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, torch.Generator, int, int], Tensor]


def device() -> torch.device:
    """Return the device that batches are moved to."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _rows(generator: Generator, *leading: int) -> Tensor:
    return torch.randn(*(leading or (BATCH,)), WIDTH, generator=generator).to(device())


def _tokens(generator: Generator) -> Tensor:
    return torch.randint(VOCAB, (BATCH,), generator=generator).to(device())


def _error(output: Tensor, generator: Generator) -> Tensor:
    return F.mse_loss(output.float(), _rows(generator, *output.shape[:-1]))


def _linear(bias: bool = True) -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH, bias=bias)


def _block() -> nn.Sequential:
    return nn.Sequential(_linear(), nn.Tanh())


def _around(middle: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    """Put a module between two ordinary layers, so gradients have to pass through it."""
    return lambda: nn.Sequential(_block(), middle(), _linear())


def _regress(model: nn.Module, generator: Generator, step: int, rank: int) -> Tensor:
    return _error(model(_rows(generator)), generator)


# --- Sharing, and weights read away from the module that owns them ---


class TiedEmbedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.body = _block()
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(self.embed(tokens)))


def _classify(model: nn.Module, generator: Generator, step: int, rank: int) -> Tensor:
    return F.cross_entropy(model(_tokens(generator)), _tokens(generator))


class BorrowedWeight(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = _linear()
        self.body = _block()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self.encoder(x)) @ self.encoder.weight


def _weight_penalty(model: nn.Module, generator: Generator, step: int, rank: int) -> Tensor:
    fit = _regress(model, generator, step, rank)
    return fit + 0.05 * sum(p.square().sum() for p in model.parameters())


class StockLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recurrent = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        # No bias: the key bias has a zero gradient, which Adam would turn into noise.
        self.attention = nn.MultiheadAttention(WIDTH, 1, bias=False, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        h = x + self.recurrent(x)[0]
        return h + self.attention(h, h, h)[0]


def _sequences(model: nn.Module, generator: Generator, step: int, rank: int) -> Tensor:
    return _error(model(_rows(generator, BATCH, 3 + rank)), generator)


# --- Control flow ---


class Routed(nn.Module):
    """Four blocks of one shape; the caller says which of them run, and in what order."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _block()
        self.blocks = nn.ModuleList(_block() for _ in range(4))
        self.head = _linear()

    def forward(self, x: Tensor, route: list[int]) -> Tensor:
        x = self.stem(x)
        for index in route:
            x = x + self.blocks[index](x)
        return self.head(x)


def _follow(
    route: Callable[[int, int], list[int]],
) -> Callable[[nn.Module, Generator, int, int], Tensor]:
    """Make a loss for ``Routed`` from a function of (step, rank)."""

    def loss(model: nn.Module, generator: Generator, step: int, rank: int) -> Tensor:
        return _error(model(_rows(generator), route(step, rank)), generator)

    return loss


class SpareParameter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = _linear()
        self.spare = _linear()
        self.last = _linear()

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.first(x).tanh())


class Experts(nn.Module):
    """Top-1 mixture; with more experts than rows, each rank leaves some of them idle."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, BATCH + 2, bias=False)
        self.experts = nn.ModuleList(_linear() for _ in range(BATCH + 2))

    def forward(self, x: Tensor) -> Tensor:
        share, choice = self.router(x).softmax(-1).max(-1)
        out = x
        for index in choice.unique().tolist():
            rows = (choice == index).nonzero().squeeze(1)
            out = out.index_add(0, rows, share[rows, None] * self.experts[index](x[rows]))
        return out


def _generate_first(
    length: Callable[[int], int],
) -> Callable[[nn.Module, Generator, int, int], Tensor]:
    """Make a loss that first rolls the model out, without gradients, ``length(rank)`` times."""

    def loss(model: nn.Module, generator: Generator, step: int, rank: int) -> Tensor:
        x = _rows(generator)
        model.eval()
        with torch.no_grad():
            for _ in range(length(rank)):
                x = x + model(x)
        model.train()
        return _error(model(x), generator)

    return loss


def _two_forwards(model: nn.Module, generator: Generator, step: int, rank: int) -> Tensor:
    preferred, other = model(_rows(generator)), model(_rows(generator))
    model(_rows(generator))  # A third graph, which backward never visits.
    return F.softplus(_error(preferred, generator) - 0.5 * _error(other, generator))


# --- Frozen weights and recomputation ---


class Adapter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base = _linear().requires_grad_(False)
        self.down = nn.Linear(WIDTH, 2, bias=False)
        self.up = nn.Linear(2, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.base(x) + self.up(self.down(x))).tanh()


class Recomputed(nn.Module):
    """Runs one inner module twice, each time under activation checkpointing."""

    def __init__(self, inner: nn.Module, reentrant: bool) -> None:
        super().__init__()
        self.stem = _block()
        self.inner = inner
        self.head = _linear()
        self.reentrant = reentrant

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for _ in range(2):
            x = x + checkpoint(self.inner, x, use_reentrant=self.reentrant)
        return self.head(x)


# --- Paths into backward that do not start at a plain output tensor ---


@dataclass
class Record:
    parts: dict[str, list[Tensor]]
    note: str = "not a tensor"


class Packer(nn.Module):
    def __init__(self, container: type[Record]) -> None:
        super().__init__()
        self.layer = _linear()
        self.container = container

    def forward(self, x: Tensor) -> Record:
        return self.container({"hidden": [self.layer(x).tanh()]})


class Unpacker(nn.Module):
    def __init__(self, container: type[Record]) -> None:
        super().__init__()
        self.stem = _block()
        self.packer = Packer(container)
        self.head = _linear()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.packer(self.stem(x)).parts["hidden"][0])


class SideLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.main = _linear()
        self.probe = _linear()
        self.pending: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        out = self.main(x).tanh()
        self.pending.append((self.probe(out) - 1).square().mean())
        return out


def _with_side_loss(model: nn.Module, generator: Generator, step: int, rank: int) -> Tensor:
    fit = _regress(model, generator, step, rank)
    return fit + sum(m.pending.pop() for m in model.modules() if isinstance(m, SideLoss))


class _StashedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight.detach()  # An alias that saved-tensor hooks never see.
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return grad @ ctx.weight, grad.T @ ctx.saved_tensors[0]


class HandWrittenKernel(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _StashedMatmul.apply(input, self.weight) + self.bias


# --- Unusual parameters and buffers ---


class MixedDtypes(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.single = _linear()
        self.double_precision = _linear().double()
        self.order = nn.Parameter(torch.arange(WIDTH).flip(0), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.double_precision(self.single(x)[:, self.order].double()).float()


class Temperature(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(0.3))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.log_scale.exp()


class Clamped(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # Doing this twice changes nothing, so the number of ranks does not matter.
        self.weight.data.clamp_(-0.2, 0.2)
        return super().forward(input)


_mlp = _around(_block)

CASES: list[Case] = [
    Case("plain", "Control: only the sizes are awkward.", _mlp, _regress),
    Case("tied_embedding", "One parameter has two owners.", TiedEmbedding, _classify),
    Case(
        "module_called_twice",
        "A block is needed again after it seemed finished.",
        Routed,
        _follow(lambda step, rank: [0, 1, 0, 2, 3, 0]),
    ),
    Case("borrowed_weight", "A parent reads its child's weight.", BorrowedWeight, _regress),
    Case("weight_penalty", "The loss reads weights outside any forward.", _mlp, _weight_penalty),
    Case(
        "stock_layers",
        "LSTM caches its weights and attention never calls its output layer.",
        StockLayers,
        _sequences,
    ),
    Case(
        "unused_parameter",
        "A layer in the middle never gets a gradient and must not decay.",
        _around(SpareParameter),
        _regress,
    ),
    Case(
        "step_branch",
        "Blocks and their order change by step, so Adam step counts differ.",
        Routed,
        _follow(lambda step, rank: [[0, 1], [2, 0], [3], [1, 3, 0]][step % 4]),
    ),
    Case(
        "rank_branch",
        "Ranks run different blocks of one shape, so mismatched collectives still fit.",
        Routed,
        _follow(lambda step, rank: [(step + rank) % 4]),
    ),
    Case("rank_experts", "The data decides which experts run.", _around(Experts), _regress),
    Case(
        "generate_between_steps",
        "Forwards without a backward come between training steps.",
        _mlp,
        _generate_first(lambda rank: 2),
    ),
    Case(
        "rank_generate",
        "Ranks stop generating after different numbers of forwards.",
        _mlp,
        _generate_first(lambda rank: 1 + rank),
    ),
    Case("two_forwards", "Several graphs are alive for one backward.", _mlp, _two_forwards),
    Case("frozen_adapter", "Frozen and trained weights interleave.", _around(Adapter), _regress),
    Case(
        "checkpoint_reentrant",
        "Nested backwards deliver one parameter's gradient in two instalments.",
        lambda: Recomputed(_block(), reentrant=True),
        _regress,
    ),
    Case("dataclass_output", "The output is a nested record.", lambda: Unpacker(Record), _regress),
    Case(
        "side_loss",
        "Backward enters a module through a tensor that it did not return.",
        _around(SideLoss),
        _with_side_loss,
    ),
    Case(
        "custom_function",
        "A custom backward keeps its own alias of a weight.",
        _around(lambda: HandWrittenKernel(WIDTH, WIDTH)),
        _regress,
    ),
    Case(
        "batch_norm",
        "Float and integer buffers change in every forward.",
        lambda: nn.Sequential(_linear(bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh(), _linear()),
        _regress,
    ),
    Case("mixed_dtypes", "float32, float64 and int64 together.", _around(MixedDtypes), _regress),
    Case("scalar_parameter", "A parameter has no dimensions.", _around(Temperature), _regress),
    Case(
        "weight_norm",
        "The weight is computed from two other parameters on each access.",
        _around(lambda: weight_norm(_linear())),
        _regress,
    ),
    Case(
        "inplace_weight",
        "Forward edits a weight, and the edit has to last.",
        _around(lambda: Clamped(WIDTH, WIDTH)),
        _regress,
    ),
]
