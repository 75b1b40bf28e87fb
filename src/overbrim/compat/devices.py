"""What the old device names mean here."""

from __future__ import annotations

import torch

from overbrim.compat.indexed_device import IndexedDevice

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
