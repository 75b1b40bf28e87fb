"""Allocation in the device, host and disk tiers, always through a ledger."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from overbrim.config import format_size
from overbrim.errors import DoesNotFit
from overbrim.memory.activation_store import ActivationStore
from overbrim.memory.arrays import Array
from overbrim.memory.disk import Disk
from overbrim.memory.diskfile import DiskFile
from overbrim.memory.host import host_zeros
from overbrim.memory.ledger import Ledger
from overbrim.memory.runtime import Runtime
from overbrim.placement import Plan, Tier
from overbrim.platform.heap import keep_heap_small


class Budget(NamedTuple):
    nbytes: int
    stated_bytes: int | None = None  # the size in ``Config``, or None for the machine's


class Tiers:
    """One model's part of a runtime: its ledgers, its file and its view of the device.

    Only the thread that runs the model allocates, and on the compute stream. The exception is a
    shard's ``Carry``, which the coordinator's thread allocates on the collective stream.
    """

    def __init__(
        self, runtime: Runtime, device: Budget, host: Budget, file: DiskFile | None = None
    ) -> None:
        self.runtime, self._file = runtime, file
        self.device = runtime.device.with_own_collective_stream()
        self.on_device = Ledger(device.nbytes, runtime.on_device, device.stated_bytes)
        self.on_host = Ledger(host.nbytes, runtime.on_host, host.stated_bytes)
        self.on_disk = Ledger(0 if file is None else file.limit_bytes)
        self._disk: Disk | None = None
        self.staging_bytes = 0
        self._spare_taken_bytes = 0
        self.activations = ActivationStore(runtime, self.on_host, file)

    @property
    def disk(self) -> Disk:
        assert self._disk is not None, "no plan has used the disk"
        return self._disk

    def claim(self, plan: Plan) -> None:
        """Reserve a plan's bytes, so that other models that share the budgets cannot take them."""
        self.on_device.planned_bytes = plan.device_bytes
        self.on_host.planned_bytes = plan.host_bytes

    def leave_budgets(self) -> None:
        self.on_device.close()
        self.on_host.close()

    def open_disk(self, plan: Plan) -> None:
        """Reserve a plan's disk space.

        The first call starts the disk's threads and staging memory.
        """
        if not plan.disk_bytes:
            return
        assert self._file is not None
        self._file.reserve(plan.disk_bytes)
        if self._disk is None:
            keep_heap_small()
            self._disk = Disk(self._file, plan.staging_bytes, self.runtime)
            self.staging_bytes = plan.staging_bytes
            self.on_host.charge(plan.staging_bytes, overdraw=True)

    def drain_disk_transfers(self) -> None:
        if self._disk is not None:
            self._disk.upload.drain()
            self._disk.download.drain()

    def close_disk(self) -> None:
        """Drop our references to the file, which is deleted once the last array on it is."""
        self._disk = self._file = self.activations.state_file = None

    def ledger(self, tier: Tier) -> Ledger:
        if tier is Tier.DISK:
            return self.on_disk
        return self.on_device if tier is Tier.DEVICE else self.on_host

    def off_device_tier_for(self, nbytes: int) -> Tier | None:
        """Return the host, or else a disk in use, if it has room for unplanned bytes; else None."""
        if not self.on_host.fits(nbytes):
            self.runtime.spare.clear()
        tiers = [Tier.HOST, Tier.DISK] if self.staging_bytes else [Tier.HOST]
        return next((tier for tier in tiers if self.ledger(tier).fits(nbytes)), None)

    def unplanned_zeros(self, numel: int, dtype: torch.dtype, purpose: str) -> Array:
        """Allocate something unplanned off the device, or raise ``DoesNotFit``."""
        if (tier := self.off_device_tier_for(nbytes := numel * dtype.itemsize)) is None:
            raise DoesNotFit(
                f"To keep {purpose} takes {format_size(nbytes)} more on the host, and host_memory "
                f"has no room. Raise it from {format_size(self.on_host.budget_bytes)}."
            )
        return self.zeros(tier, numel, dtype)

    def release_unplanned(self, array: Array) -> None:
        self.ledger(Tier.HOST if isinstance(array, Tensor) else Tier.DISK).release(array.nbytes)

    def take_spare(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        """Allocate device memory that the plan does not count on. Return None if there is none."""
        ledger, nbytes = self.on_device, numel * dtype.itemsize
        # The plan includes buffers for weights and gradients that are not borrowed at the moment.
        idle_bytes = max(0, ledger.planned_bytes + self._spare_taken_bytes - ledger.used_bytes)
        if not ledger.fits(nbytes + idle_bytes):
            return None
        try:
            spare = torch.empty(numel, dtype=dtype, device=self.device.where)
        except torch.OutOfMemoryError:
            return None
        ledger.charge(nbytes, overdraw=True)
        self._spare_taken_bytes += nbytes
        return spare

    def return_spare(self, spare: Tensor) -> None:
        """Give back what ``take_spare`` returned. Call it inside a barrier."""
        self._spare_taken_bytes -= spare.nbytes
        self.give_back(spare)

    @contextmanager
    def overdrawing(self) -> Iterator[None]:
        """Let allocations in the block pass the budgets, while state changes places."""
        budgets = {tier: self.ledger(tier).budget_bytes for tier in Tier}
        try:
            for tier in Tier:
                self.ledger(tier).budget_bytes = sys.maxsize
            yield
        finally:
            for tier, nbytes in budgets.items():
                self.ledger(tier).budget_bytes = nbytes

    def zeros(self, tier: Tier, numel: int, dtype: torch.dtype, *, pinned: bool = False) -> Array:
        """Allocate and charge lasting state. Pin only what is copied to or from the device."""
        self.ledger(tier).charge(numel * dtype.itemsize)
        return self.uncharged_zeros(tier, numel, dtype, pinned=pinned)

    def uncharged_zeros(
        self, tier: Tier, numel: int, dtype: torch.dtype, *, pinned: bool = False
    ) -> Array:
        """Allocate zeros in a tier. The caller charges the ledger for them."""
        if tier is Tier.DEVICE:
            return self.device.empty(numel, dtype).zero_()
        if tier is Tier.DISK:
            return self.disk.zeros(numel, dtype)
        return host_zeros(numel, dtype, self.device.where if pinned else None)

    def borrow(self, numel: int, dtype: torch.dtype, *, overdraw: bool = False) -> Tensor:
        """Allocate a temporary device buffer."""
        # Allocate first: running out of memory must leave the ledger right.
        buffer = self.device.empty(numel, dtype)
        self.on_device.charge(buffer.nbytes, overdraw=overdraw)
        return buffer

    def give_back(self, buffer: Tensor) -> None:
        """Free a borrowed buffer.

        The compute stream must already wait for all streams that used it.
        """
        self.on_device.release(buffer.nbytes)
        self.device.retire(buffer)
