"""Tell the hooks, modes and wrappers that Overbrim installs from those of the user's program.

A marked hook is left out of copies of the model, and does not stop a block from being compiled,
tiled or recomputed. So mark only code that those paths account for: an unmarked hook costs speed,
but a wrongly marked one is skipped.
"""

from __future__ import annotations

from typing import TypeVar

from torch.overrides import TorchFunctionMode

_Marked = TypeVar("_Marked")
_MARK = "_overbrim_internal"


def internal(definition: _Marked) -> _Marked:
    """Mark a function, or a class with its instances and their bound methods."""
    setattr(definition, _MARK, True)
    return definition


def is_internal(value: object) -> bool:
    return getattr(getattr(value, "__self__", value), _MARK, False) is True


@internal
class CastingMode(TorchFunctionMode):
    """Base of the modes that cast a model's operands. A recomputation must enter them again."""


@internal
class CastingHook:
    """Base of the one kind of pre-hook that compiled and tiled code still runs. It has no state."""
