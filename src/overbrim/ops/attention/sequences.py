"""Causal attention within each sequence of a batch, in memory that is linear in its length."""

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
    unpadded: Tensor | None  # bool, rows x tokens. With it, each row is one sequence.
    has_kernel: bool  # whether flash attention runs on the device

    @staticmethod
    def of(starts: Tensor, longest: int, window: int | None, unpadded: Tensor | None) -> Sequences:
        # Copy the padding mask, since the user may refill it before a recomputation.
        unpadded = None if unpadded is None else unpadded.to(starts.device, torch.bool, copy=True)
        # Dynamo never makes a size of 1 dynamic, and the kernel accepts any upper bound.
        sized = starts.new_zeros(max(longest, 2), dtype=torch.bool)
        return Sequences(starts.int(), sized, window, unpadded, _has_flash_attention(starts.device))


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


def attend(
    sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    """The tensors and the result are rows x tokens x heads x size."""
    if key.dtype != value.dtype or query.dtype != value.dtype:  # As autocast does for SDPA.
        query, key = query.to(value.dtype), key.to(value.dtype)
    route = _attend if sequences.unpadded is None else _attend_past_padding
    return route(sequences, query, key, value, query.size(-1) ** -0.5 if scale is None else scale)


def _attend_past_padding(
    sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Hide padding keys by widening each head with a term that lowers their scores by ``_PENALTY``.

    Any causal kernel can compute that. Unlike removing the padding, it keeps the shapes, and so the
    compiled graph, the same for every batch.
    """
    unpadded, window = sequences.unpadded, sequences.window
    assert unpadded is not None
    factor = math.sqrt(_PENALTY / scale)  # Each half is in fp16's range.
    hidden = (~unpadded)[:, :, None, None].expand(*key.shape[:-1], 1).to(key.dtype)
    output = _attend(
        sequences,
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


def _attend(
    sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Use the variable-length kernel where it runs, and otherwise SDPA on each sequence."""
    from overbrim.ops.attention import kernel

    (batch, length), (starts, longest, window, unpadded, has_kernel) = query.shape[:2], sequences
    flash = has_kernel and kernel.takes(query, value)
    if query.is_meta:  # In a forecast, SDPA over two windows of keys stands for the kernel's cost.
        seen = min(length, 2 * (window or length))
        return _sdpa(query, key[:, :seen], value[:, :seen], scale)
    # On a GPU only flash attention takes grouped heads. SDPA's fallback would keep all the scores.
    if query.is_cuda and not flash:
        key, value = kernel.ungrouped(query, key), kernel.ungrouped(query, value)
    if unpadded is not None and window is None:
        return _sdpa(query, key, value, scale)
    flat = [x.flatten(0, 1) for x in (query, key, value)]
    if flash:
        output = kernel.attend(
            *flat, starts=starts, longest=longest.size(0), window=window, scale=scale
        )
        return output.unflatten(0, (batch, length))
    if unpadded is not None and torch.compiler.is_compiling():  # Each length has other bands.
        return _sdpa(query, key, value, scale, dense_mask(sequences, batch, length))
    lengths = [stop - start for start, stop in pairwise(starts.tolist())]
    parts = zip(*(x[None].split(lengths, 1) for x in flat), strict=True)
    outputs = [band for q, k, v in parts for band in _bands(q, k, v, scale, window)]
    return torch.cat(outputs, 1)[0].unflatten(0, (batch, length))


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
