"""A model prepared in bf16, beside its twin with fp32 weights under autocast."""

import copy

import torch
from torch import nn

from tests.support.training import prepare
from tests.support.training_cases import device

WIDTH = 8


def layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def autocast(enabled=True):
    return torch.autocast(torch.device(device()).type, torch.bfloat16, enabled)


def batch(seed=0):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device())


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01, momentum=0.5)


def train(model, optimizer, steps=1):
    """Every rank has the same batches, so their mean is the twin's gradient."""
    for step in range(steps):
        with autocast():
            loss = (model(batch(step)).float() - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_alike(program, options, build=layers, optimizer=sgd, tolerance=1e-6):
    """Compare what ``program(model, optimizer)`` returns, and then the weights.

    With one backward a step, both compute the same bf16 gradients, so the tolerance is fp32's.
    """
    results = []
    for prepared in (False, True):
        torch.manual_seed(0)
        model = build().to(device())
        made = optimizer(model)
        if prepared:
            prepare(model, made, **{"precision": "bf16", "chunk_size": 200} | options)
        results.append(copy.deepcopy([program(model, made), model.state_dict()]))
    close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
    torch.testing.assert_close(results[1], results[0], **close)
