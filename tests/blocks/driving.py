"""Drive ``Blocks`` with one mode, and see what it does."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from overbrim.blocks.modes import Blocks


class Driver:
    def __init__(self, model, mode, **options):
        self.mode, self.asked, self.calls = mode, [], []
        self.blocks = Blocks(model, self.choose, lambda i, call: self.calls.append(call), **options)

    def choose(self, index):
        self.asked.append(index)
        return self.mode

    def modes(self):
        return {call.mode for call in self.calls}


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
