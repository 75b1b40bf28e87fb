"""``get_accelerator``: ``torch.cuda``, or its counterparts for the CPU."""

from __future__ import annotations

import contextlib
import functools
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from overbrim.compat.devices import get_current_device


def _resident_bytes(device: Any = None) -> int:
    return psutil.Process().memory_info().rss


def _peak_resident_bytes(device: Any = None) -> int:
    return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, _resident_bytes())


def _reset_peak(device: Any = None) -> None:
    with contextlib.suppress(OSError):  # Some sandboxes lack the file.
        Path("/proc/self/clear_refs").write_text("5")


_ON_CPU: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("memory_allocated", "memory_reserved"), _resident_bytes),
    **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), _peak_resident_bytes),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), _reset_peak),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), torch.manual_seed),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
    "empty_cache": lambda: None,
}


class Accelerator:
    """It has the functions of ``torch.cuda``. Without a GPU, memory readings are the process's."""

    def __init__(self) -> None:
        self.name = "cuda" if torch.cuda.is_available() else "cpu"
        self.communication_backend = "nccl" if self.name == "cuda" else "gloo"

    def get_current_device(self) -> torch.device:
        return get_current_device()

    def autocast(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> torch.autocast:
        return torch.autocast(self.name, dtype, enabled, cache_enabled)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self.name == "cpu" and name in _ON_CPU:
            return _ON_CPU[name]
        return getattr(torch.get_device_module(self.name), name)


@functools.cache
def get_accelerator() -> Accelerator:
    """Return the one object that stands for this machine's kind of device.

    model.to(get_accelerator().get_current_device())
    """
    return Accelerator()
