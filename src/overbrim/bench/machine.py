"""What the figures were measured on, and this process's memory peaks and step times."""

from __future__ import annotations

import os
import platform
import re
import resource
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch

from overbrim.platform.extras import installed_version

_PACKAGES = ("overbrim", "transformers", "diffusers", "peft", "trl", "numba", "triton")
_PEERS = ("unsloth", "deepspeed", "liger-kernel")
_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "OMP_NUM_THREADS")


def describe_host() -> dict[str, Any]:
    """The GPU is left to the children: a context here would take memory from them."""
    return {
        "cpu": _proc_field("cpuinfo", "model name") or platform.machine(),
        "cpu_threads": torch.get_num_threads(),
        "host_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "gpu": None,
        "rates": None,
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            **{name: installed_version(name) for name in _PACKAGES + _PEERS},
        },
        "environment": {name: os.environ.get(name) for name in _SETTINGS},
    }


def bench_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def synchronized_time() -> float:
    """Wait for all the work that is queued on the device, and return the clock's seconds."""
    device = bench_device()
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def describe_gpu() -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {"name": properties.name, "bytes": properties.total_memory}


def gpu_peaks() -> dict[str, int]:
    if not torch.cuda.is_initialized():
        return {}
    return {
        "peak_gpu_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_gpu_reserved_bytes": torch.cuda.max_memory_reserved(),
        "allocator_retries": torch.cuda.memory_stats().get("num_alloc_retries", 0),
    }


def peak_host_bytes() -> int:
    # getrusage comes second, since on Linux it starts from the parent's size.
    if peak := _proc_field("self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def _proc_field(file: str, field: str) -> str | None:
    try:
        match = re.search(rf"^{field}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


class Stopwatch:
    """Times the gaps between marks without a host sync: by CUDA events, or else by the clock."""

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
        """Return the seconds of each timed step that the device has finished so far."""
        if not self._on_gpu:
            return [end - start for start, end in pairwise(self._times)]
        return [
            start.elapsed_time(end) / 1000 for start, end in pairwise(self._events) if end.query()
        ]
