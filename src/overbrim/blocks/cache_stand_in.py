"""Keep Transformers' cache out of a compiled block.

A training forward fills a cache by default. Each block indexes it by its own layer number, which
would give each block a graph of its own.
"""

from __future__ import annotations

import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.ops.linear_attention.layers import has_only_fused_convolutions

_ATTENTION = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_LINEAR = {"LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"}


class CacheStandIn:
    """Acts as an empty layer of the cache, and collects the ``updates`` that ``replay`` takes.

    It stores views and copies, since a graph may not output a tensor that it goes on to use.
    """

    def __init__(self) -> None:
        self.updates: dict[str, Any] = {}

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.updates.setdefault("attention", []).append(
            (keys.view_as(keys), values.view_as(values))
        )
        return keys, values

    def update_conv_state(self, x: Tensor, _: int, *, conv_kernel_size: int, **__: Any) -> Tensor:
        kept = F.pad(x[..., -conv_kernel_size:], (max(conv_kernel_size - x.size(-1), 0), 0))
        self.updates["convolution"] = kept, x.size(-1)
        return x

    def update_recurrent_state(self, state: Tensor, *_: Any, **__: Any) -> Tensor:
        self.updates["recurrence"] = state.view_as(state)
        return state

    def _nothing(self, *_: Any, **__: Any) -> None:
        return None

    get_conv_state = get_recurrent_state = has_previous_state = _nothing

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0


def replay(updates: dict[str, Any], cache: Any, number: int | None) -> None:
    """Give a layer of the real cache what its stand-in collected."""
    for keys, values in updates.get("attention", ()):
        cache.update(keys, values, number)
    if "convolution" in updates:
        kept, length = updates["convolution"]
        cache.update_conv_state(kept, number, conv_kernel_size=kept.size(-1))
        # Later releases count the tokens that the call above was given.
        if (count := getattr(cache.layers[number], "cumulative_length_linear", None)) is not None:
            count.add_(length - kept.size(-1))
    if "recurrence" in updates:
        cache.update_recurrent_state(updates["recurrence"], number)


def is_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def empty_layer(cache: Any, modules: list[nn.Module]) -> int | None:
    """Return the block's layer number, if that layer of the cache is empty and of a plain kind."""
    numbers = {vars(module).get("layer_idx") for module in modules} - {None}
    if len(numbers) != 1 or type(cache).__name__ != "DynamicCache" or cache.offloading:
        return None
    number: Any = numbers.pop()
    layers = cache.layers[number : number + 1]
    return number if all(_is_empty(layer, modules[0]) for layer in layers) else None


def _is_empty(layer: Any, block: nn.Module) -> bool:
    if type(layer).__name__ in _LINEAR:
        in_use = layer.record_past or any(layer.has_previous_state.values())
        return not in_use and has_only_fused_convolutions(block)
    if type(layer).__name__ == "DummyLayer":  # Its block reads another block's keys and values.
        return True
    return type(layer).__name__ in _ATTENTION and layer.get_seq_length() == 0
