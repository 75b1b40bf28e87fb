"""What checkpoints take from torch.distributed.checkpoint (DCP).

It is imported on first use, since that takes a second.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

# DCP keeps these in a private module. They are part of our format too, so they may never change.
_SHARDING, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"


def sharding_metadata(offsets: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Return what tells DCP's safetensors reader where each box lies in its whole tensor."""
    table = {key: {_OFFSETS: list(corner)} for key, corner in offsets.items()}
    return {"DCP_VERSION": "1.0", _SHARDING: json.dumps(table, separators=(",", ":"))}


def saved_offsets(metadata: Mapping[str, Any]) -> dict[str, list[int]]:
    return {key: found[_OFFSETS] for key, found in json.loads(metadata[_SHARDING]).items()}


def reshard(key: str, saved: Sequence[slice], wanted: slice) -> Iterator[tuple[int, int, slice]]:
    """Plan the reads that fill a flat range from the saved ones.

    Each is a position in ``saved``, an offset into that range, and the part of ``wanted`` it fills.
    """
    from torch.distributed.checkpoint import metadata, planner_helpers

    def chunk(part: slice) -> metadata.ChunkStorageMetadata:
        sizes = torch.Size([part.stop - part.start])
        return metadata.ChunkStorageMetadata(torch.Size([part.start]), sizes)

    size = torch.Size([max(part.stop for part in saved)])
    properties = metadata.TensorProperties(torch.uint8)
    stored = metadata.TensorStorageMetadata(properties, size, [chunk(part) for part in saved])
    for item in planner_helpers.create_read_items_for_chunk_list(key, stored, [chunk(wanted)]):
        assert item.storage_index.index is not None
        start = item.dest_offsets[0]
        filled = slice(start, start + item.lengths[0])
        yield item.storage_index.index, item.storage_offsets[0], filled
