"""A page: the memory behind one of an optimizer's tensors and all its views."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot


@dataclass(eq=False)
class Backing:
    """A master or a gradient in the shards, serving as the place where a page is stored."""

    read: Callable[[], Tensor]  # gathers the flat values on the device; collective
    write: Callable[[Tensor], object] | None  # None if the shards would lose an edit's precision
    is_master: bool = False
    in_place: Callable[[], bool] = lambda: False  # ``read`` gives the stored memory itself


@dataclass(eq=False)
class Page:
    """A flat array. It is in ``values`` while cached, and else in its backing or a ``PageStore``.

    ``owner`` is the parameter whose shard stores the page, so the page moves between tiers with it.
    """

    numel: int
    dtype: torch.dtype
    owner: Slot | None
    backing: Backing | None = None
    values: Tensor | None = None
    cached_bytes: int = 0  # on the device's ledger; none if ``values`` is the stored memory
    dirty: bool = False
    exports: list[weakref.ref[Any]] = field(default_factory=list)  # numpy arrays on ``values``

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_master(self) -> bool:
        return self.backing is not None and self.backing.is_master
