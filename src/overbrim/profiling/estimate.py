"""A guess at the activations of a first batch, from the widths of the model's matrices.

Nothing has been traced yet, and a rehearsal would run the user's code twice. The guess leans high,
which only slows the first step.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from overbrim.activations.block_search import find_blocks
from overbrim.activations.loss import WHOLE_BYTES_PER_LOGIT

# Tensors as wide as a matrix: those that forward saves, and those alive at the peak of backward.
_SAVED, _AT_WORK = 2, 5
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class Need(NamedTuple):
    held_bytes: int  # from forward to backward
    working_bytes: int  # on top of those, for one block or for the loss


def _matrices(modules: Iterable[nn.Module]) -> Iterator[torch.Size]:
    """Experts are stacked along a third dimension, and a token meets few of them."""
    for module in modules:
        if not isinstance(module, _TABLES):
            yield from (p.shape[-2:] for p in module.parameters(False) if p.dim() in (2, 3))


class Estimate:
    def __init__(self, model: nn.Module, activations: str, itemsize: int) -> None:
        found = find_blocks(model)
        inside = {module for block in found for module in block.modules()}
        blocks = [list(_matrices(block.modules())) for block in found]
        widths = [sum(map(max, matrices)) for matrices in blocks]
        *others, head = sorted([0, *map(max, _matrices(set(model.modules()) - inside))])
        inputs = sum(max(map(min, matrices), default=0) for matrices in blocks)
        saved = sum(others) + sum(widths) * (activations == "keep")
        block_bytes = _AT_WORK * max(widths, default=0) * itemsize
        loss_bytes = head * (itemsize + WHOLE_BYTES_PER_LOGIT)
        self._row = Need((inputs + _SAVED * saved) * itemsize, max(block_bytes, loss_bytes))
        self._features = {size for matrix in _matrices(model.modules()) for size in matrix}
        self._takes_tokens = any(isinstance(module, nn.Embedding) for module in model.modules())

    def need(self, inputs: Sequence[Tensor]) -> Need:
        rows = max(map(self._rows, inputs), default=0)
        return Need(rows * self._row.held_bytes, rows * self._row.working_bytes)

    def _rows(self, x: Tensor) -> int:
        """Only tokens and feature vectors are understood: masks, images and sound count none."""
        if x.is_nested or not x.numel() or not 1 <= x.dim() <= 3:
            return 0
        if x.is_floating_point():
            return x.numel() // x.size(-1) * (x.size(-1) in self._features)
        are_tokens = self._takes_tokens and x.dim() < 3 and x.dtype in (torch.int32, torch.int64)
        return x.numel() * are_tokens
