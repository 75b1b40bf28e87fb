"""The module calls that are under way, with what each has pinned."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from types import CodeType, FrameType

from overbrim.platform.torch_private import internals


@dataclass(eq=False)
class ActiveCall:
    owner: object
    frame: tuple[int, CodeType] | None  # Not the frame itself, whose variables must be let go.
    in_backward: bool
    pins: ExitStack = field(default_factory=ExitStack)
    thread_state: ExitStack = field(default_factory=ExitStack)


class CallStack(list[ActiveCall]):
    def open(self, owner: object, frame: FrameType | None) -> ActiveCall:
        self.append(
            ActiveCall(owner, frame and (id(frame), frame.f_code), internals.backward_id() >= 0)
        )
        return self[-1]

    def close(self, owner: object) -> None:
        if self and self[-1].owner is owner:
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
