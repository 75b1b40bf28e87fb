"""Causal attention over the records of a batch, in memory that grows with their length alone."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_BAND = 64
# The fused kernels take heads whose size is a multiple of this.
_HEAD_STEP = 8
# Taken from a padding key's score. Far above any real one, yet fp32 rounds it by under 1, so the
# kernels' exponentials stay finite for a query that has only such keys.
_PENALTY = 2.0**20


class Records(NamedTuple):
    """What the layers are given as their mask."""

    starts: Tensor  # int32: where each record begins in the flattened batch, and where all end
    window: int | None
    unpadded: Tensor | None = None  # bool, rows x tokens. With it, each row is one record.


def dense_mask(records: Records, batch: int, length: int) -> Tensor:
    places = torch.arange(batch * length, device=records.starts.device)
    numbers = torch.bucketize(places, records.starts, right=True).view(batch, 1, length)
    mask = (numbers[..., None] == numbers[:, :, None]) & _within(places[:length], records.window)
    return mask if records.unpadded is None else mask & records.unpadded[:, None, None]


def attend(
    records: Records, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    """The tensors and the result are rows x tokens x heads x size."""
    if key.dtype != value.dtype or query.dtype != value.dtype:  # As autocast does for SDPA.
        query, key = query.to(value.dtype), key.to(value.dtype)
    route = _attend if records.unpadded is None else _attend_past_padding
    return route(records, query, key, value, query.size(-1) ** -0.5 if scale is None else scale)


def _attend_past_padding(
    records: Records, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Hide keys by one more term of the dot product, which any causal kernel can compute.

    Unlike cutting the rows, that keeps the shapes, and so the compiled graph, for any padding.
    """
    unpadded, window = records.unpadded, records.window
    assert unpadded is not None
    factor = math.sqrt(_PENALTY / scale)  # Each half is in fp16's range.
    hidden = (~unpadded)[:, :, None, None].expand(*key.shape[:-1], 1).to(key.dtype)
    output = _attend(
        records,
        torch.cat([query, query.new_full((*query.shape[:-1], _HEAD_STEP), factor)], -1),
        torch.cat([key, F.pad(hidden * -factor, (0, _HEAD_STEP - 1))], -1),
        F.pad(value, (0, _HEAD_STEP)),
        scale,
    )
    visible = unpadded.cumsum(1)
    if window is not None:
        visible = visible - F.pad(visible, (window, 0))[:, :-window]
    # SDPA gives zeros for a query that has no key.
    return torch.where((visible > 0)[:, :, None, None], output[..., :-_HEAD_STEP], 0)


def _attend(records: Records, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    from overbrim.ops.attention import kernel

    (batch, length), (starts, window, unpadded) = query.shape[:2], records
    if query.is_meta:  # A forecast: the kernel takes what causal attention over a window does.
        seen = min(length, 2 * (window or length))
        return _sdpa(query, key[:, :seen], value[:, :seen], scale)
    if unpadded is not None and window is None:
        return _sdpa(query, key, value, scale)
    flat = [x.flatten(0, 1) for x in (query, key, value)]
    if kernel.takes(query, value):
        # The row's length bounds each record's, and unlike the true maximum needs no new graph.
        output = kernel.attend(*flat, starts=starts, longest=length, window=window, scale=scale)
        return output.unflatten(0, (batch, length))
    if unpadded is not None and torch.compiler.is_compiling():  # Bands need a graph a length.
        return _sdpa(query, key, value, scale, dense_mask(records, batch, length))
    lengths = [stop - start for start, stop in pairwise(starts.tolist())]
    parts = zip(*(x[None].split(lengths, 1) for x in flat), strict=True)
    outputs = [band for q, k, v in parts for band in _bands(q, k, v, scale, window)]
    return torch.cat(outputs, 1)[0].unflatten(0, (batch, length))


def _bands(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> list[Tensor]:
    """Attend within one record, a band of queries at a time, so that no mask is as long as it."""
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
    """Causal, unless there is a mask."""
    from overbrim.ops.attention import kernel

    # On a GPU only flash attention takes grouped heads. The fallback would keep all the scores.
    if query.is_cuda and (mask is not None or not kernel.takes(query, value)):
        key, value = kernel.ungrouped(query, key), kernel.ungrouped(query, value)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2)


def _within(places: Tensor, window: int | None) -> Tensor:
    distance = places[:, None] - places
    return (distance >= 0) & (distance < (window or len(places)))
