"""Readings of a GPU's allocator."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch

from overbrim.platform import resources
from overbrim.platform.torch_private import internals


class Reading(NamedTuple):
    allocated_bytes: int
    peak_bytes: int
    out_of_memory_count: int
    total_bytes: int  # of all allocations so far, freed or not


class Meter:
    # Memory is mapped in pages of 20 MiB. A chunk whose state leaves and returns splits some, and
    # their free parts are too small to use. 25 MiB a chunk was measured.
    gap_bytes = 32 << 20

    def __init__(self, where: torch.device) -> None:
        self._where = where

    def read(self) -> Reading:
        counters = torch.cuda.memory_stats_as_nested_dict(self._where)
        allocated = counters["allocated_bytes"]["all"]
        now, peak, total = (allocated[key] for key in ("current", "peak", "allocated"))
        return Reading(now, peak, counters["num_ooms"], total)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._where)

    def free_bytes(self) -> int:
        return resources.free_gpu_bytes(self._where)

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def avoid_fragmentation(self) -> None:
        """In fixed segments, a nearly full GPU fails large requests with gigabytes to spare."""
        if not any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))):
            internals.set_allocator_option("expandable_segments:True")
