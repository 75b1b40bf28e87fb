"""What the old device names mean here, each device's capacity, and ``get_accelerator``."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from overbrim.errors import InvalidInput

DeviceLike = torch.device | str | int


def get_current_device() -> torch.device:
    """Return this process's GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def means_device_tier(device: DeviceLike) -> bool:
    return isinstance(device, int | IndexedDevice) or torch.device(device).type == "cuda"


def resolve(device: DeviceLike) -> torch.device:
    """Without a GPU, ``cuda`` means the device tier, which is ordinary memory."""
    if not means_device_tier(device):
        return torch.device(device)
    if torch.cuda.is_available() and torch.device(device).index is not None:
        return torch.device(device)
    return get_current_device()


class IndexedDevice(str):
    """What ``utils.get_current_device`` gives: an index in some releases, a device in others.

    Torch reads it as ``"cuda:0"``, and ``f"cuda:{device}"`` comes out the same.
    """

    @property
    def type(self) -> str:
        return torch.device(self).type

    @property
    def index(self) -> int:  # type: ignore[override]
        return torch.device(self).index or 0

    def __format__(self, format_spec: str) -> str:
        return format(self.index, format_spec)

    def __int__(self) -> int:
        return self.index

    def __eq__(self, other: object) -> bool:
        if isinstance(other, torch.device):
            return torch.device(self) == other
        return self.index == other if isinstance(other, int) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return self.__eq__(other) is not True

    __hash__ = str.__hash__


_fraction = 1.0


def colo_set_process_memory_fraction(ratio: float) -> None:
    """Let this process, and so the models wrapped later, use that share of the device.

    A ratio that is not above 0 and at most 1 raises ``InvalidInput``.

        colo_set_process_memory_fraction(0.5)
    """
    global _fraction
    if not 0 < ratio <= 1:
        raise InvalidInput(f"The memory fraction {ratio!r} must be above 0, and at most 1.")
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(float(ratio))
    _fraction = ratio


def colo_device_memory_capacity(device: DeviceLike) -> int:
    """Return the bytes that this process may use on ``device``. A machine's ranks share its host.

    gib = colo_device_memory_capacity(get_current_device()) / 2**30
    """
    where = resolve(device)
    if where.type == "cuda":
        total = torch.cuda.get_device_properties(where).total_memory
    else:
        total = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(total * _fraction) if where.type == get_current_device().type else total


def device_budget() -> int | None:
    """Return ``Config.device_memory``. On a GPU, ``prepare`` reads the allocator's cap itself."""
    uncapped = _fraction == 1 or torch.cuda.is_available()
    return None if uncapped else colo_device_memory_capacity("cpu")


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

    get_current_device = staticmethod(get_current_device)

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
