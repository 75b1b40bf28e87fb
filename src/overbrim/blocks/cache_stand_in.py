"""Keep Transformers' cache out of a compiled block.

A training forward fills one by default. Each block indexes it by its own number, which would make
its code differ from every other's.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn


class CacheStandIn:
    """Stands for a layer that is empty, and so gives back the keys and values that it is given."""

    def __init__(self) -> None:
        self.updates: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.updates.append((keys, values))
        return keys, values


def is_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def empty_layer(cache: Any, modules: list[nn.Module]) -> int | None:
    """Return the block's place in the cache, if a stand-in would do the same as that place."""
    numbers = {vars(module).get("layer_idx") for module in modules} - {None}
    if len(numbers) != 1 or type(cache).__name__ != "DynamicCache" or cache.offloading:
        return None
    number: Any = numbers.pop()
    kinds = {type(layer).__name__ for layer in cache.layers[number : number + 1]}
    simple = kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
    return number if simple and cache.get_seq_length(number) == 0 else None
