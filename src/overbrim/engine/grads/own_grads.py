"""Serve this rank's own gradients from the unsent buckets, after a backward under ``no_sync``."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.engine.grads.grad_reducer import GradReducer
from overbrim.errors import Unsupported


class OwnGrads:
    """Tracks which gradients are still wholly in this rank's buckets. Nothing here is collective.

    With ``enabled``, ``.grad`` is the rank's own sum as under DDP, and not the ranks' mean, from a
    backward under ``no_sync`` until a backward outside it or a step. ``shown`` is true for that
    time. The threads are ``GradStore``'s.
    """

    def __init__(self, grad_reducer: GradReducer) -> None:
        self._grad_reducer = grad_reducer
        self.enabled = self.shown = False
        # Additions to each gradient since it was cleared. If its bucket counts fewer, some were
        # sent. A slot is absent once the ranks have reduced its gradient together.
        self._terms: dict[Slot, int] = {}

    def start(self, slots: Iterable[Slot]) -> None:
        """Note that these gradients are new or cleared."""
        self._terms.update(dict.fromkeys(slots, 0))

    def count(self, slot: Slot) -> None:
        """Note one addition to a gradient."""
        if slot in self._terms:
            self._terms[slot] += 1

    def begin_backward(self) -> None:
        self.shown = self.enabled and self._grad_reducer.no_sync_depth > 0
        if not self.shown:
            self.end()

    def end(self) -> None:
        """Make every gradient the ranks' mean again."""
        self.shown = False
        self._terms.clear()

    def holds(self, slot: Slot) -> bool:
        """Return whether ``.grad`` is this rank's own sum, and none of it has been sent."""
        return self.shown and self._terms.get(slot) == self._grad_reducer.unsent(slot)[1]

    def stored(self, slot: Slot) -> Tensor | None:
        """Return a view of the sum, with the loss scale, or None if this rank added nothing."""
        if not self.holds(slot):
            raise Unsupported(
                f"Under no_sync, {slot.name}.grad is this rank's own gradient, but part of it has "
                "been averaged with the other ranks' already. That happens after a backward "
                "outside no_sync, in a save, when the device is full, and in a long half-precision "
                "sum. Use .grad after the backward that follows no_sync, or leave no_sync out."
            )
        self._grad_reducer.keeps_long_sums = True
        return self._grad_reducer.unsent(slot)[0]
