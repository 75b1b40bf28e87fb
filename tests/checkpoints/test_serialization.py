import collections
import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import overbrim
from tests.checkpoints.runs import Run, tiny_blocks
from tests.support.training import STREAMED, prepare
from tests.support.training_cases import device


@pytest.fixture(scope="module")
def model():
    return prepare(nn.Linear(2, 2), **STREAMED)[0]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(theirs, np.ndarray | np.generic):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        assert ours == theirs or (math.isnan(ours) and math.isnan(theirs))


@pytest.mark.any_device
def test_extra_round_trips(tmp_path, model):
    extra = {
        "plain": [None, True, 2**80, 0.1, math.inf, math.nan, 1 - 2j, "é\udc80", b"\0\xff", ()],
        "keys": {1: torch.ones(1), "1": torch.zeros(1), (2, "x"): [], None: {}, 2.5: {"tensor": 3}},
        "kinds": [{1, 2}, frozenset("a"), range(1, 9, 2), torch.Size([2]), torch.bfloat16],
        "dicts": [collections.OrderedDict(b=1, a=2), collections.Counter({3: 2})],
        "tensors": (
            torch.randn(9, 7, device=device()).t(),
            torch.randn(40)[::3],
            torch.ones(1).expand(3),
            torch.tensor(3),
            torch.empty(2, 0),
            torch.randn(5).bfloat16(),
            torch.randn(9, dtype=torch.complex64).conj(),
            torch.tensor(1j),
            torch.eye(3).to_sparse(),
            torch.Generator().get_state(),
        ),
        "numpy": [
            *(np.arange(24.0).reshape(2, 3, 4).T, np.array(["ab", "c"]), np.zeros((0, 2))),
            *(np.array(4), np.float64(0.1), np.int8(3), np.True_, np.datetime64("2020-01-01")),
            *(np.str_(""), np.random.default_rng(1).bit_generator.state),
        ],
    }
    with tiny_blocks():
        overbrim.save(tmp_path, model, extra=extra)
    loaded = overbrim.load(tmp_path, model)
    assert_same(loaded, extra)
    assert loaded["numpy"][0].flags.writeable


@pytest.mark.parametrize("extra", [None, 0, "text", [1]])
def test_extra_need_not_be_a_dict(tmp_path, model, extra):
    overbrim.save(tmp_path, model, extra=extra)
    assert overbrim.load(tmp_path, model) == extra


def test_extra_may_hold_a_prepared_parameter(tmp_path, model):
    overbrim.save(tmp_path, model, extra=[model.weight, model.bias.detach()])
    assert_same(overbrim.load(tmp_path, model), [x.clone() for x in model.state_dict().values()])


def test_scheduler_states_round_trip(tmp_path, model):
    def optimizer():
        return torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1, momentum=0.9)

    shared = optimizer()
    stages = [lr_scheduler.LinearLR(shared), lr_scheduler.CosineAnnealingLR(shared, 5)]
    schedulers = [
        lr_scheduler.SequentialLR(shared, stages, [2]),
        lr_scheduler.MultiStepLR(optimizer(), [2, 2, 4]),
        lr_scheduler.LambdaLR(optimizer(), lambda step: 0.5),
        lr_scheduler.OneCycleLR(optimizer(), 1.0, 10),
        lr_scheduler.CyclicLR(optimizer(), 0.1, 1.0),
        lr_scheduler.ReduceLROnPlateau(optimizer()),
        lr_scheduler.CosineAnnealingWarmRestarts(optimizer(), 3),
    ]
    states = [scheduler.state_dict() for scheduler in schedulers]
    overbrim.save(tmp_path, model, extra=states)
    assert_same(overbrim.load(tmp_path, model), states)


def test_group_settings_round_trip(tmp_path):
    def optimizer(model):
        return torch.optim.AdamW(model.named_parameters(), lr=torch.tensor(0.01))

    first, second = Run({}, optimizer=optimizer), Run({}, optimizer=optimizer)
    first.train(2)
    first.optimizer.param_groups[0].update(betas=(0.5, 0.6), label="all")
    first.save(tmp_path)
    second.load(tmp_path)
    ours, theirs = (run.optimizer.state_dict()["param_groups"] for run in (second, first))
    assert_same(ours, theirs)


@dataclasses.dataclass
class Position:
    step: int = 0


def endless():
    found = []
    found.append(found)
    return found


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (Position(), "is a Position"),
        (Path("a"), "is a PosixPath"),
        (print, "is a builtin_function"),
        (collections.namedtuple("Pair", "a b")(1, 2), "is a Pair"),
        (np.array([None]), "is a numpy value of dtype object"),
        (torch.empty(2, device="meta"), "is a meta"),
        (endless(), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_values_are_refused_before_anything_is_written(tmp_path, model, value, problem):
    with pytest.raises(overbrim.InvalidInput, match=rf"extra\.data\.1.*: it {problem}"):
        overbrim.save(tmp_path / "run" / "c", model, extra={"data": [0, value]})
    assert not any(tmp_path.iterdir())
