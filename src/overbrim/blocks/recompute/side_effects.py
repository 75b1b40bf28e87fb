"""Detect side effects of a first pass that a second pass could not undo or repeat."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from overbrim.blocks import offloaded_tensors
from overbrim.blocks.recompute.saved_tensors import is_weight
from overbrim.errors import Unsupported
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals

_DETACHES = {Tensor.detach, torch.detach}
# These save their noise before they draw it, so a second pass that ends there would miss it.
_SAVE_EARLY = {torch.rrelu, torch.rrelu_, torch.nn.functional.rrelu}


def _version(tensor: Tensor) -> tuple[int, int]:
    """Return a tensor's count of edits. A master also counts those that bump no version."""
    count_edits = getattr(type(tensor), "count_edits", None)
    return count_edits(tensor) if count_edits else 0, internals.version(tensor)


class VersionSnapshot:
    """Tensors' version counters at one moment, by which to find in-place edits."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        with internals.no_subclasses():
            self._versions = [(tensor, _version(tensor)) for tensor in tensors]

    def add(self, tensor: Tensor) -> None:
        with internals.no_subclasses():
            self._versions.append((tensor, _version(tensor)))

    def edited(self, but: Container[int] = ()) -> Tensor | None:
        """Return a tensor edited since then, leaving out those whose ids are in ``but``."""
        with internals.no_subclasses():
            edited = (t for t, then in self._versions if _version(t) != then)
            return next((tensor for tensor in edited if id(tensor) not in but), None)

    def refuse_edits(self, module_name: str, alternative: str = "") -> None:
        """Raise if a module's weights or buffers have changed, before its forward is repeated."""
        if (edited := self.edited()) is not None:
            raise Unsupported(
                f"A weight or buffer of {module_name}, of shape {list(edited.shape)}, was modified "
                "by an inplace operation between forward and backward, so the forward cannot be "
                f"repeated. Edit it, or call optimizer.step(), only after backward.{alternative}"
            )


class InputReads:
    """Records which of the tensors nested in an argument, such as a cache, the call reads."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.unread = {id(tensor): internals.version(tensor) for tensor in tensors}
        self.originals: dict[int, Tensor] = {}  # so that a cache may count its length in place

    def note(self, values: Sequence[Any]) -> None:
        """Mark these operands as read, and copy a small one before the operator can edit it."""
        for value in values:
            if isinstance(value, list | tuple):
                self.note(value)
            elif (version := self.unread.pop(id(value), None)) is not None:
                intact = version == internals.version(value)
                if intact and not value.requires_grad and offloaded_tensors.is_small(value):
                    self.originals[id(value)] = offloaded_tensors.duplicate(value)


@internal
class SideEffectDetector(TorchFunctionMode):
    """Sees edits through ``.data``, which bump no version, and draws from unknown generators.

    ``other_weights`` gets each weight that the call uses beside ``tensors``, as through a closure.
    """

    def __init__(self, tensors: Sequence[Tensor], generators: set[int], reads: InputReads) -> None:
        super().__init__()
        self._reads = reads
        self._tensors, self._generators = {id(tensor) for tensor in tensors}, generators
        self._storages = {internals.storage_id_of(t) for t in tensors if type(t) is Tensor}
        self._aliases: list[Tensor] = []  # Each counts its own edits, from zero.
        self._detached = WeakIdKeyDictionary()  # from tracked tensors, so tracked too
        self._detected = False
        self.other_weights = VersionSnapshot([])

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        operands = (*args, *(kwargs or {}).values())
        self._note_weights(operands)
        if self._reads.unread:
            self._reads.note(operands)
        result = func(*args, **(kwargs or {}))
        if kwargs and (generator := kwargs.get("generator")) is not None:
            self._detected |= id(generator) not in self._generators
        elif func == internals.GET_DATA and self._is_tracked(args[0]):
            self._aliases.append(result)
        elif func in _DETACHES and args and self._is_tracked(args[0]):
            self._detached[result] = None
        elif func in _SAVE_EARLY or (func == internals.SET_DATA and self._is_tracked(args[0])):
            self._detected = True
        return result

    def _note_weights(self, values: Sequence[Any]) -> None:
        """Add to ``other_weights`` each parameter among the operands that was not yet known."""
        for value in values:
            if isinstance(value, list | tuple):
                self._note_weights(value)
            elif issubclass(type(value), nn.Parameter):
                master = value.to_master() if hasattr(value, "to_master") else value
                if id(master) not in self._tensors:
                    self._tensors.add(id(master))
                    self.other_weights.add(master)

    def _is_tracked(self, tensor: Tensor) -> bool:
        """Does this tensor share memory with an input, a weight or a buffer of the call?"""
        with internals.no_subclasses():
            base = internals.view_base(tensor)
            return (
                is_weight(tensor)  # Working weights are not among the tensors.
                or id(base) in self._tensors
                or base in self._detached
                or internals.storage_id_of(tensor) in self._storages
            )

    def detected(self) -> bool:
        """Did the pass have a side effect that rules out a second pass?"""
        if self._detected or self.other_weights.edited() is not None:
            return True
        return any(internals.version(alias) for alias in self._aliases)
