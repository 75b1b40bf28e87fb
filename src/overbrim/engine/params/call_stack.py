"""The module calls that are under way, with what each has pinned."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType

import torch

from overbrim.platform.torch_private import autograd, internals


@dataclass(eq=False)
class ActiveCall:
    owner: object
    frame: tuple[int, CodeType] | None  # Not the frame itself, whose variables must be let go.
    in_backward: bool
    with_grad: bool = field(default_factory=torch.is_grad_enabled)
    pins: ExitStack = field(default_factory=ExitStack)
    thread_state: ExitStack = field(default_factory=ExitStack)


class CallStack(list[ActiveCall]):
    def open(self, owner: object, frame: FrameType | None) -> ActiveCall:
        self.append(
            ActiveCall(owner, frame and (id(frame), frame.f_code), internals.backward_id() >= 0)
        )
        return self[-1]

    @contextmanager
    def during(self, *, with_grad: bool = True) -> Iterator[None]:
        """Treat the block as a call of a module."""
        opened = self.open(owner := object(), None)
        opened.with_grad &= with_grad
        try:
            yield
        finally:
            if not self.is_innermost(owner):
                self.close_abandoned(sys._getframe())
            self.close(owner)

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

    def is_innermost(self, owner: object) -> bool:
        return bool(self) and self[-1].owner is owner

    def close(self, owner: object) -> None:
        if self.is_innermost(owner):
            opened = self.pop()
            with opened.pins:
                opened.thread_state.close()

    def close_abandoned(self, caller: FrameType | None) -> None:
        """torch runs no forward hook after Ctrl-C, so look for calls whose frames have ended."""
        running = set()
        while self and caller is not None:
            running.add((id(caller), caller.f_code))
            caller = caller.f_back
        while self and self[-1].frame is not None and self[-1].frame not in running:
            if self[-1].in_backward:  # autograd has put the thread's state back itself.
                self[-1].thread_state.pop_all()
            self.close(self[-1].owner)
