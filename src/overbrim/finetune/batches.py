"""Scatters rank 0's sequences to the ranks, and turns them into a model's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from overbrim.finetune.data.tokenizing import STARTS, TOKEN, UNLEARNED
from overbrim.finetune.ranks import Ranks

_IGNORED = -100


@dataclass(frozen=True)
class RankBatches:
    """One rank's micro-batches, and the counts of all ranks together."""

    batches: list[list[np.ndarray]]
    tokens: int
    targets: int


def scatter_batches(
    ranks: Ranks, fetch: Callable[[], list[np.ndarray]], batch_size: int
) -> RankBatches:
    def split() -> list[RankBatches]:
        rows = fetch()
        batches = [rows[at : at + batch_size] for at in range(0, len(rows), batch_size)]
        counts = sum(map(len, rows)), count_targets(rows)
        return [RankBatches(batches[rank :: ranks.count], *counts) for rank in range(ranks.count)]

    return ranks.scatter(split)


def count_targets(rows: Sequence[np.ndarray]) -> int:
    return sum(int(np.count_nonzero(row & UNLEARNED == 0)) for row in rows)


def model_inputs(rows: Sequence[np.ndarray], device: torch.device) -> dict[str, Tensor]:
    # Padding comes last, where no real token of a causal model sees it, so it needs no mask.
    marked = np.full((len(rows), max(map(len, rows))), UNLEARNED, np.int64)
    for padded, row in zip(marked, rows, strict=True):
        padded[: len(row)] = row
    tokens = marked & TOKEN
    inputs = {"input_ids": tokens, "labels": np.where(marked & UNLEARNED, _IGNORED, tokens)}
    if (marked[:, 1:] & STARTS).any():
        # Transformers keeps attention within a record where the positions start again.
        places = np.arange(marked.shape[1])
        starts = np.maximum.accumulate(np.where(marked & STARTS, places, 0), axis=1)
        inputs["position_ids"] = places - starts
    return {name: torch.from_numpy(values).to(device) for name, values in inputs.items()}


def records_in(row: np.ndarray) -> list[np.ndarray]:
    return np.split(row, np.flatnonzero(row & STARTS)[1:])


def unpacked(rows: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """Give each record a row of its own, in batches that are no larger than the packed one.

    Records of like length go together, so that little is padding.
    """
    most_tokens = len(rows) * max(map(len, rows))
    records = (each for row in rows for each in records_in(row))
    batches: list[list[np.ndarray]] = []
    for record in sorted(records, key=len, reverse=True):
        if not count_targets([record]):
            continue
        if batches and (len(batches[-1]) + 1) * len(batches[-1][0]) <= most_tokens:
            batches[-1].append(record)
        else:
            batches.append([record])
    return batches
