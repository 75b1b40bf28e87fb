"""Seeded random models, plans and loops, against plain PyTorch."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import awkward_cases as awkward
from tests.support import training_cases as cases
from tests.support.training import STATE_ON_DISK, Loop, adamw, check, on_ranks

pytestmark = pytest.mark.any_device
# Each of these may be run again by a checkpoint.
PARTS = [
    cases._block,
    cases.Adapter,
    cases.BorrowedWeight,
    cases.Experts,
    cases.MixedDtypes,
    cases.SpareParameter,
    cases.Temperature,
    awkward.half_frozen_layer,
    partial(nn.LayerNorm, cases.WIDTH),
    partial(cases.HandWrittenKernel, cases.WIDTH, cases.WIDTH),
    lambda: awkward.Custom(awkward.use_holders, **awkward.holders()),
]
OPTIMIZERS = [
    adamw,
    lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    lambda model: torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1),
]


class Assembly(nn.Module):
    def __init__(self, seed):
        super().__init__()
        chance, self.seed = random.Random(seed), seed
        self.stem, self.head = cases._block(), cases._linear()
        self.parts = nn.ModuleList(chance.choice(PARTS)() for _ in range(chance.randint(2, 6)))
        if chance.random() < 0.3:
            self.head.weight = self.stem[0].weight
        for part in self.parts:
            if chance.random() < 0.2:
                part.requires_grad_(False)

    def forward(self, x, step, rank):
        chance = random.Random(f"{self.seed} {step} {rank}")
        x = self.stem(x)
        for part in chance.choices(self.parts, k=chance.randint(0, 5)):
            reentrant = chance.choice([None, None, False, True])
            y = part(x) if reentrant is None else checkpoint(part, x, use_reentrant=reentrant)
            x = x + y.tanh()
        return self.head(x)


def loss(model, generator, step, rank):
    return cases._error(model(cases._rows(generator), step, rank), generator)


def check_seed(seed):
    chance = random.Random(-seed)
    options = {
        "state": chance.choice(["auto", "device", "host"]),
        "weights": chance.choice(["auto", "resident", "streamed"]),
        "chunk_size": chance.choice([None, 1, 200, 500, 1500]),
    }
    if options["state"] != "device" and options["weights"] != "resident":
        options["device_memory"] = chance.choice([None, 9000, 14000])
    if chance.random() < 0.25 and options["state"] != "device":
        options |= STATE_ON_DISK | {"host_memory": 40960 + chance.choice([0, 3000, 10**6])}
    loop = Loop(
        steps=3,
        accumulate=chance.randint(1, 3),
        max_norm=chance.choice([None, 0.1, 100.0]),
        optimizer=chance.choice(OPTIMIZERS),
        zero_through_model=chance.random() < 0.5,
        set_to_none=chance.random() < 0.7,
    )
    case = cases.Case("random", "", partial(Assembly, seed), loss)
    stats = check(case, options, loop).stats
    assert stats.peak_device_bytes <= (options.get("device_memory") or float("inf"))


@pytest.mark.parametrize(
    ("count", "seed"), [(1 + (seed >= 60) + (seed >= 85), seed) for seed in range(95)]
)
def test_random_training_matches_plain_pytorch(ranks, count, seed):
    on_ranks(ranks, count, check_seed, seed)
