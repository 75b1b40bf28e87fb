"""The sequences to train on and to hold out, in an order that can resume. Only rank 0 has them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from overbrim.errors import InvalidInput, OverbrimError
from overbrim.finetune.data.sources import Data
from overbrim.finetune.data.store import Store
from overbrim.finetune.data.tokenizing import Tokenizing

_HELD_OUT = 16


@dataclass(frozen=True, kw_only=True)
class Sequencing:
    seq_len: int | None
    packing: bool
    held_out: int | None
    max_records: int | None
    too_long: str


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What every rank knows of the data."""

    seq_len: int
    training: int
    held_out: int
    largest_token: int
    shared_sequences: bool
    fingerprint: str
    kinds: set[str]
    stop_tokens: list[int]

    def describe(self) -> str:
        return (
            f"Sequences of up to {self.seq_len} tokens: {self.training:,} to train on and "
            f"{self.held_out:,} held out"
        )


class TooShort(InvalidInput):
    """The data is readable, but does not fill the sequences that a run needs."""


class Corpus:
    def __init__(self, tokenizing: Tokenizing, sequencing: Sequencing, seed: int) -> None:
        self._tokenizing, self._sequencing, self._seed = tokenizing, sequencing, seed
        self.stores: list[Store] = []
        self._names: list[str] = []
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def read(
        self, data: Data, folder: Path, cleanup: ExitStack, tick: Callable[[int], None]
    ) -> None:
        """Tokenize the training data and, in a second call, any evaluation data."""
        records = itertools.islice(data.records(), self._sequencing.max_records)
        try:
            store = Store(folder, self._tokenizing.leading)
            cleanup.callback(store.close)
            for part in self._tokenizing.parts(records):
                store.add(part)
                tick(store.token_count)
            store.flush()
        except OSError as error:
            raise OverbrimError(
                f"Cannot keep the tokens of {data.name} in {folder}: {error.strerror}. They take "
                "4 bytes each: make room there, or give --max-records."
            ) from error
        if not store.token_count:
            raise InvalidInput(
                f"There is nothing to train on in {data.name}. Give data that has text, prompts "
                f"with completions, or messages. {self._tokenizing.notes.summary()}"
            )
        self.stores.append(store)
        self._names.append(data.name)

    def pack(self, usual_seq_len: int, most_tokens: int) -> Outline:
        sequencing, stores = self._sequencing, self.stores
        longest = 64 * math.ceil(max(store.longest_whole for store in stores) / 64)
        seq_len = sequencing.seq_len or min(max(usual_seq_len, longest), most_tokens)
        for store in stores:
            store.pack(seq_len, together=sequencing.packing)
        self._training, self._held_out = self._split(seq_len)
        digests = [store.digest.hexdigest() for store in stores]
        settings = [seq_len, sequencing.packing, len(self._held_out), self._seed]
        return Outline(
            seq_len=seq_len,
            training=self._training,
            held_out=len(self._held_out),
            largest_token=max(store.largest_token for store in stores),
            shared_sequences=sequencing.packing and any(s.record_count > 1 for s in stores),
            fingerprint="-".join(map(str, digests + settings)),
            kinds=self._tokenizing.kinds,
            stop_tokens=self._tokenizing.stop_tokens(),
        )

    def _split(self, seq_len: int) -> tuple[int, range]:
        wanted, separate = self._sequencing.held_out, len(self.stores) > 1
        for name, store in zip(self._names, self.stores, strict=True):
            if len(store) < (1 if separate else 2):
                raise TooShort(
                    f"{name} is too short: it has {store.token_count:,} tokens, which do not make "
                    f"one sequence of {seq_len} to train on and another to hold out. Give more "
                    "data, a lower --seq-len, --no-packing or --eval-data."
                )
        count, last = len(self.stores[0]), len(self.stores[-1])
        if separate:
            return count, range(min(wanted or last, last))
        if wanted is not None and wanted >= count:
            raise InvalidInput(
                f"--held-out {wanted} leaves none of the {count:,} sequences to train on. Lower it."
            )
        held_out = wanted or min(_HELD_OUT, max(1, count // 10))
        return count - held_out, range(count - held_out, count)

    def describe(self, index: int = 0) -> str:
        store, kinds = self.stores[index], ", ".join(sorted(self._tokenizing.kinds))
        records = f"{store.record_count:,} record{'s' * (store.record_count > 1)}"
        return (
            f"{self._names[index]}, {records} ({kinds}), {store.token_count:,} tokens, "
            f"{store.learned_count:,} learned"
        )

    def training(self, position: int, count: int) -> list[np.ndarray]:
        """Return sequences from an endless order that depends on the seed alone."""
        return [self.stores[0][self._row(at)] for at in range(position, position + count)]

    def held_out(self, position: int, count: int) -> list[np.ndarray]:
        return [self.stores[-1][index] for index in self._held_out[position : position + count]]

    def _row(self, position: int) -> int:
        epoch, offset = divmod(position, self._training)
        if epoch != self._epoch:
            generator = np.random.default_rng([self._seed, epoch])
            self._epoch, self._order = epoch, generator.permutation(self._training)
        return int(self._order[offset])
