"""Check a checkpoint's files, and read any range of any tensor from them.

Plain reads, not mappings: mapped pages would count against the process's memory.
"""

from __future__ import annotations

import json
import math
import os
import weakref
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overbrim.checkpoints.boxes import flat_index, stored_shape
from overbrim.checkpoints.manifest import Manifest, damaged, metadata_name
from overbrim.checkpoints.serialization import StoredTensor
from overbrim.checkpoints.tensorfile import DTYPE_CODES
from overbrim.platform import resources
from overbrim.platform.heap import HeapTrimmer
from overbrim.platform.torch_private import dcp

_MAX_THREADS = 4


class _FileSpan(NamedTuple):
    corner: list[int]
    file: str
    position: int
    nbytes: int


class Reader:
    """A checkpoint's files. Call ``verify`` and ``index`` before reading tensors.

    The files stay open until ``close``, or until the reader is dropped, so a save by another job
    cannot take one away halfway. Only ``verify`` uses threads. They read at explicit offsets,
    and change nothing.
    """

    def __init__(self, folder: Path) -> None:
        self._trimmer = HeapTrimmer()
        self.manifest = Manifest.read(folder)
        self._folder = folder / self.manifest.data
        self._descriptors: dict[str, int] = {}
        self._file_spans: defaultdict[str, list[_FileSpan]] = defaultdict(list)
        self.close = weakref.finalize(self, _close_all, self._descriptors)
        for name, info in self.manifest.files.items():
            path = self._folder / name
            if not path.is_file():
                raise damaged(path, "is missing")
            self._descriptors[name] = os.open(path, os.O_RDONLY)
            if (nbytes := os.fstat(self._descriptors[name]).st_size) != info["bytes"]:
                raise damaged(path, f"has {nbytes} bytes instead of {info['bytes']}")

    def metadata(self, rank: int) -> dict[str, Any]:
        name = metadata_name(rank)
        return json.loads(b"".join(self._checked(*block) for block in self._blocks(name)))

    def verify(self, rank: int, count: int) -> None:
        """Check this rank's share of all the bytes."""
        blocks = [block for name in self.manifest.files for block in self._blocks(name)]
        threads = ThreadPoolExecutor(min(resources.usable_cores(), _MAX_THREADS))
        try:
            list(threads.map(lambda block: len(self._checked(*block)), blocks[rank::count]))
        finally:
            threads.shutdown(cancel_futures=True)

    def _blocks(self, name: str) -> list[tuple[str, int]]:
        count = -(-self.manifest.files[name]["bytes"] // self.manifest.block_bytes)
        return [(name, number) for number in range(count)]

    def _checked(self, name: str, number: int) -> bytearray:
        info, start = self.manifest.files[name], number * self.manifest.block_bytes
        data = self._bytes(name, start, min(self.manifest.block_bytes, info["bytes"] - start))
        if zlib.crc32(data) != info["crc32"][number]:
            where = f"bytes {start} to {start + len(data)}"
            raise damaged(self._folder / name, f"does not match its checksum in {where}")
        return data

    def index(self) -> None:
        """Learn where each tensor lies. All ranks have verified the files by now."""
        for name in (name for name in self.manifest.files if name.endswith(".safetensors")):
            header_bytes = int.from_bytes(self._bytes(name, 0, 8), "little")
            table = json.loads(self._bytes(name, 8, header_bytes))
            corners = dcp.saved_offsets(table.pop("__metadata__"))
            for key, info in table.items():
                start, stop = info["data_offsets"]
                span = _FileSpan(corners[key], name, 8 + header_bytes + start, stop - start)
                self._file_spans[key].append(span)

    def require(self, stored: StoredTensor) -> None:
        """Refuse a tensor whose spans do not make exactly the whole."""
        spans = sorted((span.start, span.stop) for span in self._spans(stored))
        starts, stops = [start for start, _ in spans], [stop for _, stop in spans]
        if [0, *stops] != [*starts, math.prod(stored.shape) * stored.dtype.itemsize]:
            raise damaged(self._folder, f"lacks part of {stored.key}")

    def _spans(self, stored: StoredTensor) -> list[slice]:
        """Return the bytes of the whole tensor that each span holds."""
        shape = stored_shape(stored.shape, stored.dtype)
        width = stored.dtype.itemsize if stored.dtype in DTYPE_CODES else 1
        return [
            slice(start := flat_index(span.corner, shape) * width, start + span.nbytes)
            for span in self._file_spans[stored.key]
        ]

    def read(self, stored: StoredTensor, part: slice) -> Tensor:
        """Return a range of a tensor's flat elements."""
        self._trimmer.passed((part.stop - part.start) * stored.dtype.itemsize)
        tensor = torch.empty(part.stop - part.start, dtype=stored.dtype, device="cpu")
        if not len(tensor):
            return tensor
        buffer, width = tensor.view(torch.uint8).numpy().data, stored.dtype.itemsize
        wanted = slice(part.start * width, part.stop * width)
        for index, skip, filled in dcp.reshard(stored.key, self._spans(stored), wanted):
            span = self._file_spans[stored.key][index]
            self._fill(buffer[filled], span.file, span.position + skip)
        return tensor

    def whole(self, stored: StoredTensor) -> Tensor:
        self.require(stored)
        return self.read(stored, slice(0, math.prod(stored.shape))).view(stored.shape)

    def _bytes(self, name: str, position: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        self._fill(memoryview(data), name, position)
        return data

    def _fill(self, buffer: memoryview, name: str, position: int) -> None:
        while buffer:
            if not (nbytes := os.preadv(self._descriptors[name], [buffer], position)):
                raise damaged(self._folder / name, "was cut short while it was being read")
            buffer, position = buffer[nbytes:], position + nbytes


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
