"""The storage and geometry of a lazy tensor, which alias as those of ordinary tensors do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from overbrim.ops.logits.expression import (
    Context,
    Evaluator,
    Moved,
    Node,
    Rows,
    addresses,
    evaluating,
    select_rows,
)
from overbrim.platform.torch_private import internals


@dataclass(eq=False)
class Storage:
    """``count`` rows, shared by all views of one tensor.

    It holds an expression until something needs the memory, and from then on only ``values``. An
    in-place operator replaces the expression, so results made earlier keep their values.
    """

    context: Context
    node: Node | None = None
    count: int = 0
    values: Tensor | None = None

    def computed(self) -> Tensor:
        if self.values is None:
            assert self.node is not None
            # An inference tensor could not be edited or saved once that mode has ended.
            with torch.inference_mode(False), evaluating():
                self.values = Evaluator(self.node)(np.arange(self.count)).contiguous()
            self.node = None  # Release the copy of the weight.
        return self.values


@dataclass(frozen=True, eq=False)
class View:
    """A tensor on a storage. ``like`` is a meta tensor with its dtype and geometry."""

    storage: Storage
    like: Tensor

    @staticmethod
    def of(node: Node, leading: Sequence[int]) -> View:
        """Make a contiguous tensor of these leading dimensions, on a storage of its own."""
        with internals.plain_torch():
            like = torch.empty(*leading, node.context.vocab, dtype=node.dtype, device="meta")
        return View(Storage(node.context, node, math.prod(leading)), like)

    @staticmethod
    def holding(values: Tensor, context: Context) -> View:
        """Make a computed tensor that shares the memory of an ordinary one."""
        with internals.plain_torch():
            numel = values.untyped_storage().nbytes() // values.itemsize
            like = torch.empty(numel, dtype=values.dtype, device="meta")
            like = like.as_strided(values.shape, values.stride(), values.storage_offset())
        return View(Storage(replace(context, device=values.device), values=values), like)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.like.shape)

    @property
    def node(self) -> Node:
        """The expression of the whole storage, which must not have been computed."""
        assert self.storage.node is not None
        return self.storage.node

    @property
    def is_lazy(self) -> bool:
        """Is it still an expression, with the whole vocabulary as its last dimension?"""
        like, vocab = self.like, self.storage.context.vocab
        if self.storage.node is None or self.shape[-1:] != (vocab,) or like.stride(-1) != 1:
            return False
        steps = (step for size, step in self._leading() if size > 1)
        return all(step % vocab == 0 for step in (like.storage_offset(), *steps))

    @property
    def is_row_major(self) -> bool:
        """Would an elementwise operator give a contiguous result?"""
        steps = [step for size, step in self._leading() if size > 1 and step]
        return steps == sorted(steps, reverse=True)

    def _leading(self) -> list[tuple[int, int]]:
        return list(zip(self.shape[:-1], self.like.stride(), strict=False))

    def rows(self) -> Rows:
        """Return the storage's row for each leading index of a view that ``is_lazy``."""
        vocab = self.storage.context.vocab
        rows = np.array(self.like.storage_offset() // vocab)
        for size, step in self._leading():
            rows = rows[..., None] + np.arange(size) * (step // vocab)
        return rows

    def expression(self, leading: Sequence[int] | None = None) -> Node:
        """Return its rows in order, perhaps broadcast to these leading dimensions."""
        rows = self.rows()
        return select_rows(self.node, rows if leading is None else np.broadcast_to(rows, leading))

    def assign(self, node: Node) -> None:
        """Overwrite its rows, which must be distinct, with those of ``node``."""
        storage, rows = self.storage, self.rows().reshape(-1)
        table = addresses(0, np.arange(storage.count))
        table[rows] = addresses(1, np.arange(len(rows)))
        storage.node = Moved([self.node, node], table)
        storage.context = storage.node.context

    def computed(self) -> Tensor:
        """Compute the whole storage, and return this view of it."""
        values, like = self.storage.computed(), self.like
        with internals.plain_torch():
            return values.as_strided(like.shape, like.stride(), like.storage_offset())
