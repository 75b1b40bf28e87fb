"""Give Transformers' dynamic cache room to grow, so that a kernel can append to it in place.

The cache stays the program's own object, and its layers hold views of the filled part. So it is
whole and valid between any two steps. If the program replaces a layer's tensors, as beam search
does, they are copied into new buffers.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from overbrim.kernels.cache_table import WIDTH

_GROWING = ("DynamicLayer", "DynamicSlidingWindowLayer")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SPARE_TOKENS, _MOST_HEAD_SIZE = 128, 512


def growing_layers(cache: Any) -> list[Any] | None:
    """Return the cache's layers that hold keys, or None unless a kernel can append to them all."""
    if type(cache).__name__ != "DynamicCache" or cache.offloading:
        return None
    layers = [layer for layer in cache.layers if type(layer).__name__ != "DummyLayer"]
    for layer in layers:
        if type(layer).__name__ not in _GROWING or getattr(layer, "record_past", False):
            return None
        for x in (layer.keys, layer.values):
            is_plain = type(x) is Tensor and x.dim() == 4 and x.dtype in _DTYPES
            if not is_plain or x.size(3) > _MOST_HEAD_SIZE:
                return None
    return layers or None


def describe(layers: Sequence[Any]) -> Hashable:
    """Return all that a graph assumes of these layers."""
    tensors = [each for layer in layers for each in (layer.keys, layer.values)]
    windows = tuple(layer.is_sliding and layer.sliding_window for layer in layers)
    return windows, *((x.shape[:2], x.size(3), x.dtype, x.device) for x in tensors)


def new_table(layers: Sequence[Any]) -> Tensor:
    return torch.zeros(len(layers), WIDTH, dtype=torch.int64, device=layers[0].keys.device)


class _Buffers:
    """One layer's keys and values. ``count`` tokens are filled, and ``length`` have been seen.

    Only the layer's views keep the memory alive, so it is freed if the program replaces them.
    """

    def __init__(self, layer: Any, spare_tokens: int) -> None:
        self.count, self.length = layer.keys.size(2), layer.get_seq_length()
        self.capacity = self.count + spare_tokens
        buffers = [self._with_room(filled) for filled in (layer.keys, layer.values)]
        self.addresses = [buffer.data_ptr() for buffer in buffers]
        self.show(layer, buffers)

    def _with_room(self, filled: Tensor) -> Tensor:
        buffer = filled.new_empty(*filled.shape[:2], self.capacity, filled.size(3))
        buffer[:, :, : self.count] = filled
        return buffer

    def show(self, layer: Any, views: Sequence[Tensor]) -> None:
        """Point the layer at the tokens that its own ``update`` would have left it."""
        held = min(self.count, layer.sliding_window - 1) if layer.is_sliding else self.count
        shown = [
            x.as_strided(
                (*x.shape[:2], held, x.size(3)), x.stride(), (self.count - held) * x.size(3)
            )
            for x in views
        ]
        (layer.keys, layer.values), self._shown = shown, list(map(weakref.ref, shown))
        if layer.is_sliding:
            layer.cumulative_length = self.length

    def can_take_a_token(self, layer: Any) -> bool:
        is_ours = layer.keys is self._shown[0]() and layer.values is self._shown[1]()
        return is_ours and self.count < self.capacity


class CacheBuffers:
    """The buffers behind the layers of one call's cache, which grows to ``most_tokens``."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._buffers: dict[int, _Buffers] = {}  # by the layer's position
        self._mask: Tensor | None = None  # which the queued step reads

    def write_table(self, table: Tensor, layers: Sequence[Any], mask: Tensor | None) -> None:
        """Make room for a token in each layer, and say where in ``table``. See ``cache_table``."""
        if mask is None:
            size = layers[0].keys.size(0), layers[0].get_seq_length() + 1
            mask = table.new_ones(size, dtype=torch.bool)
        self._mask, origin, lines = (
            mask.to(table.device, torch.bool).contiguous(),
            table.data_ptr(),
            [],
        )
        last_column, stride = self._mask.data_ptr() + mask.size(1) - 1 - origin, mask.size(1)
        for at, layer in enumerate(layers):
            if at not in self._buffers or not self._buffers[at].can_take_a_token(layer):
                left = self._most_tokens - layer.get_seq_length()
                self._buffers[at] = _Buffers(
                    layer, left if 0 < left < SPARE_TOKENS else SPARE_TOKENS
                )
            each = self._buffers[at]
            places = each.addresses[0] - origin, each.addresses[1] - origin
            sizes = each.capacity, each.count, last_column - each.count, stride, each.length
            lines.append((*places, *sizes, 0))
        table.copy_(torch.tensor(lines, device="cpu"), non_blocking=True)

    def commit(self, layers: Sequence[Any]) -> None:
        """Show each layer the token that the step has appended."""
        for at, layer in enumerate(layers):
            each = self._buffers[at]
            each.count, each.length = each.count + 1, each.length + 1
            each.show(layer, (layer.keys, layer.values))
