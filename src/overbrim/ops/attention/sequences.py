"""Causal attention within each sequence of a batch, in memory that is linear in its length."""

from __future__ import annotations

import functools
import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_BAND = 64
# The fused kernels take heads whose size is a multiple of this.
_HEAD_STEP = 8
# Subtracted from a padding key's score. It is far above any real score, yet fp32 rounds it by
# under 1, so the kernels' exponentials stay finite for a query that has only padding keys.
_PENALTY = 2.0**20


class Sequences(NamedTuple):
    """What the layers are given as their mask."""

    starts: Tensor  # int32: where each sequence begins in the flattened batch, and where all end
    # Only its size counts: the length of the longest sequence. Dynamo compiles a graph for each
    # value of an int, but one graph serves every size of a dynamic dimension.
    longest: Tensor
    window: int | None
    # The same number on the host, or 0. With it, layers with and without a window share a graph.
    window_value: Tensor
    unpadded: Tensor | None  # bool, rows x tokens. With it, each row is one sequence.
    has_kernel: bool  # whether flash attention runs on the device
    batch_shape: tuple[int, int]  # rows and tokens. Compiled code must not read it: see ``longest``

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 slices its mask's queries for its last layers: in training, it keeps them all."""
        if not isinstance(index, tuple):
            return tuple(self)[index]
        if all(isinstance(x, slice) and x in (slice(None), slice(0, None)) for x in index):
            return self
        return dense_mask(self, *self.batch_shape)[index]

    @staticmethod
    def of(
        starts: Tensor,
        longest: int,
        window: int | None,
        unpadded: Tensor | None,
        batch_shape: tuple[int, int],
    ) -> Sequences:
        # Copy the padding mask, since the user may refill it before a recomputation.
        unpadded = None if unpadded is None else unpadded.to(starts.device, torch.bool, copy=True)
        # Dynamo never makes a size of 1 dynamic, and the kernel accepts any upper bound.
        sized = starts.new_zeros(max(longest, 2), dtype=torch.bool)
        has_kernel = _has_flash_attention(starts.device)
        value = torch.tensor(window or 0, device="cpu")
        return Sequences(starts.int(), sized, window, value, unpadded, has_kernel, batch_shape)


def _has_flash_attention(device: torch.device) -> bool:
    """Flash attention needs Ampere or later, a torch built with it, and must not be turned off."""
    cuda = torch.backends.cuda
    enabled = device.type == "cuda" and cuda.is_flash_attention_available()
    return enabled and cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(device)[0] >= 8


def dense_mask(sequences: Sequences, batch: int, length: int) -> Tensor:
    """Return the boolean mask that stock SDPA would get: rows x 1 x queries x keys."""
    places = torch.arange(batch * length, device=sequences.starts.device)
    numbers = torch.bucketize(places, sequences.starts, right=True).view(batch, 1, length)
    mask = (numbers[..., None] == numbers[:, :, None]) & _within(places[:length], sequences.window)
    return mask if sequences.unpadded is None else mask & sequences.unpadded[:, None, None]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a boolean mask as eager code takes it, to be added to the scores."""
    return torch.where(mask, mask.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def attend(
    sequences: Sequences,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    sinks: Tensor | None = None,
    *,
    eager: bool = False,
) -> Tensor:
    """The tensors and the result are rows x tokens x heads x size.

    ``eager`` says that this stands for eager attention, which has a second derivative.
    """
    if key.dtype != value.dtype or query.dtype != value.dtype:  # As autocast does for SDPA.
        query, key = query.to(value.dtype), key.to(value.dtype)
    route = functools.partial(_fused, sinks=sinks) if eager or sinks is not None else _attend
    scale = query.size(-1) ** -0.5 if scale is None else scale
    if sequences.unpadded is None:
        return route(sequences, query, key, value, scale)
    output = _attend_past_padding(route, sequences, query, key, value, scale)
    # A query that has no key gives all its weight to the sink. Without one, SDPA gives zeros too.
    return output if sinks is not None else torch.where(_has_keys(sequences), output, 0)


def _attend_past_padding(
    route: Any, sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Hide padding keys by widening each head with a term that lowers their scores by ``_PENALTY``.

    Any causal kernel can compute that. Unlike removing the padding, it keeps the shapes, and so the
    compiled graph, the same for every batch.
    """
    unpadded = sequences.unpadded
    assert unpadded is not None
    factor = math.sqrt(_PENALTY / scale)  # Each half is in fp16's range.
    hidden = (~unpadded)[:, :, None, None].expand(*key.shape[:-1], 1).to(key.dtype)
    output = route(
        sequences,
        torch.cat([query, query.new_full((*query.shape[:-1], _HEAD_STEP), factor)], -1),
        torch.cat([key, F.pad(hidden * -factor, (0, _HEAD_STEP - 1))], -1),
        F.pad(value, (0, _HEAD_STEP)),
        scale,
    )
    return output[..., :-_HEAD_STEP]


