"""The capacity of a device, and the share of it that a program allows itself."""

from __future__ import annotations

import os

import psutil
import torch

from overbrim.compat.devices import DeviceLike, get_current_device, resolve
from overbrim.errors import InvalidInput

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
