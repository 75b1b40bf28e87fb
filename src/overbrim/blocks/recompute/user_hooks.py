"""The user's forward hooks inside a block. They must run once, so the second pass skips them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from overbrim.blocks.recompute.execution_state import generator_states
from overbrim.blocks.recompute.first_pass import FirstPass
from overbrim.blocks.recompute.module_state import ModuleState
from overbrim.blocks.recompute.side_effects import InputReads, SideEffectDetector, VersionSnapshot
from overbrim.platform.ownership import is_internal
from overbrim.platform.torch_private import internals, recomputation

_Hook = Callable[..., Any]


def _is_part_of_forward(hook: _Hook) -> bool:
    """Is this our fetch or cast hook, or torch's weight norm? Those must run in both passes."""
    home = getattr(hook, "__module__", None) or ""
    return is_internal(hook) or home.startswith("torch.nn.utils.")


def _user_hooks(modules: Sequence[nn.Module]) -> list[tuple[dict[int, _Hook], int, _Hook]]:
    return [
        (table, key, hook)
        for table in recomputation.forward_hook_tables(modules)
        for key, hook in table.items()
        if not _is_part_of_forward(hook)
    ]


@contextmanager
def _replaced(modules: Sequence[nn.Module], replace: Callable[[_Hook], _Hook]) -> Iterator[None]:
    """Inside the ``with``, each of the user's hooks is replaced by ``replace(hook)``."""
    hooks = _user_hooks(modules)
    for table, key, hook in hooks:
        table[key] = replace(hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:  # A hook may remove itself.
                table[key] = hook


def _nothing(*_: Any) -> None:
    return None


def without_hooks(function: Callable[..., Any], modules: Sequence[nn.Module]) -> Callable[..., Any]:
    """Wrap ``function`` so that the user's hooks on these modules do not run."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with _replaced(modules, lambda hook: _nothing):
            return function(*args, **kwargs)

    return run


class UserHooks:
    """Finds out whether a hook changed the first pass, which then cannot be repeated without it.

    ``probed`` swaps entries of torch's hook tables, global ones included, for the length of the
    first pass. The wrappers run on whichever thread calls the modules.
    """

    def __init__(self, modules: Sequence[nn.Module], first: FirstPass, state: ModuleState) -> None:
        self._modules, self._first, self._state = modules, first, state
        self.interfered = False

    @contextmanager
    def probed(self, *, compiled: bool) -> Iterator[None]:
        """Watch the user's hooks during the first pass, and set ``interfered``."""
        if compiled:  # Swapping the hooks would recompile the block, so assume the worst.
            self.interfered = bool(_user_hooks(self._modules))
            yield
            return
        with _replaced(self._modules, lambda hook: lambda *args: self._probe(hook, args)):
            yield

    def _probe(self, hook: _Hook, args: tuple[Any, ...]) -> Any:
        """Run a hook, and note if it replaced, edited or saved a value, or drew random numbers."""
        saves, objects = self._first.save_count(), self._editable_objects(args)
        tensors = [each for each in objects if isinstance(each, Tensor)]
        draws, state_has_changed = generator_states(), self._state.watch()
        versions = VersionSnapshot(tensors)
        with SideEffectDetector(tensors, set(), InputReads([])) as side_effects:
            result = hook(*args)
        self.interfered |= (
            result is not None
            or saves != self._first.save_count()
            or list(map(id, objects)) != list(map(id, self._editable_objects(args)))
            or versions.edited() is not None
            or side_effects.detected()
            or state_has_changed()
            or draws != generator_states()
        )
        return result

    def _editable_objects(self, args: tuple[Any, ...]) -> list[Any]:
        """Return what a hook could replace or edit to change the rest of the forward."""
        fields = (value for module in self._modules for value in vars(module).values())
        return [*internals.tree_leaves(args), *fields, *args[0].buffers(recurse=False)]
