"""Optimizers and schedulers that release 0.2 pickled whole, with ``torch.save``, still load."""

from pathlib import Path

import torch

from overbrim.compat.adam import FusedAdam, HybridAdam
from overbrim.compat.schedulers import CosineAnnealingWarmupLR, LinearWarmupLR


def started():
    """Release 0.2 wrote schedulers-0.2.pt from this function's result."""
    schedulers = []
    for adam, schedule in ((HybridAdam, LinearWarmupLR), (FusedAdam, CosineAnnealingWarmupLR)):
        optimizer = adam([torch.nn.Parameter(torch.arange(3.0))], lr=0.1)
        schedulers.append(schedule(optimizer, total_steps=8, warmup_steps=2))
        step(schedulers[-1])
    return schedulers


def step(scheduler):
    (param,) = scheduler.optimizer.param_groups[0]["params"]
    param.grad = param.detach().cos()
    scheduler.optimizer.step()
    scheduler.step()
    return param


def test_a_pickled_run_goes_on_as_one_that_never_stopped():
    loaded = torch.load(Path(__file__).with_name("schedulers-0.2.pt"), weights_only=False)
    for ours, theirs in zip(started(), loaded, strict=True):
        for _ in range(3):
            torch.testing.assert_close(step(theirs), step(ours))
