"""Allocation in the device, host and disk tiers, always through a ledger."""

from __future__ import annotations

import torch
from torch import Tensor

from overbrim.memory.arrays import Array
from overbrim.memory.disk import Disk
from overbrim.memory.diskfile import DiskFile
from overbrim.memory.host import host_zeros, keep_heap_small
from overbrim.memory.ledger import Ledger
from overbrim.placement import Plan, Tier
from overbrim.platform.devices import Device


class Tiers:
    def __init__(
        self, device: Device, device_bytes: int, host_bytes: int, file: DiskFile | None = None
    ) -> None:
        self.device, self._file = device, file
        self.on_device = Ledger(device_bytes)
        self.on_host = Ledger(host_bytes)
        self.on_disk = Ledger(0 if file is None else file.limit_bytes)
        self._disk: Disk | None = None
        self.staging_bytes = 0

    @property
    def disk(self) -> Disk:
        assert self._disk is not None, "no plan has used the disk"
        return self._disk

    def open_disk(self, plan: Plan) -> None:
        """Make room for what a plan puts on disk. Its threads and their memory then stay."""
        if not plan.disk_bytes:
            return
        assert self._file is not None
        self._file.reserve(plan.disk_bytes)
        if self._disk is None:
            keep_heap_small()
            self._disk = Disk(self._file, plan.staging_bytes, self.device)
            self.staging_bytes = plan.staging_bytes
            self.on_host.charge(plan.staging_bytes, overdraw=True)

    def drain_disk_transfers(self) -> None:
        if self._disk is not None:
            self._disk.drain_transfers()

    def close_disk(self) -> None:
        """The file goes with the last array on it."""
        self._disk = self._file = None

    def ledger(self, tier: Tier) -> Ledger:
        if tier is Tier.DISK:
            return self.on_disk
        return self.on_device if tier is Tier.DEVICE else self.on_host

    def zeros(self, tier: Tier, numel: int, dtype: torch.dtype, *, pinned: bool = False) -> Array:
        """Allocate lasting state. Only what ``travels`` to or from the device is pinned."""
        self.ledger(tier).charge(numel * dtype.itemsize)
        return self.uncharged_zeros(tier, numel, dtype, pinned=pinned)

    def uncharged_zeros(
        self, tier: Tier, numel: int, dtype: torch.dtype, *, pinned: bool = False
    ) -> Array:
        """For memory that the caller charges at another time."""
        if tier is Tier.DEVICE:
            return self.device.empty(numel, dtype).zero_()
        if tier is Tier.DISK:
            return self.disk.zeros(numel, dtype)
        return host_zeros(numel, dtype, self.device.where if pinned else None)

    def borrow(self, numel: int, dtype: torch.dtype, *, overdraw: bool = False) -> Tensor:
        """Allocate a passing device buffer."""
        # Allocate first: running out of memory must leave the ledger right.
        buffer = self.device.empty(numel, dtype)
        self.on_device.charge(buffer.nbytes, overdraw=overdraw)
        return buffer

    def give_back(self, buffer: Tensor) -> None:
        """The compute stream must already wait for every lane that used ``buffer``."""
        self.on_device.release(buffer.nbytes)
        self.device.retire(buffer)
