"""The bytes of model state in one tier."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Ledger:
    budget_bytes: int
    used_bytes: int = 0
    peak_bytes: int = 0

    def fits(self, nbytes: int) -> bool:
        return self.used_bytes + nbytes <= self.budget_bytes

    def charge(self, nbytes: int, *, overdraw: bool = False) -> None:
        assert overdraw or self.fits(nbytes), f"{nbytes} more bytes would pass {self}"
        self.used_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def release(self, nbytes: int) -> None:
        assert nbytes <= self.used_bytes, f"{nbytes} bytes were never charged to {self}"
        self.used_bytes -= nbytes
