"""Byte counts of one tier: for each model, and for all models on a device together."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class TotalLedger:
    """All that one runtime holds in a tier.

    ``parts`` are the models' ledgers. ``common_bytes`` belong to no model: offloaded activations
    and temporaries. Any thread may charge it, a finalizer too, so it takes no lock, and ``parts``
    is only ever replaced whole.
    """

    def __init__(self) -> None:
        self.parts: tuple[Ledger, ...] = ()
        self.common_bytes = self.peak_bytes = 0

    @property
    def used_bytes(self) -> int:
        return self.common_bytes + sum(part.used_bytes for part in self.parts)

    def sharing(self, stated_bytes: int | None) -> list[Ledger]:
        """Return the ledgers that count against a budget of this size, or against the machine."""
        return [part for part in self.parts if stated_bytes in (None, part.stated_bytes)]

    def charge(self, nbytes: int) -> None:
        self.common_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def release(self, nbytes: int) -> None:
        self.common_bytes -= nbytes

    @contextmanager
    def temporarily(self, nbytes: int) -> Iterator[None]:
        self.charge(nbytes)
        try:
            yield
        finally:
            self.release(nbytes)


class Ledger:
    """One model's state in one tier.

    ``budget_bytes`` is shared with the other models whose ``Config`` states the same size, or with
    all of them if it states none. ``planned_bytes`` of it are this model's whatever they do. The
    thread that runs the model charges it; other models only read it.
    """

    def __init__(
        self, budget_bytes: int, total: TotalLedger | None = None, stated_bytes: int | None = None
    ) -> None:
        self.budget_bytes, self.stated_bytes = budget_bytes, stated_bytes
        self.used_bytes = self.peak_bytes = self.planned_bytes = 0
        self.total = total or TotalLedger()
        self.total.parts += (self,)

    def __repr__(self) -> str:
        return f"a ledger with {self.used_bytes} of {self.budget_bytes} bytes in use"

    @property
    def claimed_bytes(self) -> int:
        return max(self.planned_bytes, self.used_bytes)

    def claimed_by_others(self) -> int:
        """Return the bytes that other models on this budget use or have planned."""
        others = self.total.sharing(self.stated_bytes)
        return sum(other.claimed_bytes for other in others if other is not self)

    @property
    def free_bytes(self) -> int:
        """What this model may still allocate: the rest of the budget, or at least of its plan."""
        left = self.budget_bytes - self.claimed_by_others() - self.total.common_bytes
        return max(left, min(self.planned_bytes, self.budget_bytes)) - self.used_bytes

    def fits(self, nbytes: int) -> bool:
        return nbytes <= self.free_bytes

    def charge(self, nbytes: int, *, overdraw: bool = False) -> None:
        """Count ``nbytes`` as in use. Without ``overdraw``, assert that they fit."""
        assert overdraw or self.fits(nbytes), f"{nbytes} more bytes would pass {self}"
        self.used_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        self.total.charge(0)

    def release(self, nbytes: int) -> None:
        assert nbytes <= self.used_bytes, f"{nbytes} bytes were never charged to {self}"
        self.used_bytes -= nbytes

    def close(self) -> None:
        """Leave the budget to the other models."""
        self.total.parts = tuple(part for part in self.total.parts if part is not self)
