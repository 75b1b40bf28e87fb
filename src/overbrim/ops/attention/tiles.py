"""Flash attention's algorithm in torch's own operators, for any device, dtype and head size.

Scores exist for one tile of queries and keys at a time, and backward computes them again. Tiles
are chosen from shapes alone, so there is no host sync. The tensors are rows x tokens x heads x
size, and the log-sum-exp is heads x rows x tokens.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

# Scores in a tile. On a GPU that many hide the launches, and on a CPU they stay near its cache.
_GPU_TILE_NUMEL, _CPU_TILE_NUMEL = 2**25, 2**20
_LEAST_HEIGHT = 64


def first_keys(starts: Tensor, batch: int, length: int, window: int | None) -> Tensor:
    """Return rows x tokens: the place in its row of the earliest key that each query sees."""
    flat = torch.arange(batch * length, device=starts.device)
    behind = flat - starts[torch.bucketize(flat, starts, right=True) - 1]
    behind = behind if window is None else behind.clamp(max=window - 1)
    return flat[:length] - behind.view(batch, length)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of scores and sums."""
    return torch.promote_types(dtype, torch.float32)


class Tiling:
    """Cuts one call's scores into tiles, leaving out those that no query can see.

    Heads that share a key head are stacked as further queries, so keys are never repeated.
    """

    def __init__(
        self, query: Tensor, key: Tensor, starts: Tensor, longest: int, window: int | None
    ) -> None:
        self._batch, self._length, heads, _ = query.shape
        self._key_heads, self._groups = key.size(2), heads // key.size(2)
        self._reach = min(longest, window or longest)
        self._is_packed = len(starts) > self._batch + 1
        self._first_keys = first_keys(starts, self._batch, self._length, window)
        self._places = torch.arange(self._length, device=query.device)
        area = (_CPU_TILE_NUMEL if query.is_cpu else _GPU_TILE_NUMEL) // (self._batch * heads)
        # A band wastes a triangle of scores at each end, so it is lower than it is wide.
        side = max(_LEAST_HEIGHT, min(math.isqrt(area), self._reach) // 2)
        self._height = 2 ** int(math.log2(side))
        self._width = max(1, area // self._height**2) * self._height

    def bands(self) -> Iterator[slice]:
        for start in range(0, self._length, self._height):
            yield slice(start, min(self._length, start + self._height))

    def tiles(self, band: slice) -> Iterator[slice]:
        """Yield the keys of a band's tiles. In the first, every query sees a key: its own."""
        first = max(0, band.start - self._reach + 1) // _LEAST_HEIGHT * _LEAST_HEIGHT
        for stop in range(band.start + self._height, first, -self._width):
            yield slice(max(first, stop - self._width), min(stop, band.stop))

    def scores(self, queries: Tensor, keys: Tensor, band: slice, tile: slice) -> Tensor:
        """Return a tile's unscaled scores, which are -inf where the key is hidden."""
        scores = _matmul(queries, keys[:, tile].mT)
        if self._is_packed or tile.stop > band.start or band.stop - tile.start > self._reach:
            places = self._places[tile]
            hidden = (places > self._places[band, None]) | (
                places < self._first_keys[:, band, None]
            )
            by_query = scores.view(self._batch, self._key_heads, -1, self._groups, len(places))
            by_query.masked_fill_(hidden[:, None, :, None], -math.inf)
        return scores

    def by_key_head(self, x: Tensor) -> Tensor:
        """Return a view of ``x``: rows x key heads x tokens x heads in a group x size."""
        return x.unflatten(2, (self._key_heads, -1)).transpose(1, 2)

    def stacked(self, x: Tensor) -> Tensor:
        """Return ``x`` as one matrix for each row and key head."""
        return self.by_key_head(x).reshape(self._batch * self._key_heads, -1, x.size(3))

    def write(self, into: Tensor, stacked: Tensor) -> Tensor:
        """Undo ``stacked``, and return ``into``."""
        target = self.by_key_head(into)
        target.copy_(stacked.view(target.shape))
        return into


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply batches of matrices, and do not round the result to 16 bits."""
    if left.is_cuda and left.itemsize == 2:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.to(wide(left.dtype)), right.to(wide(left.dtype)))


def _by_token(lse: Tensor) -> Tensor:
    return lse.permute(1, 2, 0)[..., None]


def forward(
    tiling: Tiling, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of each query's scores. ``scale`` is positive."""
    batch, length, heads, _ = query.shape
    out = query.new_empty(batch, length, heads, value.size(3))
    lse = query.new_empty(heads, batch, length, dtype=wide(query.dtype))
    keys, values = tiling.stacked(key), tiling.stacked(value)
    for band in tiling.bands():
        queries, so_far = tiling.stacked(query[:, band]), None
        for tile in tiling.tiles(band):
            scores = tiling.scores(queries, keys, band, tile)
            top = scores.amax(2, keepdim=True).mul_(scale)
            top = top if so_far is None else torch.maximum(top, so_far[0])
            weights = torch.add(-top, scores, alpha=scale, out=scores).exp_()
            total = weights.sum(2, keepdim=True)
            mixed = _matmul(weights.to(value.dtype), values[:, tile])
            if so_far is not None:  # Online softmax: bring the earlier sums to the new maximum.
                shrink = (so_far[0] - top).exp_()
                total.addcmul_(so_far[1], shrink)
                mixed.addcmul_(so_far[2], shrink)
            so_far = top, total, mixed
            del scores, weights
        tiling.write(out[:, band], mixed.div_(total))
        tiling.write(_by_token(lse)[:, band], top + total.log())
    return out, lse


def backward(
    tiling: Tiling,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, the key and the value."""
    keys, values = tiling.stacked(key), tiling.stacked(value)
    grad_query = query.new_empty(query.shape)
    grad_keys, grad_values = (lse.new_zeros(x.shape) for x in (keys, values))
    for band in tiling.bands():
        queries, grads = tiling.stacked(query[:, band]), tiling.stacked(grad[:, band])
        shift = -tiling.stacked(_by_token(lse)[:, band])
        # Softmax's backward subtracts the weighted mean of its gradient, which equals this.
        mean = tiling.stacked((grad[:, band].to(lse.dtype) * out[:, band]).sum(3, keepdim=True))
        grad_queries = lse.new_zeros(queries.shape)
        for tile in tiling.tiles(band):
            scores = tiling.scores(queries, keys, band, tile)
            weights = torch.add(shift, scores, alpha=scale, out=scores).exp_()
            grad_values[:, tile] += _matmul(weights.to(value.dtype).mT, grads)
            grad_scores = _matmul(grads, values[:, tile].mT).sub_(mean).mul_(weights)
            grad_scores = grad_scores.to(query.dtype)
            grad_queries.add_(_matmul(grad_scores, keys[:, tile]), alpha=scale)
            grad_keys[:, tile].add_(_matmul(grad_scores.mT, queries), alpha=scale)
            del scores, weights, grad_scores
        tiling.write(grad_query[:, band], grad_queries)
    grad_key = tiling.write(key.new_empty(key.shape), grad_keys)
    return grad_query, grad_key, tiling.write(value.new_empty(value.shape), grad_values)
