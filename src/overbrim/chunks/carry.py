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
    """One shard's fp32 sum. Whoever may write the shard's gradient uses it, on the same stream."""

    def __init__(self, tiers: Tiers, numel: int, *, enabled: bool) -> None:
        self._tiers, self._numel, self._enabled = tiers, numel, enabled
        self._values: Array | None = None
        self.in_use = False  # the gradient is ``_values`` plus the stored one
        self.missing_bytes = 0  # what the current sum needed, and no tier had
        self._on_device = False
        self._terms = Counter[Hashable]()
        # After ``join`` the stored gradient is a long sum, and ``_values`` may hold its rounding
        # error.
        self._joined = self._has_residue = False

    def clear(self) -> None:
        """Forget the sum, but keep its memory."""
        self.in_use = self._joined = self._has_residue = False
        self.missing_bytes = 0
        self._terms.clear()

    def drop_residue(self) -> None:
        """Forget the last ``join``'s rounding error, as the stored gradient is being edited."""
        self._has_residue = False

    def is_due(self, key: Hashable, terms: int) -> bool:
        """Count ``terms`` more for a slot or the whole shard.

        Return whether ``take`` must come first.
        """
        self._terms[key] += terms
        long = self._terms[key] > TERMS_IN_A_SUM or (self._joined and not self.in_use)
        return self._enabled and long and not self.missing_bytes and self._allocate()

    def _allocate(self) -> bool:
        """Allocate the fp32 sum if need be.

        Without room, set ``missing_bytes`` and return False.
        """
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
        """Add the stored gradient to the fp32 sum; the caller then forgets the stored one.

        Counting starts again, with the ``terms`` that ``key`` is about to add.
        """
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
                # Keep the rounding error, or reading ``.grad`` after each micro-batch would round
                # the sum each time.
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
