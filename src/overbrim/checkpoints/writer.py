"""One rank's files, as a queue of blocks that may be written now, or copied and written later."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overbrim.checkpoints import manifest
from overbrim.checkpoints.boxes import Box
from overbrim.checkpoints.staging import sync
from overbrim.checkpoints.tensorfile import TensorEntry, from_bytes, with_header, write_blocks
from overbrim.memory.host import host_zeros
from overbrim.memory.ledger import Ledger
from overbrim.platform.torch_private import dcp

CHECKSUM_BYTES = 16 << 20


class _ChecksummedFile:
    def __init__(self, path: Path) -> None:
        self.path, self.nbytes = path, 0
        self.checksums: list[int] = []
        self.stream = open(path, "xb")  # noqa: SIM115 (it may be closed by another thread)

    def write(self, data: memoryview) -> None:
        while data:
            used_bytes = self.nbytes % CHECKSUM_BYTES
            now, data = data[: CHECKSUM_BYTES - used_bytes], data[CHECKSUM_BYTES - used_bytes :]
            self.checksums.append(zlib.crc32(now, self.checksums.pop() if used_bytes else 0))
            self.stream.write(now)
            self.nbytes += len(now)


class Writer:
    """Writes one rank's files, with their checksums.

    Until ``snapshot`` the queue reads the engine's own memory, so the engine must be at rest. After
    it the queue holds host copies, charged to the ledger, and another thread may call ``finish``
    or ``discard``; both release them. No two threads use it at once.
    """

    def __init__(self) -> None:
        self._files: dict[str, _ChecksummedFile] = {}
        self._charged: tuple[Ledger, int] | None = None

    def open(
        self, folder: Path, rank: int, metadata: dict[str, Any], parts: Iterable[list[Box]]
    ) -> None:
        """Create the files, and queue their contents."""
        text = from_bytes((json.dumps(metadata, separators=(",", ":")) + "\n").encode())
        contents = {manifest.metadata_name(rank): [TensorEntry.of("", text)]}
        for number, boxes in enumerate(_assign_to_files(parts)):
            corners = dcp.sharding_metadata({box.entry.key: box.corner for box in boxes})
            entries = with_header([box.entry for box in boxes], corners)
            contents[manifest.tensors_name(rank, number)] = entries
        for name in contents:
            self._files[name] = _ChecksummedFile(folder / name)
        queued = [(self._files[name], entry) for name in contents for entry in contents[name]]
        self._left_bytes = sum(entry.nbytes for _, entry in queued)
        self._queue: Iterator[tuple[_ChecksummedFile, Tensor]] = (
            (file, block) for file, entry in queued for block in entry.blocks()
        )

    def snapshot(self, ledger: Ledger, reserve_bytes: int) -> None:
        """Write until the rest fits the budget, and copy that. Training may then go on."""
        write_blocks(self._take(leaving_bytes=max(ledger.free_bytes - reserve_bytes, 0)))
        copies, start = [], 0
        # One mapping, which goes back to the system whole where the heap would keep it.
        buffer = host_zeros(self._left_bytes, torch.uint8)
        if self._left_bytes:
            ledger.charge(self._left_bytes)
            self._charged = ledger, self._left_bytes
        for file, block in self._queue:
            copies.append((file, buffer[start : start + len(block)].copy_(block)))
            start += len(block)
        self._queue = iter(copies)

    def _take(self, leaving_bytes: int) -> Iterator[tuple[_ChecksummedFile, Tensor]]:
        """Yield blocks from the queue, each with its file, until only ``leaving_bytes`` remain."""
        while self._left_bytes > leaving_bytes:
            file, block = next(self._queue)
            self._left_bytes -= len(block)
            yield file, block

    def finish(self) -> dict[str, Any]:
        """Make the files durable, and return the manifest's lines for them."""
        write_blocks(self._take(leaving_bytes=0))
        self._release()
        for file in self._files.values():
            file.stream.close()
            sync(file.path)
        # Rank 0 may commit them from now on, so this rank must never discard them.
        files, self._files = self._files, {}
        return {name: {"bytes": f.nbytes, "crc32": f.checksums} for name, f in files.items()}

    def discard(self) -> None:
        """Give back the disk space and the memory."""
        self._release()
        for file in self._files.values():
            with suppress(OSError):
                file.stream.close()
            with suppress(OSError):
                file.path.unlink()

    def _release(self) -> None:
        self._queue = iter(())
        if self._charged is not None:
            (ledger, nbytes), self._charged = self._charged, None
            ledger.release(nbytes)


def _assign_to_files(parts: Iterable[list[Box]]) -> list[list[Box]]:
    """A file holds a key once, so a tensor's smaller boxes go to further files."""
    files: list[list[Box]] = []
    for part in parts:
        boxes = sorted(part, key=lambda box: -box.entry.nbytes)
        files += [[] for _ in boxes[len(files) :]]
        for file, box in zip(files, boxes, strict=False):
            file.append(box)
    return files
