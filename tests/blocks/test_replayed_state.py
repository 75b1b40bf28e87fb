"""Whatever a block reads or changes besides its tensors, recomputation gives plain gradients."""

import collections
import dataclasses
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from overbrim.planner.activation_profile import Mode
from tests.blocks.driving import Driver, assert_identical, gradients
from tests.blocks.test_runner import Block, rows, stack
from tests.support.training import adamw, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
PYTHONS, NUMPYS = random.Random(), np.random.default_rng()
COUNTS, SPACE = collections.Counter(), SimpleNamespace()


@dataclasses.dataclass(slots=True)
class Slots:
    count: int = 0


class Task:
    def __init__(self):
        self.name = "task"


class Scaled(Block):
    """A subclass gives ``scale``, which depends on some state and may change it."""

    def __init__(self):
        super().__init__()
        self.slots, self.array, self.long = Slots(), np.zeros(1), [0] * 5000
        self.queue, self.tasks, self.weights = {"a": 1, "b": 2, "c": 3}, [], {}

    def forward(self, x, task, generator):
        return self.down((self.up(x) * self.scale(x, task, generator)).sin())


class GlobalGenerators(Scaled):
    def scale(self, *_):
        return PYTHONS.random() + NUMPYS.random()


class GlobalCounters(Scaled):
    def scale(self, *_):
        COUNTS["calls"] += 1
        SPACE.calls += 1
        return COUNTS["calls"] + SPACE.calls


class GeneratorArgument(Scaled):
    def scale(self, x, task, generator):
        return generator.random()


class Attributes(Scaled):
    def scale(self, *_):
        self.slots.count += 1
        self.array += 1
        self.long[0] += 1
        return self.slots.count + self.array.item() + self.long[0]


class RotatingDict(Scaled):
    def scale(self, *_):
        key = next(iter(self.queue))
        self.queue[key] = self.queue.pop(key)
        return self.queue[key]


class ComparesIdentity(Scaled):
    def scale(self, x, task, _):
        return 1 + (task in self.tasks)


class LooksUpItsArgument(Scaled):
    def scale(self, x, task, _):
        return self.weights.get(task, 1)


class ReadsATensorsAttribute(Scaled):
    def scale(self, x, *_):
        return getattr(x, "factor", 1)


class HookFillsADict(Scaled):
    def __init__(self):
        super().__init__()
        self.seen = seen = {}
        self.up.register_forward_hook(lambda module, args, out: seen.update(up=out))

    def scale(self, *_):
        return self.seen["up"].tanh()


class HookDraws(Scaled):
    def __init__(self):
        super().__init__()
        self.up.register_forward_hook(lambda *_: [random.random(), None][1])

    def scale(self, *_):
        return random.random()


class HookEditsData(Scaled):
    def __init__(self):
        super().__init__()
        self.up.register_forward_hook(lambda module, args, out: [out.data.clamp_(0), None][1])

    def scale(self, *_):
        return 1


REPLAYED = [GlobalGenerators, GlobalCounters, GeneratorArgument, Attributes, RotatingDict]
REPLAYED += [ComparesIdentity, LooksUpItsArgument, ReadsATensorsAttribute]


def two_steps(model):
    random.seed(0), PYTHONS.seed(0), COUNTS.clear()
    NUMPYS.bit_generator.state, SPACE.calls = np.random.default_rng(0).bit_generator.state, 0
    task, generator = Task(), np.random.default_rng(1)
    for _ in range(2):
        x = rows()
        for block in model:
            x.factor = 2
            if isinstance(block, ComparesIdentity):
                block.tasks = [task]
            if isinstance(block, LooksUpItsArgument):
                block.weights = {task: 3}
            x = block(x, task, generator)
        x.square().sum().backward()
    draws = [each.random() for each in (random, PYTHONS, NUMPYS, generator)]
    state = [(m.slots.count, m.array.item(), m.long[0], list(m.queue.values())) for m in model]
    return gradients(model), draws, state, COUNTS["calls"], SPACE.calls


@pytest.mark.parametrize("kind", [*REPLAYED, HookFillsADict, HookDraws, HookEditsData])
def test_state_is_replayed_or_the_block_is_offloaded(kind):
    plain, model = two_steps(stack(kind)), stack(kind)
    driver = Driver(model, Mode.RECOMPUTE)
    assert_identical(two_steps(model), plain)
    assert driver.modes() == {Mode.RECOMPUTE if kind in REPLAYED else Mode.OFFLOAD}


class HalvesLinears(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result / 2 if func is F.linear else result


class HalvesMatmuls(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result / 2 if func is torch.ops.aten.addmm.default else result


@pytest.mark.parametrize(
    ("context", "applied"),
    [
        (HalvesLinears, Mode.OFFLOAD),
        (HalvesMatmuls, Mode.OFFLOAD),
        (lambda: torch.device(device()), Mode.RECOMPUTE),
    ],
)
def test_a_mode_around_the_forward_alone(context, applied):
    def step(model):
        with context():
            out = model(rows())
        out.square().sum().backward()
        return gradients(model)

    plain, model = step(stack()), stack()
    driver = Driver(model, Mode.RECOMPUTE)
    assert_identical(step(model), plain)
    assert driver.modes() == {applied}


class CheckpointsAPart(Block):
    """As diffusers' blocks do, under the names that Transformers gives a whole layer's."""

    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = True
        self._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)

    def forward(self, x):
        hidden = self._gradient_checkpointing_func(self.up, x)
        return x + self._gradient_checkpointing_func(functools.partial(self.down), hidden.sin())


@pytest.mark.parametrize("activations", ["auto", "recompute", "offload"])
def test_a_block_that_checkpoints_its_parts_runs_as_written(activations):
    def step(model):
        (out := model(rows())).square().sum().backward()
        return out, [grad.clone() for grad in gradients(model)]

    plain, model = step(stack(CheckpointsAPart)), stack(CheckpointsAPart)
    prepare(model, adamw(model), activations=activations)
    torch.testing.assert_close(step(model), plain)
