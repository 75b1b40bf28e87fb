"""``utils.get_current_device``, which gave an index in some releases and a device in others."""

from __future__ import annotations

import torch


class IndexedDevice(str):
    """Torch reads it as ``"cuda:0"``, and ``f"cuda:{device}"`` comes out the same."""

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


def get_current_device() -> IndexedDevice:
    """Return this process's GPU, or the CPU, as a string that formats as its index."""
    has_gpu = torch.cuda.is_available()
    return IndexedDevice(f"cuda:{torch.cuda.current_device()}" if has_gpu else "cpu")
