"""Remember the choices of each forward, so that its recomputation makes the same ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

from overbrim.platform.torch_private import autograd, internals

_Choice = TypeVar("_Choice")
_MOST_CHANGES = 256


class ChoiceHistory(Generic[_Choice]):
    """Stores each change of a choice, with the sequence number of the next autograd node.

    Several forwards may be pending, and the checkpoint may be the user's own. So only the number
    of the node that asks for a recomputation tells which forward it repeats.

    The thread that runs the module calls it, or autograd's while that thread waits.
    """

    def __init__(self) -> None:
        self._changes = defaultdict[Hashable, list[tuple[int, _Choice]]](list)

    def choose(self, key: Hashable, decide: Callable[[], _Choice]) -> _Choice:
        """Return ``decide()``. In backward, return what it gave in the forward being repeated."""
        if not torch.is_grad_enabled():
            if autograd.inside_custom_forward():  # A reentrant checkpoint makes its graph afresh.
                self._changes.clear()
            return decide()
        changes = self._changes[key]
        if internals.backward_id() >= 0:
            node = autograd.running_node()
            made = autograd.next_node_number() if node is None else autograd.node_number(node)
            earlier = (choice for since, choice in reversed(changes) if since <= made)
            return next(earlier, changes[0][1]) if changes else decide()
        since, choice = autograd.next_node_number(), decide()
        if not changes or changes[-1][1] != choice:
            changes[:] = *changes[1 - _MOST_CHANGES :], (since, choice)
        return choice
