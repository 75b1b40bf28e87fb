"""Guess the size of a module's activations from the sides of its matrices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import nn

# How many tensors as wide as a matrix forward saves for it.
SAVED = 2
_TABLES = (nn.Embedding, nn.EmbeddingBag)


def matrices(modules: Iterable[nn.Module]) -> Iterator[torch.Size]:
    """Experts are stacked along a third dimension, and a token meets few of them."""
    for module in modules:
        if not isinstance(module, _TABLES):
            yield from (p.shape[-2:] for p in module.parameters(False) if p.dim() in (2, 3))


def saved_bytes_per_row(block: nn.Module, itemsize: int) -> int:
    return SAVED * sum(map(max, matrices(block.modules()))) * itemsize
