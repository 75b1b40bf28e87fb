"""Every training case, with its blocks recomputed or offloaded, plain and prepared."""

import dataclasses

import pytest
import torch
from torch import nn

from overbrim.blocks.search import find_blocks
from overbrim.planner.activation_profile import Mode
from tests.blocks.driving import Driver, assert_identical
from tests.support import awkward_cases, training, training_cases
from tests.support.models import MODELS

pytestmark = pytest.mark.any_device
LOOP = training.Loop(steps=2, accumulate=1)


class Wrapped(nn.Sequential):
    """Makes a block of any module."""


def in_blocks(case):
    """Most cases have one awkward module between two layers, and no blocks of their own."""

    def build():
        model = case.build()
        if type(model) is nn.Sequential and not find_blocks(model):
            return nn.Sequential(*map(Wrapped, model))
        return model

    return case if case.name == "max_norm" else dataclasses.replace(case, build=build)


def has_blocks(case):
    with torch.random.fork_rng([]):
        return bool(find_blocks(case.build()))


_SMALL = filter(has_blocks, map(in_blocks, (*training_cases.CASES, *awkward_cases.CASES)))
CASES = {case.name: case for case in _SMALL} | MODELS


def train(case, mode):
    drivers = []

    def loss(model, *args):
        if not drivers:
            drivers.append(Driver(model, mode, forced=mode))
        return case.loss(model, *args)

    return training.train(dataclasses.replace(case, loss=loss), LOOP), drivers[0]


@pytest.mark.parametrize("name", CASES)
def test_matches_plain_pytorch(name):
    plain = training.train(CASES[name], LOOP)
    for mode in (Mode.RECOMPUTE, Mode.OFFLOAD):
        ours, driver = train(CASES[name], mode)
        training.assert_same(ours, plain)
        if not torch.cuda.is_available():  # Some of the GPU's backward kernels add in any order.
            assert_identical(ours.weights, plain.weights)
        if name in MODELS:
            assert driver.modes() == (set() if name == "llama_recomputed" else {mode})
    for mode, plan in [("recompute", "host-resident"), ("offload", "host-streamed")]:
        options = {"chunk_size": 2048 if name in MODELS else 64, "activations": mode}
        training.assert_same(
            training.train(CASES[name], LOOP, training.PLANS[plan] | options), plain
        )


def check_on_a_rank(name):
    options = training.STREAMED | {"chunk_size": 2048, "activations": "offload"}
    training.check(CASES[name], options, LOOP)


@pytest.mark.parametrize("name", ["rank_branch", "rank_experts", "inplace_weight", "side_loss"])
def test_on_two_ranks(ranks, name):
    ranks(2).run(check_on_a_rank, name)
