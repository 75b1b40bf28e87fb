"""Pack tensors into chunks, and search for the chunk size that wastes least."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_USUAL_CHUNK_BYTES = 64 << 20
_SEARCH_STEPS = 32
# Each piece of a stack of experts costs Python's time, so it may store several chunks' bytes. As
# working weights it takes at most this share of the device.
_CHUNKS_IN_A_PIECE, _PIECE_SHARE = 4, 1 / 24
# Large tensors are aligned to 256 bytes, for matmul kernels. Small ones would be mostly padding.
_LARGE_NUMEL, _WIDE_ALIGNMENT, _NARROW_ALIGNMENT = 1 << 14, 128, 16


@dataclass(frozen=True)
class Item:
    """A tensor to pack. Only items of equal ``kind`` share a chunk."""

    numel: int
    itemsize: int
    kind: Hashable


@dataclass(frozen=True)
class Pack:
    """One chunk: which items it holds and where, in elements."""

    items: tuple[int, ...]
    offsets: tuple[int, ...]
    numel: int


class PieceLimits(NamedTuple):
    stored_bytes: int
    working_bytes: int


def piece_limits(chunk_bytes: int, device_bytes: int) -> PieceLimits:
    working_bytes = max(chunk_bytes, int(device_bytes * _PIECE_SHARE))
    return PieceLimits(_CHUNKS_IN_A_PIECE * chunk_bytes, working_bytes)


def _aligned(offset: int, numel: int, multiple: int = 1) -> int:
    """Round ``offset`` up to ``multiple`` times the alignment of a tensor of this size."""
    unit = multiple * (_WIDE_ALIGNMENT if numel >= _LARGE_NUMEL else _NARROW_ALIGNMENT)
    return -(-offset // unit) * unit


def pack(items: Sequence[Item], chunk_bytes: int, shards: int) -> list[Pack]:
    """Fill chunks with the items, in order. A chunk ends just after its last tensor."""
    runs: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        # Pack norms and biases apart: between two large tensors, each would need its own chunk.
        small = item.numel * item.itemsize * 256 < chunk_bytes
        runs[item.kind, small].append(index)

    packs = []
    for run in runs.values():
        placed: dict[int, int] = {}
        end = 0
        for index in run:
            item = items[index]
            offset = _aligned(end, item.numel)
            if placed and (offset + item.numel) * item.itemsize > chunk_bytes:
                packs.append(_close(placed, end, shards))
                placed, offset = {}, 0
            placed[index], end = offset, offset + item.numel
        packs.append(_close(placed, end, shards))
    return sorted(packs, key=lambda each: each.items[0])


def _close(placed: dict[int, int], end: int, shards: int) -> Pack:
    """End a chunk at ``end``, rounded up so that it splits into equal, aligned shards."""
    return Pack(tuple(placed), tuple(placed.values()), _aligned(end, end // shards, shards))


def padding_bytes(items: Sequence[Item], chunk_bytes: int) -> int:
    """Return how far the chunks fall short of ``chunk_bytes``. Equal chunks reuse buffers best."""
    sizes = (each.numel * items[each.items[0]].itemsize for each in pack(items, chunk_bytes, 1))
    return sum(max(0, chunk_bytes - nbytes) for nbytes in sizes)


def search_chunk_bytes(items: Sequence[Item], device_bytes: int) -> int:
    """Return the chunk size with least padding, of those small enough for prefetch to overlap."""
    total_bytes = sum(item.numel * item.itemsize for item in items)
    least = max(64, min(_USUAL_CHUNK_BYTES, total_bytes // 16, device_bytes // 16))
    sizes = (least + least * step // _SEARCH_STEPS for step in range(_SEARCH_STEPS + 1))
    return min(sizes, key=lambda size: padding_bytes(items, size))
