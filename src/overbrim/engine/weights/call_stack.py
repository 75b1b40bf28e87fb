"""The stack of running module calls, which also tells whether code runs inside the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from overbrim.platform import signals
from overbrim.platform.torch_private import autograd, internals


@dataclass(eq=False)
class ActiveCall:
    """One running call: the hook that opened it, and the grad mode that it began in."""

    owner: object
    with_grad: bool = field(default_factory=torch.is_grad_enabled)
    held: ExitStack = field(default_factory=ExitStack)  # undoes its pins and saved-tensor hooks


class CallStack(list[ActiveCall]):
    """One model's running calls, outermost first.

    A module whose hook opens a call needs a ``CallGuard``, since torch skips the closing hook after
    Ctrl-C.
    """

    def open(self, owner: object) -> ActiveCall:
        """Push a call, which ``close(owner)`` or ``unwind`` ends."""
        self.append(ActiveCall(owner))
        return self[-1]

    @contextmanager
    def during(self, *, with_grad: bool = True) -> Iterator[None]:
        """Treat the block as a module call. ``with_grad=False`` marks it as inference."""
        depth = len(self)
        try:
            self.open(object()).with_grad &= with_grad
            yield
        finally:
            self.unwind(depth)

    def is_running(self) -> bool:
        """Return whether the caller is in this model's forward, or in any backward.

        Code under saved-tensor hooks or in a custom function's forward counts too. It may be
        checkpointed, and must then see the same weights when backward runs it again.
        """
        if self or internals.backward_id() >= 0:
            return True
        return internals.saved_tensor_hooks() is not None or autograd.inside_custom_forward()

    def uses_working_weights(self) -> bool:
        """Return whether ``module.weight`` should give the working weight, and not the master.

        That is so in forward and backward, except in a ``no_grad`` block inside a training forward
        or its recomputation, where models update the weights of an EMA teacher.
        """
        if torch.is_grad_enabled() or autograd.inside_custom_forward():
            return self.is_running()
        if self:
            return not self[-1].with_grad
        return internals.backward_id() >= 0 and internals.saved_tensor_hooks() is None

    def is_in_kernel(self) -> bool:
        """Return whether the caller is a custom autograd function's own code, such as a kernel.

        A module that reentrant checkpointing runs inside such a function does not count.
        """
        if torch.is_grad_enabled() or (self and not self[-1].with_grad):
            return False
        return autograd.inside_custom_function()

    def is_in_backward_node(self) -> bool:
        """Return whether the caller is computing gradients, and not recomputing a forward."""
        return not self and not torch.is_grad_enabled() and internals.backward_id() >= 0

    def is_innermost(self, owner: object) -> bool:
        """Return whether ``owner`` opened the innermost running call."""
        return bool(self) and self[-1].owner is owner

    def close(self, owner: object) -> None:
        """Close the innermost call, if ``owner`` opened it."""
        if self.is_innermost(owner):
            self.unwind(len(self) - 1)

    def unwind(self, depth: int) -> None:
        """Close all calls but the outermost ``depth``, and release what they pinned."""
        with signals.deferred:
            while len(self) > depth:
                self.pop().held.close()
