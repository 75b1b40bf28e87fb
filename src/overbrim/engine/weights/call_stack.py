"""The module calls that are under way, with what each has pinned."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from overbrim.platform import signals
from overbrim.platform.torch_private import autograd, internals


@dataclass(eq=False)
class ActiveCall:
    owner: object
    with_grad: bool = field(default_factory=torch.is_grad_enabled)
    held: ExitStack = field(default_factory=ExitStack)  # its pins and its thread-local state


class CallStack(list[ActiveCall]):
    """A module whose hook opens a call needs a ``CallGuard``, which closes it after Ctrl-C."""

    def open(self, owner: object) -> ActiveCall:
        self.append(ActiveCall(owner))
        return self[-1]

    @contextmanager
    def during(self, *, with_grad: bool = True) -> Iterator[None]:
        """Treat the block as a call of a module."""
        depth = len(self)
        try:
            self.open(object()).with_grad &= with_grad
            yield
        finally:
            self.unwind(depth)

    def is_running(self) -> bool:
        """Is the caller in the model's forward, in any backward, or in code that those may repeat?

        A checkpointed function must see the same weights when backward runs it again.
        """
        if self or internals.backward_id() >= 0:
            return True
        return internals.saved_tensor_hooks() is not None or autograd.inside_custom_forward()

    def uses_working_weights(self) -> bool:
        """Not in a ``no_grad`` block of a training forward, where models update their teachers."""
        if torch.is_grad_enabled() or autograd.inside_custom_forward():
            return self.is_running()
        if self:
            return not self[-1].with_grad
        return internals.backward_id() >= 0 and internals.saved_tensor_hooks() is None

    def is_in_kernel(self) -> bool:
        """Is the caller a custom autograd function's own code, and not a checkpointed module's?"""
        if torch.is_grad_enabled() or (self and not self[-1].with_grad):
            return False
        return autograd.inside_custom_function()

    def is_in_backward_node(self) -> bool:
        """Is the caller computing gradients, and not repeating a forward?"""
        return not self and not torch.is_grad_enabled() and internals.backward_id() >= 0

    def is_innermost(self, owner: object) -> bool:
        return bool(self) and self[-1].owner is owner

    def close(self, owner: object) -> None:
        if self.is_innermost(owner):
            self.unwind(len(self) - 1)

    def unwind(self, depth: int) -> None:
        """Close all calls but the outermost ``depth``."""
        with signals.deferred:
            while len(self) > depth:
                self.pop().held.close()
