"""Keep Transformers' cache out of a compiled block.

A training forward fills a KV cache by default. Each block indexes it by its own layer number, which
would give each block a graph of its own.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn


class CacheStandIn:
    """Acts as an empty layer of the cache: it returns the keys and values that it is given."""

    def __init__(self) -> None:
        self.updates: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        # Store views: a graph may not output a tensor that it goes on to use.
        self.updates.append((keys.view_as(keys), values.view_as(values)))
        return keys, values


def is_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def empty_layer(cache: Any, modules: list[nn.Module]) -> int | None:
    """Return the block's layer number, if that layer of the cache is empty and of a plain kind."""
    numbers = {vars(module).get("layer_idx") for module in modules} - {None}
    if len(numbers) != 1 or type(cache).__name__ != "DynamicCache" or cache.offloading:
        return None
    number: Any = numbers.pop()
    kinds = {type(layer).__name__ for layer in cache.layers[number : number + 1]}
    simple = kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
    return number if simple and cache.get_seq_length(number) == 0 else None
