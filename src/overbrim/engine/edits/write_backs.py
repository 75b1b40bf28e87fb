"""Keep the precision of a master to which forward writes values computed from its working weight.

Note [write-backs]. ``self.weight.data = self.weight * mask`` in forward would round the master in
every step, and so erase small updates. Computing from masters everywhere is too slow. So an edit
counts as a write-back if one pass both computed with the working weight and used the master. In
that pass, elements that got their working value back keep their master. From the next pass on, the
program computes with that parameter's master, except in matmuls and embeddings.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.memory import arrays
from overbrim.memory.tiers import Tiers


class WriteBacks:
    """Detects write-backs, and keeps them from rounding masters. See Note [write-backs].

    The thread that runs the model uses it. A pass lasts until the next forward or step.
    """

    def __init__(self, read_master: Callable[[Slot], Tensor], tiers: Tiers) -> None:
        self._read_master, self._tiers = read_master, tiers
        self.known: set[Slot] = set()  # written back in an earlier pass
        self._computed_with: set[Slot] = set()
        self._lent: set[Slot] = set()
        self._before: dict[Slot, arrays.Array] = {}  # masters, before this pass's write-backs

    def note_computation(self, slot: Slot) -> None:
        """Record that this pass computed with the slot's working weight."""
        self._computed_with.add(slot)

    def note_loan(self, slot: Slot) -> None:
        """Record that this pass used the slot's master, and so may have edited it."""
        self._lent.add(slot)

    def unround(self, slot: Slot, edited: Tensor) -> None:
        """If ``edited`` is a write-back, restore its full precision in place before it is stored.

        Each element that equals the rounded master gets the exact master from before this pass.
        """
        if not (slot in self._computed_with and slot in self._lent and slot.is_rounded):
            return
        # Keep a copy, since forward may perturb a weight and restore it.
        if slot not in self._before:
            purpose = f"the master of {slot.name}, which forward edits,"
            master = self._read_master(slot).reshape(-1)
            self._before[slot] = self._tiers.unplanned_zeros(slot.numel, master.dtype, purpose)
            arrays.write(self._before[slot], arrays.ALL, master)
        master = arrays.read(self._before[slot]).view(slot.shape).to(edited.device)
        working = slot.chunk.shard.format.from_master(master)[0]
        edited.copy_(torch.where(edited == working, master, edited))

    def end_pass(self) -> None:
        """Add this pass's write-backs to ``known``, and free the masters kept for them.

        Call it outside forward and backward, once all edits are stored.
        """
        self._computed_with.clear()
        self._lent.clear()
        while self._before:
            slot, master = self._before.popitem()
            self.known.add(slot)
            self._tiers.release_unplanned(master)
