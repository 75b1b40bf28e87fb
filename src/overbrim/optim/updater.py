"""The protocol of updaters, which step stored state, and the types that they exchange."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.memory import arrays
from overbrim.optim.local_param import LocalParam

# Keys that are never element-wise, though for a scalar parameter they have its shape.
_COUNTERS = frozenset({"step", "eta", "mu", "mu_product"})
# State is loaded in blocks, so that none of it exists twice.
STATE_BLOCK_NUMEL = 1 << 22


class UpdateJob(NamedTuple):
    """One parameter to step. Its true gradient is the stored one times ``grad_scale``."""

    slot: Slot
    group: Mapping[str, Any]
    grad_scale: float


class Piece(NamedTuple):
    """This rank's flat part of one state tensor. Do not write to what ``read`` returns."""

    dtype: torch.dtype
    read: Callable[[slice], Tensor]

    @staticmethod
    def of(array: arrays.Array) -> Piece:
        return Piece(array.dtype, lambda part: arrays.read(array, part))


@dataclass
class SlotState:
    """One parameter's optimizer state on this rank."""

    # State with a value for each element.
    pieces: dict[str, Piece] = field(default_factory=dict)
    # The rest, equal on all ranks.
    shared: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def cut(slot: Slot, whole: Mapping[str, Any]) -> SlotState:
        """Return this rank's part of a parameter's unsharded state, as views where possible."""
        keys = elementwise_keys(slot.shape, whole)
        pieces = {key: Piece.of(slot.cut(whole[key])) for key in keys}
        return SlotState(pieces, {key: whole[key] for key in whole if key not in pieces})

    def assemble(self, slot: Slot, where: torch.device) -> dict[str, Any]:
        """Gather a copy of the state on ``where``, as a plain optimizer would hold it.

        Collective.
        """
        whole = {key: placed(value, where) for key, value in self.shared.items()}
        for key in sorted(self.pieces):
            whole[key] = slot.assemble(self.pieces[key].read(slice(0, slot.piece_numel)), where)
        return whole


def elementwise_keys(shape: torch.Size, state: Mapping[str, Any]) -> list[str]:
    """Return the keys of the state tensors that have a value for each element of the parameter."""
    return [
        key
        for key, value in state.items()
        if isinstance(value, Tensor) and value.shape == shape and key not in _COUNTERS
    ]


def placed(value: Any, where: torch.device) -> Any:
    """Copy a state tensor to ``where``; a scalar goes to the host, where reading needs no sync."""
    if not isinstance(value, Tensor):
        return value
    return value.to(where if value.dim() else "cpu", copy=True)


class Updater:
    """The protocol of all updaters, with its defaults: step parameters, and keep their state.

    There are four: ``FusedAdamUpdater``, ``StockUpdater`` (element-wise), ``WholeUpdater`` and
    ``GenericUpdater`` (paged). The model's thread calls ``step`` inside the step's barrier.
    """

    required_keys: Collection[str] = ()  # of a parameter's state, unless it is empty
    # True if the update runs on whole parameters, and so needs idle streamed chunks evicted first.
    needs_device_room = False

    def check(self, jobs: Sequence[UpdateJob]) -> None:
        """Raise for whatever ``step`` would fail on, before any state has changed."""

    def step(self, jobs: Sequence[UpdateJob]) -> None:
        """Update the jobs' masters and state. Work that goes on is listed in ``Shard.updates``."""
        raise NotImplementedError

    def step_local(
        self, local: LocalParam, group: Mapping[str, Any], state: dict[str, Any]
    ) -> None:
        """Update a parameter that lives in no chunk, and its ``state``, in place."""
        raise NotImplementedError

    def has_written(self) -> bool:
        """Return whether the last ``step`` may have changed stored state, even if it raised."""
        return True

    def after_step(self) -> None:
        """Tidy up once the step has succeeded. A failure here leaves the model usable."""

    def written_slots(self, jobs: Sequence[UpdateJob]) -> list[Slot]:
        """Return the slots whose masters the step of ``jobs`` may have changed."""
        return [job.slot for job in jobs]

    def is_empty(self, slot: Slot) -> bool:
        """Return whether ``state(slot)`` would be empty, without waiting for an update."""
        return True

    def state(self, slot: Slot) -> SlotState:
        """Return this rank's state for a slot. It is valid until the next step or load."""
        return SlotState()

    def load(self, slot: Slot, state: SlotState) -> None:
        """Replace the slot's stored state with a copy of ``state``."""

    def close(self) -> None:
        """Free any state that is kept outside the shards, before the optimizer is replaced."""
