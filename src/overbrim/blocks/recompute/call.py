"""One call whose activations are to leave the device, by recomputation or by offloading."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from overbrim.blocks.recompute.call_arguments import CallArguments
from overbrim.blocks.recompute.first_pass import FirstPass, storages
from overbrim.blocks.recompute.module_state import ModuleState
from overbrim.blocks.recompute.second_pass import SecondPass
from overbrim.blocks.recompute.side_effects import (
    InputReads,
    SideEffectDetector,
    VersionSnapshot,
)
from overbrim.blocks.recompute.user_hooks import UserHooks, without_hooks
from overbrim.hooks.forward_wrapper import outermost_attribute
from overbrim.planner.activation_profile import Mode
from overbrim.platform.torch_private import compiler, internals


class RecomputedCall:
    """Runs the first pass, and tells whether a second would give the same tensors.

    Call ``run``, then ``drop`` if ``can_recompute()``, and else ``move_to_host``. All on one
    thread.
    """

    def __init__(self, name: str, arguments: CallArguments, state: ModuleState) -> None:
        self._name, self._arguments, self._state = name, arguments, state
        self.first = FirstPass()
        self.compiled = any(map(internals.is_compiled, state.modules))
        self._inputs = inputs = arguments.tensors
        fixed = [*inputs, *state.shared]
        nested = [t for i, t in enumerate(inputs) if i not in arguments.direct]
        self._versions = VersionSnapshot(fixed)
        self._reads = InputReads([] if self.compiled else nested)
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
        """Return ``function``'s result. The second pass will call ``again`` in its place.

        ``own`` lists the inputs that only this call holds, which ``offload`` moves to the host.
        """
        self._second_pass = SecondPass(
            again,
            self._name,
            self._arguments,
            self._state,
            self._side_effects.other_weights,
            own=own,
            offload=offload,
        )
        try:
            return self.first.run(
                function, args, kwargs, None if self.compiled else self._side_effects
            )
        finally:
            self._second_pass.offloaded.release_originals()

    def saved_bytes(self) -> int:
        """Return the size of what was saved, without inputs, weights and buffers."""
        return self.first.saved_bytes(storages(self._inputs) | self._state.storages)

    def can_recompute(self) -> bool:
        """Did the first pass leave unchanged everything that a second pass would need?"""
        unchanged = (
            not self._side_effects.detected()
            and self._versions.edited(self._reads.originals) is None
        )
        # A mode of the program's may change any result, and be gone by backward.
        return unchanged and self._state.can_restore() and not compiler.has_programs_mode()

    def drop(self) -> None:
        """Free the saved tensors. Backward will run the second pass to get them again."""
        self.first.drop(self._second_pass, self._reads)

    def move_to_host(self) -> None:
        """Offload the saved tensors instead, for a call that cannot be repeated."""
        self.first.move_to_host(self._state.storages)


def run_block(
    mode: Mode, block: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, Mode, int | None]:
    """Run a block that is to be recomputed or offloaded, or do the nearest thing that is right.

    Return its result, the mode that was applied, and the bytes that it saved unless it was kept.
    """
    arguments = CallArguments(args, kwargs)
    state = ModuleState([block, *arguments.stateful], with_variables=True)
    call = RecomputedCall(type(block).__name__, arguments, state)
    # A wrapper of ``forward`` is inside the block's own hooks, so a second pass never meets them.
    hooked = state.modules if outermost_attribute(block) != "forward" else state.modules[1:]
    hooks, again = UserHooks(hooked, call.first, state), without_hooks(function, hooked)
    own, offload = arguments.owned_indices(), mode is Mode.OFFLOAD
    with hooks.probed(compiled=call.compiled):
        result = call.run(function, args, kwargs, again=again, own=own, offload=offload)
    if call.first.checkpoints_inside and not offload:
        return result, Mode.KEEP, None
    saved_bytes = call.saved_bytes()
    if call.first.checkpoints_inside or hooks.interfered or not call.can_recompute():
        call.move_to_host()
        return result, Mode.OFFLOAD, saved_bytes
    call.drop()
    return result, mode, saved_bytes
