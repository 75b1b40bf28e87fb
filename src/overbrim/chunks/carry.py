"""The fp32 part of a long sum of half-precision gradients.

Each addition to a half-precision sum rounds away more of the new term as the sum grows. So after
``TERMS_IN_A_SUM`` terms the sum is moved here and starts again, and the two are joined when the
gradient is read. A shorter step never allocates this.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable

import torch

from overbrim.config import format_size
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
        self._terms = Counter[Hashable]()
        # Since ``join``, the stored gradient is a long sum, and ``_values`` may be what it lacks.
        self._joined = self._has_residue = False

    def clear(self) -> None:
        self.in_use = self._joined = self._has_residue = False
        self._terms.clear()

    def drop_residue(self) -> None:
        """The stored gradient is being edited."""
        self._has_residue = False

    def is_due(self, key: Hashable, terms: int) -> bool:
        """Count more terms for a slot, or for the whole shard. Must ``take`` come first?"""
        self._terms[key] += terms
        long = self._terms[key] > TERMS_IN_A_SUM or (self._joined and not self.in_use)
        return self._enabled and long and self._allocate()

    def _allocate(self) -> bool:
        if self._values is not None:
            return True
        tiers, nbytes = self._tiers, self._numel * torch.float32.itemsize
        if (tier := tiers.off_device_tier_for(nbytes)) is not None:
            self._values = tiers.zeros(tier, self._numel, torch.float32, pinned=True)
            return True
        self._enabled = False
        warnings.warn(
            f"A step has more than {TERMS_IN_A_SUM} micro-batches, and host_memory has no room "
            "for an fp32 sum (4 bytes a parameter), so some gradients are summed in half precision "
            f"and may drift. Raise it from {format_size(tiers.on_host.budget_bytes)}, or "
            "accept it with gradients='working'.",
            stacklevel=2,
        )
        return False

    def take(self, grad: Array, key: Hashable, terms: int) -> None:
        """Add the stored gradient, which the caller then forgets. ``key`` gets the next terms."""
        assert self._values is not None
        for part in arrays.blocks(slice(0, self._numel), _BLOCK_NUMEL):
            total = arrays.read(grad, part).float()
            if self.in_use or self._has_residue:
                total += arrays.read(self._values, part).to(total.device, non_blocking=True)
            self._write(part, total)
        self.in_use, self._terms = True, Counter({key: terms})

    def join(self, grad: Array) -> None:
        """Make the stored gradient the whole sum, rounded once."""
        assert self._values is not None
        for part in arrays.blocks(slice(0, self._numel), _BLOCK_NUMEL):
            with arrays.editing(grad, part) as stored:
                total = arrays.read(self._values, part).to(stored.device, non_blocking=True)
                total = total + stored
                stored.copy_(total)
                # A program that looks after each micro-batch would otherwise round each time.
                if self._joined:
                    self._write(part, total.sub_(stored))
        self.in_use, self._joined, self._has_residue = False, True, self._joined

    def _write(self, part: slice, values: torch.Tensor) -> None:
        assert self._values is not None
        if isinstance(self._values, torch.Tensor):
            self._values[part].copy_(values, non_blocking=True)
        else:
            arrays.write(self._values, part, values)
