"""Guess the ``Profile`` of a first batch from the widths of the model's matrices.

Nothing has been traced yet, and a meta run would run the user's code twice. The guess leans high,
which only slows the first step.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from overbrim.activations.block_search import find_blocks
from overbrim.activations.loss import WHOLE_BYTES_PER_LOGIT
from overbrim.planner.activation_profile import Block, Profile, grown

# Tensors as wide as a matrix: those that forward saves, and those alive at the peak of backward.
_SAVED, _AT_WORK = 2, 5
_TABLES = (nn.Embedding, nn.EmbeddingBag)


def _matrices(modules: Iterable[nn.Module]) -> Iterator[torch.Size]:
    """Experts are stacked along a third dimension, and a token meets few of them."""
    for module in modules:
        if not isinstance(module, _TABLES):
            yield from (p.shape[-2:] for p in module.parameters(False) if p.dim() in (2, 3))


class ActivationEstimator:
    """Holds the profile of one row (a token or a feature vector), and scales it to a batch."""

    def __init__(self, model: nn.Module, itemsize: int) -> None:
        found = find_blocks(model)
        inside = {module for block in found for module in block.modules()}
        shapes = [list(_matrices(block.modules())) for block in found]
        widths = [sum(map(max, matrices)) for matrices in shapes]
        blocks = tuple(
            Block(_SAVED * width * itemsize, max(map(min, matrices), default=0) * itemsize, 0)
            for width, matrices in zip(widths, shapes, strict=True)
        )
        *others, head = sorted([0, *map(max, _matrices(set(model.modules()) - inside))])
        held_bytes = sum(block.input_bytes for block in blocks) + _SAVED * sum(others) * itemsize
        block_bytes = _AT_WORK * max(widths, default=0) * itemsize
        loss_bytes = head * (itemsize + WHOLE_BYTES_PER_LOGIT)
        # Whatever is offloaded, one block's backward or the loss must fit.
        floor_bytes = max(block_bytes, loss_bytes)
        self._row = Profile(
            base_bytes=held_bytes + floor_bytes,
            floor_bytes=floor_bytes,
            blocks=blocks,
            forward_seconds=0,
            backward_seconds=0,
        )
        self._features = {size for matrix in _matrices(model.modules()) for size in matrix}
        self._takes_tokens = any(isinstance(module, nn.Embedding) for module in model.modules())

    def profile(self, inputs: Sequence[Tensor]) -> Profile:
        """Return the profile of a forward on these inputs. It has sizes, and no times."""
        return grown(self._row, max(map(self._rows, inputs), default=0))

    def _rows(self, x: Tensor) -> int:
        """Only tokens and feature vectors are understood: masks, images and sound count none."""
        if x.is_nested or not x.numel() or not 1 <= x.dim() <= 3:
            return 0
        if x.is_floating_point():
            return x.numel() // x.size(-1) * (x.size(-1) in self._features)
        are_tokens = self._takes_tokens and x.dim() < 3 and x.dtype in (torch.int32, torch.int64)
        return x.numel() * are_tokens
