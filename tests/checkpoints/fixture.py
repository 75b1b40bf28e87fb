"""The run behind the kept checkpoints. To add one for a new format version:

torchrun --nproc-per-node 2 -m tests.checkpoints.fixture tests/checkpoints/fixtures/version-N
"""

import sys

import numpy as np
import torch
from torch import nn

import overbrim

EXTRA = {"step": 2, 7: (0.5, None), "order": torch.arange(3), "seen": np.arange(2.0)}


def build():
    """No value is random, so plain PyTorch can make the same ones in any version."""
    model = nn.Sequential(nn.Linear(3, 15), nn.BatchNorm1d(15, affine=False), nn.Linear(15, 5))
    model[0].bias = None
    with torch.no_grad():
        for param in model.parameters():
            param.copy_(torch.arange(param.numel()).cos().view(param.shape))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    for _ in range(steps):
        inputs = torch.arange(12.0, device=model[0].weight.device).square().sin().view(4, 3)
        (model(inputs) - 2).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    config = overbrim.Config(precision="fp32", weights="streamed")
    model, optimizer = overbrim.prepare(*build(), config)
    train(model, optimizer, 2)
    torch.manual_seed(0)
    overbrim.save(sys.argv[1], model, optimizer, EXTRA)
