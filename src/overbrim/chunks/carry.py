"""The fp32 part of a long sum of half-precision gradients.

Each addition to a half-precision sum rounds away more of the new term as the sum grows. So after
``TERMS_IN_A_SUM`` terms the sum is moved here and starts again, and the two are joined when the
gradient is read. A shorter step never allocates this.

The fp32 sum lies on the host or a disk, or else in device memory that the plan leaves free. If no
tier has room, ``missing_bytes`` says so, and ``GradStore`` refuses every use of the gradients. No
error is raised here, where the coordinator's thread may be half way into a collective.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import torch

from overbrim.memory import arrays
from overbrim.memory.arrays import Array
from overbrim.memory.tiers import Tiers
from overbrim.placement import TERMS_IN_A_SUM

_BLOCK_NUMEL = 1 << 23


class Carry:
    """One shard's. It is used by whoever may write the shard's gradient, on that one's stream."""

    def __init__(self, tiers: Tiers, numel: int, *, enabled: bool) -> None:
        self._tiers, self._numel, self._enabled = tiers, numel, enabled
        self._values: Array | None = None
        self.in_use = False  # the gradient is ``_values`` plus the stored one
        self.missing_bytes = 0  # what the current sum needed, and no tier had
        self._on_device = False
        self._terms = Counter[Hashable]()
        # Since ``join``, the stored gradient is a long sum, and ``_values`` may be what it lacks.
        self._joined = self._has_residue = False

    def clear(self) -> None:
        self.in_use = self._joined = self._has_residue = False
        self.missing_bytes = 0
        self._terms.clear()

    def drop_residue(self) -> None:
        """The stored gradient is being edited."""
        self._has_residue = False

    def is_due(self, key: Hashable, terms: int) -> bool:
        """Count more terms for a slot, or for the whole shard. Must ``take`` come first?"""
        self._terms[key] += terms
        long = self._terms[key] > TERMS_IN_A_SUM or (self._joined and not self.in_use)
        return self._enabled and long and not self.missing_bytes and self._allocate()

    def _allocate(self) -> bool:
        if self._values is not None:
            return True
        tiers, nbytes = self._tiers, self._numel * torch.float32.itemsize
        if (tier := tiers.off_device_tier_for(nbytes)) is not None:
            self._values = tiers.zeros(tier, self._numel, torch.float32, pinned=True)
        else:
            self._values = tiers.take_spare(self._numel, torch.float32)
        self._on_device = tier is None
        self.missing_bytes = nbytes if self._values is None else 0
        return self._values is not None

    def take(self, grad: Array, key: Hashable, terms: int) -> None:
        """Add the stored gradient, which the caller then forgets. ``key`` gets the next terms."""
        for part in arrays.blocks(slice(0, self._numel), _BLOCK_NUMEL):
            total = arrays.read(grad, part).float()
            if self.in_use or self._has_residue:
                total += self._read(part, total.device)
            self._write(part, total)
        self.in_use, self._terms = True, Counter({key: terms})

    def join(self, grad: Array) -> None:
        """Make the stored gradient the whole sum, rounded once."""
        assert self._values is not None
        for part in arrays.blocks(slice(0, self._numel), _BLOCK_NUMEL):
            with arrays.editing(grad, part) as stored:
                total = self._read(part, stored.device) + stored
                stored.copy_(total)
                # A program that looks after each micro-batch would otherwise round each time.
                if self._joined:
                    self._write(part, total.sub_(stored))
        self.in_use, self._joined, self._has_residue = False, True, self._joined
        if self._on_device and not self._has_residue:  # The update or a new plan may need the room.
            self._tiers.return_spare(arrays.in_memory(self._values))
            self._values = None

    def _read(self, part: slice, where: torch.device) -> torch.Tensor:
        assert self._values is not None
        # The host uses its copy at once, so only a copy to the device may be asynchronous.
        return arrays.read(self._values, part).to(where, non_blocking=where.type != "cpu")

    def _write(self, part: slice, values: torch.Tensor) -> None:
        assert self._values is not None
        if isinstance(self._values, torch.Tensor):
            self._values[part].copy_(values, non_blocking=True)
        else:
            arrays.write(self._values, part, values)
