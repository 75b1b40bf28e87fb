import random

import numpy as np
import torch
import torch.distributed as dist
from colossalai.utils.cuda import get_current_device
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.lazy import architectures

DOZEN = [
    *("LlamaForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel", "OPTForCausalLM"),
    *("BloomForCausalLM", "BertForMaskedLM", "AlbertForMaskedLM", "T5ForConditionalGeneration"),
    *("BartForConditionalGeneration", "ViTForImageClassification", "ResNetModel", "torch.nn"),
]


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 8).requires_grad_(False)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
        )
        self.lstm = nn.LSTM(8, 6)
        nn.init.trunc_normal_(self.embedding.weight, a=-1, b=1)  # It rejects a third of its draws.

    def forward(self, input_ids):
        return self.lstm(self.encoder(self.embedding(input_ids)))


def build(name):
    return Stock() if name == "torch.nn" else architectures.build(name)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed(seed)


class Borrower(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(width) / 10)

    def forward(self, x, weight):
        return nn.functional.linear(x, weight, self.bias)


class Reuser(nn.Module):
    """It uses one weight three times, once inside another module."""

    def __init__(self):
        super().__init__()
        self.first, self.borrower, self.last = nn.Linear(5, 5), Borrower(5), nn.Linear(5, 1)

    def forward(self, x):
        return self.last(self.first(self.borrower(self.first(x), self.first.weight)))


class Block(nn.Module):
    """It has children and a parameter of its own, in sizes that two ranks cannot split evenly."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x * self.gain)).tanh() * self.gain


class Net(nn.Module):
    def __init__(self, width=15, wrap=None):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.head, self.wrap = nn.Linear(width, width), wrap
        self.head.weight = self.blocks[0].linear.weight

    def forward(self, x):
        x = self.blocks[0](x)
        for block in (*self.blocks[1:], self.blocks[1]):
            x = block(x) if self.wrap is None else self.wrap(block, x)
        return self.head(x)


def reentrant(block, x):
    return checkpoint(block, x, use_reentrant=True)


def non_reentrant(block, x):
    return checkpoint(block, x, use_reentrant=False)


def batch(step, rank=None, width=15):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(4, width, generator=generator).to(get_current_device())


def loss_of(output):
    return output.float().square().mean()


def from_all(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


class MixedPrecision:
    """Plain PyTorch: fp32 masters, half-precision working weights, all ranks' batches."""

    def __init__(self, model, dtype=torch.float16, scale=32.0):
        self.masters = [p.detach().clone().to(get_current_device()) for p in model.parameters()]
        self.model, self.dtype, self.scale = model.to(get_current_device(), dtype), dtype, scale

    def gradients(self, step, run=None):
        """Return the mean, rounded as gradients that travel in half precision are."""
        sums = []
        for rank in range(dist.get_world_size()):
            self.model.zero_grad()
            if run is None:
                loss = loss_of(self.model(batch(step, rank).to(self.dtype)))
            else:
                loss = run(self.model, step, rank)
            (loss.float() * self.scale).backward()
            grads = [p.grad for p in self.model.parameters()]
            sums = [a + b for a, b in zip(sums, grads, strict=True)] if sums else grads
        return [(total / dist.get_world_size()).float() / self.scale for total in sums]

    def step(self, optimizer, grads, max_norm=None):
        for master, grad in zip(self.masters, grads, strict=True):
            master.grad = grad
        if max_norm:
            assert nn.utils.clip_grad_norm_(self.masters, max_norm) > max_norm
        optimizer.step()
        for param, master in zip(self.model.parameters(), self.masters, strict=True):
            param.data.copy_(master)

    def assert_matches(self, state, **tolerance):
        for (name, _), master in zip(self.model.named_parameters(), self.masters, strict=True):
            torch.testing.assert_close(state[name].to(master.device), master, **tolerance)
