"""One call whose activations are not to stay: its first pass, and the verdict on replaying it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from overbrim.activations.recompute.call_arguments import Arguments
from overbrim.activations.recompute.first_pass import Pass, storages
from overbrim.activations.recompute.module_state import State
from overbrim.activations.recompute.second_pass import Replay
from overbrim.activations.recompute.side_effects import Reads, SideEffectDetector, Versions
from overbrim.platform.torch_private import internals


def is_compiled(module: nn.Module) -> bool:
    return internals.compiled_call(module) is not None or internals.has_compiled_forward(module)


class Call:
    def __init__(self, name: str, arguments: Arguments, state: State) -> None:
        self._name, self._arguments, self._state = name, arguments, state
        self.first = Pass()
        self.compiled = any(map(is_compiled, state.modules))
        self._inputs = inputs = arguments.tensors
        fixed = [*inputs, *state.shared]
        tucked_away = [t for i, t in enumerate(inputs) if i not in arguments.direct]
        self._versions = Versions(fixed)
        self._reads = Reads([] if self.compiled else tucked_away)
        self._side_effects = SideEffectDetector(fixed, state.generators, self._reads)

    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        again: Callable[..., Any],
        own: list[int],
        offload: bool,
    ) -> Any:
        self._replay = Replay(
            again,
            self._name,
            self._arguments,
            self._state,
            own=own,
            offload=offload,
        )
        try:
            return self.first.run(
                function, args, kwargs, None if self.compiled else self._side_effects
            )
        finally:
            self._replay.offloaded.release_originals()

    def saved_bytes(self) -> int:
        return self.first.saved_bytes(storages(self._inputs) | self._state.storages)

    def can_replay(self) -> bool:
        unchanged = (
            not self._side_effects.upset() and self._versions.edited(self._reads.originals) is None
        )
        return unchanged and self._state.can_restore()

    def drop(self) -> None:
        self.first.drop(self._replay, self._reads)

    def move_to_host(self) -> None:
        self.first.move_to_host(self._state.storages)
