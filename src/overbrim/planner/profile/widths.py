"""Guess the size of a module's activations from the sides of its matrices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import nn

# How many tensors as wide as a matrix forward saves for it.
SAVED = 2
_TABLES = (nn.Embedding, nn.EmbeddingBag)


def adapter_modules(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield what peft has added to these modules."""
    for module in modules:
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(holder := getattr(module, name, None), nn.Module):
                yield from holder.modules()


def matrices(modules: Iterable[nn.Module]) -> Iterator[torch.Size]:
    """Experts are stacked along a third dimension, and a token meets few of them.

    Adapters are left out: they share their layer's input, and add to its output.
    """
    modules = list(modules)
    adapters = set(adapter_modules(modules))
    for module in modules:
        if not isinstance(module, _TABLES) and module not in adapters:
            yield from (p.shape[-2:] for p in module.parameters(False) if p.dim() in (2, 3))


def saved_bytes_per_row(block: nn.Module, itemsize: int) -> int:
    return SAVED * sum(map(max, matrices(block.modules()))) * itemsize
