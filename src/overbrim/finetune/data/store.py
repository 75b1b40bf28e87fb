"""Keeps tokens on disk, and packs them into sequences."""

from __future__ import annotations

import hashlib
import os
import struct
import tempfile
from array import array
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from overbrim.finetune.data.tokenizing import STARTS, TOKEN, UNLEARNED, Part


class Store:
    """Its files have no names, so they vanish however the process ends."""

    def __init__(self, folder: Path, leading: list[int]) -> None:
        self._tokens = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        # Where each record starts, and whether it may be divided.
        self._records = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._leading = np.array(leading, np.int32)
        self._starts, self._ends = array("q"), array("q")
        self.digest = hashlib.sha256()
        self.record_count = self.token_count = self.learned_count = 0
        self.largest_token = self.longest_whole = 0

    def close(self) -> None:
        for file in (self._tokens, self._records):
            # Past the buffer, which cannot be flushed to a full disk.
            file.raw.close()

    def add(self, part: Part) -> None:
        if not len(part.tokens):
            return
        if part.tokens[0] & STARTS:
            self._records.write(array("q", (self.token_count, part.divisible)))
            self.record_count += 1
        self._tokens.write(part.tokens.data)
        self.digest.update(part.tokens.data)
        self.token_count += len(part.tokens)
        self.learned_count += int(np.count_nonzero(part.tokens & UNLEARNED == 0))
        self.largest_token = max(self.largest_token, int((part.tokens & TOKEN).max()))
        if not part.divisible:
            self.longest_whole = max(self.longest_whole, len(part.tokens))

    def flush(self) -> None:
        self._tokens.flush()
        self._records.flush()

    def pack(self, seq_len: int, *, together: bool) -> None:
        """Fill sequences in the records' order. Only a document runs on into the next."""
        room = 0
        for start, end, divisible in self.spans():
            # One token alone would teach nothing.
            needed = min(end - start, 2) if divisible else end - start
            if not together or room < needed:
                self._open(start)
                room = seq_len
            while end - start > room:
                start += room
                self._ends[-1] = start
                self._open(start)
                room = seq_len - len(self._leading)
            self._ends[-1] = end
            room -= end - start
        self._drop_if_nothing_to_learn()

    def _open(self, start: int) -> None:
        self._drop_if_nothing_to_learn()
        self._starts.append(start)
        self._ends.append(start)

    def _drop_if_nothing_to_learn(self) -> None:
        """A sequence's first token is never predicted, so one token alone has no loss."""
        if len(self) and (self[-1] & UNLEARNED).all():
            del self._starts[-1], self._ends[-1]

    def records(self) -> Iterator[np.ndarray]:
        """Yield each record's tokens. They are mapped, since a text may be larger than memory."""
        tokens = np.memmap(self._tokens, np.int32, "r")
        return (tokens[start:end] for start, end, _ in self.spans())

    def spans(self) -> Iterator[tuple[int, int, bool]]:
        """Yield each record's first token, its end, and whether it may be divided."""
        self._records.seek(0)
        blocks = iter(lambda: self._records.read(1 << 14), b"")
        starts = (each for block in blocks for each in struct.iter_unpack("qq", block))
        for (start, divisible), (end, _) in pairwise(chain(starts, [(self.token_count, 0)])):
            yield start, end, bool(divisible)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> np.ndarray:
        start, end = self._starts[index], self._ends[index]
        raw = os.pread(self._tokens.fileno(), 4 * (end - start), 4 * start)
        tokens = np.frombuffer(raw, np.int32).copy()
        if not tokens[0] & STARTS:
            tokens = np.concatenate([self._leading, tokens])
            tokens[0] |= STARTS | UNLEARNED
        return tokens
