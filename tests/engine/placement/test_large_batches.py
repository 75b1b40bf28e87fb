"""State leaves a real GPU for a large batch, and training stays plain PyTorch's."""

import gc

import pytest
import torch
from torch import nn

import overbrim
from tests.support.training import on_ranks, place
from tests.support.training_cases import device

pytestmark = pytest.mark.gpu

WIDTH, DEPTH, HEIGHT, BUDGET = 1024, 24, 8192, 2 << 30


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def start(frozen):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(DEPTH))).to(device())
    model[:frozen].requires_grad_(False)
    trained = [param for param in model.parameters() if param.requires_grad]
    return model, torch.optim.AdamW(trained, lr=1e-4, eps=1e-4)


def loss(model, step, rank, height):
    generator = torch.Generator().manual_seed(10 * step + rank)
    x = torch.randn(height, WIDTH, generator=generator)
    return model(x.to(device())).square().mean()


def finish_step(model, optimizer):
    gradients = [p.grad.clone().cpu() for p in model.parameters() if p.requires_grad]
    optimizer.step()
    optimizer.zero_grad()
    return gradients


def plain_gradients(frozen, heights, count):
    model, optimizer = start(frozen)
    for step, height in enumerate(heights):
        for rank in range(count):
            (loss(model, step, rank, height) / count).backward()
        yield finish_step(model, optimizer)


def check_gradients(frozen, heights):
    """Return the bytes of state that each forward moved to the host."""
    rank, count = place()
    # Apart, or the tracer would count the plain run's memory.
    expected = list(plain_gradients(frozen, heights, count))
    gc.collect()
    config = overbrim.Config(device_memory=BUDGET, precision="fp32", timeout=60)
    model, optimizer = overbrim.prepare(*start(frozen), config)
    moved = []
    for step, height in enumerate(heights):
        before = overbrim.stats(model).host_bytes
        result = loss(model, step, rank, height)
        moved.append(overbrim.stats(model).host_bytes - before)
        result.backward()
        for ours, plain in zip(finish_step(model, optimizer), expected[step], strict=True):
            assert (ours - plain).abs().max() <= 1e-5 * plain.abs().max()
    return moved


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("frozen", [0, 4])
@pytest.mark.parametrize("before", [[], [64]], ids=["at_once", "after_a_small_one"])
def test_state_moves_for_a_large_batch(ranks, count, frozen, before):
    for moved in on_ranks(ranks, count, check_gradients, frozen, [*before, HEIGHT, HEIGHT]):
        assert moved[len(before)] > 0
