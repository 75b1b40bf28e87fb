"""Drive a model's block runners with one mode, and see what they do."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from overbrim.blocks.host import BlockHost
from overbrim.blocks.runner import install_runners
from overbrim.planner.block_plan import BlockPolicy
from overbrim.platform.ownership import internal


class Driver(BlockHost):
    chooses_modes = True

    def __init__(self, model, mode, forced=None):
        self.mode, self.asked, self.calls = mode, [], []
        install_runners(model, BlockPolicy(forced_mode=forced), self)

    def observe(self, index, call):
        self.calls.append(call)

    def choose(self, index):
        self.asked.append(index)
        return self.mode

    def modes(self):
        return {call.mode for call in self.calls}


@internal  # Or the blocks that it watches would not be recomputed.
class Count(TorchDispatchMode):
    """Counts an operator. Recomputation undoes whatever a block could count with itself."""

    def __init__(self, operator):
        super().__init__()
        self.operator, self.count = operator, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket is self.operator
        return func(*args, **(kwargs or {}))


def gradients(model):
    return [param.grad for param in model.parameters()]


def assert_identical(ours, plain):
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
