"""Scatters rank 0's sequences to the ranks, and turns them into a model's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overbrim.cli.finetune.data.tokenizing import STARTS, TOKEN, UNLEARNED
from overbrim.cli.finetune.ranks import Ranks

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


@torch.no_grad()
def keeps_records_apart(model: Any, device: torch.device, largest_token: int) -> bool:
    """Change a sequence's first record, with and without a boundary, and watch the second."""
    draws = np.random.default_rng(0).integers(largest_token + 1, size=(3, 2))
    rows = [np.concatenate([first, draws[2]]) for first in (draws[0], draws[1]) * 2]
    for row in rows[:2]:
        row[2] |= STARTS
    inputs = model_inputs(rows, device)
    del inputs["labels"]
    logits = model(**inputs, use_cache=False).logits[:, 2:].float()
    return bool((logits[0] - logits[1]).norm() <= 0.1 * (logits[2] - logits[3]).norm())
