"""``search_chunk_configuration``. Whatever the names say, all sizes count elements."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import nn

from overbrim.compat.distributed.user_group import UserGroup
from overbrim.compat.gemini.colo_ddp import is_ignored
from overbrim.errors import InvalidInput

ChunkConfig = dict[int, dict[str, Any]]


def search_chunk_configuration(
    model: nn.Module,
    search_range_mb: float,
    search_interval_byte: int,
    min_chunk_size_mb: float = 32,
    filter_exlarge_params: bool = True,
) -> tuple[ChunkConfig, int]:
    """Return ``({dp_degree: {"chunk_size", "keep_gathered"}}, elements of padding)``.

    It tries sizes ``search_interval_byte`` apart over ``search_range_mb``, from the larger of
    ``min_chunk_size_mb`` and the largest parameter. "mb" is 2**20 elements.
    ``filter_exlarge_params`` leaves out those more than three deviations above the mean. A negative
    size or an interval under 1 raises ``InvalidInput``.

        config, wasted = search_chunk_configuration(model, 1, 100)
    """
    if search_range_mb < 0 or min_chunk_size_mb < 0 or search_interval_byte < 1:
        raise InvalidInput("A chunk search needs a positive interval, and no negative size.")
    sizes = np.array([p.numel() for p in model.parameters() if not is_ignored(p)], dtype=np.int64)
    least, degree = round(min_chunk_size_mb * 2**20), UserGroup(None).size
    if sizes.sum() < max(least, 1):
        return {degree: {"chunk_size": int(sizes.sum()), "keep_gathered": True}}, 0
    if filter_exlarge_params:
        sizes = sizes[sizes <= sizes.mean() + 3 * sizes.std()]
    start = max(least, int(sizes.max()))
    candidates = np.arange(start, start + round(search_range_mb * 2**20) + 1, search_interval_byte)
    wasted = _padding(sizes, candidates)
    best = int(wasted.argmin())  # The first of equals, which is the smallest.
    config = {"chunk_size": int(candidates[best]), "keep_gathered": False}
    return {degree: config}, int(wasted[best])


def _padding(sizes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Pack by next fit, for all candidates at once."""
    left, chunks = np.zeros_like(candidates), np.zeros_like(candidates)
    for size in sizes:
        opens = left < size
        chunks += opens
        left = np.where(opens, candidates, left) - size
    return chunks * candidates - sizes.sum()
