"""A stopwatch that never makes the host wait for the device."""

from __future__ import annotations

import time
from itertools import pairwise

import torch


class Stopwatch:
    """Times the gaps between marks: by events on a GPU's stream, else by the clock."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []

    def record_event(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def lap_seconds(self) -> list[float]:
        """Return the laps that the device has finished so far."""
        if not self._on_gpu:
            return [end - start for start, end in pairwise(self._times)]
        return [
            start.elapsed_time(end) / 1000 for start, end in pairwise(self._events) if end.query()
        ]
