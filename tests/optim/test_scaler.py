"""The engine's own loss scale follows its schedule."""

import dataclasses
import math
import random

import pytest
import torch
from torch import nn

from overbrim.errors import InvalidInput
from overbrim.optim.scaler import ScaleSchedule
from tests.support.training import device, place, prepare

pytestmark = pytest.mark.filterwarnings("ignore:The gradient of")


class Loop:
    """A layer with one optimizer for its weight and one for its bias."""

    def __init__(self, schedule, precision="fp16"):
        model = nn.Linear(2, 1)
        optimizers = [torch.optim.SGD([param], 0.01) for param in model.parameters()]
        self.model, self.optimizers = prepare(model, optimizers, precision=precision)
        self.engine = self.optimizers[0].engine
        self.engine.set_loss_scale_schedule(schedule)

    def scales(self, steps):
        """Take a step for each letter, and return the scale after each.

        At "w" the weight's gradient overflows, at "b" the bias's, and at "." neither.
        """
        found = []
        for letter in steps:
            self.optimizers[0].backward(self.model(torch.ones(2, device=device())).sum() / 1024)
            if letter != ".":
                (self.model.weight if letter == "w" else self.model.bias).grad.fill_(math.inf)
            for optimizer in self.optimizers:
                optimizer.step()
            self.model.zero_grad()
            found.append(self.engine.loss_scale_state()["value"])
        return found


def test_the_scale_moves_as_a_grad_scalers():
    settings = dict(init_scale=48.0, growth_factor=1.5, backoff_factor=0.25, growth_interval=2)
    steps = random.Random(0).choices("....wb", k=24)
    scaler, wanted = torch.amp.GradScaler("cpu", **settings), []
    optimizer = torch.optim.SGD([param := nn.Parameter(torch.ones(()))])
    for letter in steps:
        optimizer.zero_grad()
        scaler.scale(param * (1 if letter == "." else math.inf)).backward()
        scaler.step(optimizer)
        scaler.update()
        wanted.append(scaler.get_scale())
    assert min(wanted) < 1
    assert Loop(ScaleSchedule(**settings, min_scale=0)).scales(steps) == wanted


@pytest.mark.parametrize(
    ("settings", "steps", "wanted"),
    [
        ({"hysteresis": 2}, "w.bw...ww", [64, 64, 32, 16, 16, 16, 32, 32, 16]),
        ({"hysteresis": 2, "consecutive_hysteresis": True}, "w.b.bbw", [64] * 5 + [32, 16]),
        ({"min_scale": 24}, "wbw", [32, 24, 24]),
        ({"dynamic": False}, "w....", [64] * 5),
    ],
)
def test_hysteresis_a_floor_and_a_static_scale(settings, steps, wanted):
    loop = Loop(ScaleSchedule(init_scale=64, growth_interval=3, **settings))
    assert loop.scales(steps) == wanted
    assert loop.engine.skipped_steps == len(steps.replace(".", ""))


def test_the_state_restores_both_counters():
    schedule = ScaleSchedule(init_scale=64, growth_interval=3, hysteresis=2)
    for rest, wanted in (("w", [32]), ("..", [64, 128])):
        first, second = Loop(schedule), Loop(schedule)
        first.scales("w.")
        second.engine.set_loss_scale(**first.engine.loss_scale_state())
        assert second.scales(rest) == wanted


def step_with_an_idle_rank():
    loop = Loop(ScaleSchedule(init_scale=64, growth_interval=1))
    before = sum(param.sum().item() for param in loop.model.parameters())
    for _ in range(3):
        if place()[0] == 0:
            loop.optimizers[0].backward(loop.model(torch.ones(2, device=device())).sum())
        for optimizer in loop.optimizers:
            optimizer.step()
        loop.model.zero_grad()
    after = sum(param.sum().item() for param in loop.model.parameters())
    return after - before, loop.engine.scale.value


def test_a_rank_that_ran_no_backward_keeps_to_the_others_scale(ranks):
    assert ranks(2).run(step_with_an_idle_rank) == [(pytest.approx(-0.045, abs=1e-6), 512)] * 2


def test_a_schedule_does_nothing_outside_fp16():
    assert Loop(ScaleSchedule(init_scale=4), "bf16").engine.loss_scale_state() is None


@pytest.mark.parametrize(
    "name", [each.name for each in dataclasses.fields(ScaleSchedule) if each.type != "bool"]
)
def test_a_setting_out_of_range_is_named(name):
    with pytest.raises(InvalidInput, match=name):
        ScaleSchedule(**{name: -1})