def _has_keys(sequences: Sequences) -> Tensor:
    """Return rows x tokens x 1 x 1: whether each query sees a key that is not padding."""
    assert sequences.unpadded is not None
    visible, window = sequences.unpadded.cumsum(1), sequences.window
    if window is not None:
        visible = visible - F.pad(visible, (window, 0))[:, :-window]
    return (visible > 0)[:, :, None, None]


def _attend(
    sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Use the variable-length kernel where it runs, and otherwise SDPA on each sequence."""
    from overbrim.ops.attention import kernel

    (batch, length), starts, window = query.shape[:2], sequences.starts, sequences.window
    flash = sequences.has_kernel and kernel.takes(query, value)
    whole_rows = sequences.unpadded is not None and window is None
    # Cutting sequences on the host would break a graph, and SDPA is slow on large heads.
    in_graph = torch.compiler.is_compiling() and is_traceable(sequences) and not whole_rows
    if not flash and (in_graph or query.size(-1) > kernel.MOST_HEAD_SIZE):
        return _fused(sequences, query, key, value, scale)
    if query.is_meta:  # In a forecast, SDPA over two windows of keys stands for the kernel's cost.
        seen = min(length, 2 * (window or length))
        return _sdpa(query, key[:, :seen], value[:, :seen], scale)
    # On a GPU only flash attention takes grouped heads. SDPA's fallback would keep all the scores.
    if query.is_cuda and not flash:
        key, value = kernel.ungrouped(query, key), kernel.ungrouped(query, value)
    if whole_rows:
        return _sdpa(query, key, value, scale)
    flat = [x.flatten(0, 1) for x in (query, key, value)]
    if flash:
        longest = sequences.longest.size(0)
        output = kernel.attend(*flat, starts=starts, longest=longest, window=window, scale=scale)
        return output.unflatten(0, (batch, length))
    lengths = [stop - start for start, stop in pairwise(starts.tolist())]
    parts = zip(*(x[None].split(lengths, 1) for x in flat), strict=True)
    outputs = [band for q, k, v in parts for band in _bands(q, k, v, scale, window)]
    return torch.cat(outputs, 1)[0].unflatten(0, (batch, length))


def is_traceable(sequences: Sequences) -> bool:
    """Return whether ``attend`` compiles as one graph.

    On a GPU without flash attention, SDPA on each sequence is worth a break: tiles move far more
    bytes. Padded rows hold one sequence each, so they gain nothing from it.
    """
    return sequences.has_kernel or not sequences.starts.is_cuda or sequences.unpadded is not None


def _fused(
    sequences: Sequences,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Run our own operator, which takes sinks and any dtype or head size."""
    from overbrim.ops.attention import fused, kernel, tiles

    # ROCm's kernel lays out its log-sum-exp in another way.
    has_kernel = query.is_meta or (sequences.has_kernel and torch.version.hip is None)
    # Copy the sinks, so that autograd saves a plain tensor and not a weight that may be evicted.
    sinks = None if sinks is None else sinks.to(tiles.wide(query.dtype), copy=True)
    tensors = (x.contiguous() for x in (query, key, value))
    longest = sequences.longest.size(0)
    if query.is_meta:  # A forecast sees only shapes and numbers, and so not ``window_value``.
        longest = min(longest, sequences.window or longest)
    layout = sequences.starts, sequences.window_value, longest
    use_flash = has_kernel and kernel.takes(query, value)
    return fused.attention(*tensors, sinks, *layout, scale, use_flash)[0]


def _bands(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> list[Tensor]:
    """Attend within one sequence, a band of queries at a time, so that the masks stay small."""
    length = query.size(1)
    if window is None or window >= length:
        return [_sdpa(query, key, value, scale)]
    height, outputs = min(length, max(window, _LEAST_BAND)), []
    allowed = _within(torch.arange(height + window, device=query.device), window)
    for start in range(0, length, height):
        first, stop = max(0, start - window), min(length, start + height)
        band, keys = allowed[start - first : stop - first, : stop - first], slice(first, stop)
        outputs.append(_sdpa(query[:, start:stop], key[:, keys], value[:, keys], scale, band))
    return outputs


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None
) -> Tensor:
    """Run SDPA on tensors of rows x tokens x heads x size. It is causal unless given a mask."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2)


def _within(places: Tensor, window: int | None) -> Tensor:
    """Return queries x keys: whether the key is not after the query, and within its window."""
    distance = places[:, None] - places
    return (distance >= 0) & (distance < (window or len(places)))
