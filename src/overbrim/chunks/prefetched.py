"""A device copy of a host shard's gradient and optimizer state, made ahead of its update."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from overbrim.platform.devices import Event


@dataclass(eq=False)
class PrefetchedState:
    """It is valid only while it is its shard's ``prefetched``, and is never written back."""

    remainder: Tensor | None
    grad: Tensor
    moments: list[Tensor]
    arrived: Event  # of the remainder and the moments
    has_grad: bool = False  # A gradient has been sent to the shard since, and was copied here too.
    applied: bool = False  # The chunk's buffer has been stepped with it.
