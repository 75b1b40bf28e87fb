"""Objects that a generic optimizer keeps: a checkpoint holds them, or is refused."""

import itertools
import random
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import overbrim
from overbrim.checkpoints.generic_state import GenericSave
from tests.engine.optimizer.test_generic_optimizers import CLOSE, TIGHT, build, train
from tests.support.optimizers import Base
from tests.support.training import on_ranks

pytestmark = pytest.mark.any_device


class Clock:
    def __init__(self, ticks=0):
        self.ticks, self.lock = ticks, threading.Lock() if ticks else None

    def tick(self):
        self.ticks += 1
        return self.ticks


class Drawing(Base):
    """Its step size comes from objects without tensors, from its constructor and from its steps."""

    def __init__(self, params):
        super().__init__(params)
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.parts, self.late = SimpleNamespace(clocks=[Clock(1)]), None

    def update(self, p, state, lr):
        self.late = self.late or Clock()
        legacy = state.setdefault("legacy", np.random.RandomState(p.numel()))
        own = state.setdefault("own", np.random.Generator(np.random.Philox(p.numel())))
        draws = self.python.gauss() + self.numpy.random() + legacy.randn() + own.random()
        p -= lr * (draws + self.parts.clocks[0].tick() / self.late.tick()) / 10 * p.grad


def test_generators_and_counters_resume(tmp_path):
    ours = build(Drawing, TIGHT)
    for steps in (range(2), range(0), range(2, 3)):  # One save follows a load at once.
        train(*ours, steps)
        overbrim.save(tmp_path, *ours)
        overbrim.load(tmp_path, *(ours := build(Drawing, TIGHT)))
    torch.testing.assert_close(train(*ours, [3, 4]), train(*build(Drawing), range(5)), **CLOSE)


class Counting(Base):
    """From its second step on, it counts with an object that no checkpoint can hold."""

    in_state, steps = True, 0

    def step(self):
        self.steps += 1
        super().step()

    def update(self, p, state, lr):
        home = state if self.in_state else vars(self)
        count = next(home.setdefault("count", itertools.count(2))) if self.steps > 1 else 1
        p -= lr / count * p.grad


def check_refusal(folder, in_state):
    def built(options=None):
        model, optimizer = build(Counting, options)
        optimizer.in_state = in_state
        return model, optimizer

    ours = built(TIGHT)
    saved = train(*ours, [0], [0])
    overbrim.save(folder, *ours)
    train(*ours, [1], [0])
    place = "state.count" if in_state else "count"
    with pytest.raises(overbrim.CheckpointError, match=f"Counting.{place} is a count"):
        overbrim.save(folder, *ours)
    expected = train(*built(), range(3), [0])
    torch.testing.assert_close(train(*ours, [2], [0]), expected, **CLOSE)
    overbrim.load(folder, *(ours := built(TIGHT)))
    torch.testing.assert_close(dict(ours[0].state_dict()), saved, **CLOSE)
    torch.testing.assert_close(train(*ours, [1, 2], [0]), expected, **CLOSE)


@pytest.mark.parametrize(("count", "in_state"), [(1, False), (2, True)])
def test_state_that_would_be_lost_is_refused_and_the_old_checkpoint_stands(
    ranks, tmp_path, count, in_state
):
    on_ranks(ranks, count, check_refusal, tmp_path, in_state)


@pytest.mark.filterwarnings("error")
def test_functions_and_the_programs_objects_stay_as_the_new_optimizer_has_them(tmp_path):
    def built(options=None):
        model, optimizer = build(Base, options)
        optimizer.lock, optimizer.settings = threading.Lock(), Clock(1)
        optimizer.update = lambda p, state, lr: p.sub_(lr * p.grad)
        return model, optimizer

    first, second = built(TIGHT), built(TIGHT)
    train(*first, [0])
    first[1].report = print
    overbrim.save(tmp_path, *first)
    second[1].settings.ticks, lock = 7, second[1].lock
    overbrim.load(tmp_path, *second)
    assert second[1].settings.ticks == 7 and second[1].lock is lock
    torch.testing.assert_close(train(*second, [1]), train(*built(), [0, 1]), **CLOSE)


def test_an_earlier_releases_checkpoint_that_lacks_an_object_still_opens(tmp_path):
    def fields_of_0_2(self, fields=GenericSave.fields):
        return {key: value for key, value in fields(self).items() if key != "complete"}

    first, second = build(Counting, TIGHT), build(Counting, TIGHT)
    train(*first, range(2))
    with (
        mock.patch.object(GenericSave, "fields", fields_of_0_2),
        mock.patch.object(GenericSave, "_refuse_lost_state"),
    ):
        overbrim.save(tmp_path, *first)
    with pytest.warns(UserWarning, match="earlier release .* without a count"):
        overbrim.load(tmp_path, *second)
    assert second[1].steps == 2
    expected = train(*build(Counting), range(2))
    torch.testing.assert_close(dict(second[0].state_dict()), expected, **CLOSE)
