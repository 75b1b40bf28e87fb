"""Choose whether a module runs compiled or tiled, so that a recomputation repeats its forward."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from overbrim.platform.torch_private import autograd, internals

# Either path needs all of a module's weights as ordinary parameters on the device. It is given the
# module's inputs.
WeightHolder = Callable[[nn.Module, tuple[Any, ...]], AbstractContextManager[None]]
_MOST_CHANGES = 256


class PathChoices:
    """Remembers each change of a choice, with the number of the first autograd node after it.

    Several forwards may be pending, and the checkpoint may be the user's own. So the node that
    asks for a recomputation is all that tells which forward it repeats.

    The thread that runs the module calls it, or autograd's while that one waits.
    """

    def __init__(self) -> None:
        self._changes = WeakKeyDictionary[nn.Module, dict[Hashable, deque[tuple[int, bool]]]]()

    def choose(self, module: nn.Module, key: Hashable, decide: Callable[[], bool]) -> bool:
        """Return ``decide()``, or in backward what it gave then. Without gradients it is False."""
        if not torch.is_grad_enabled():
            if autograd.inside_custom_forward():  # A reentrant checkpoint makes its graph afresh.
                self._changes.pop(module, None)
            return False
        changes = self._changes.setdefault(module, {}).setdefault(key, deque(maxlen=_MOST_CHANGES))
        if internals.backward_id() >= 0:
            node = autograd.running_node()
            made = autograd.next_node_number() if node is None else autograd.node_number(node)
            earlier = (choice for since, choice in reversed(changes) if since <= made)
            return next(earlier, changes[0][1]) if changes else decide()
        since, choice = autograd.next_node_number(), decide()
        if not changes or changes[-1][1] != choice:
            changes.append((since, choice))
        return choice
