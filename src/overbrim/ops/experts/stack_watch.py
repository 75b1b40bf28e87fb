"""Raise if backward reads other values from an adapted stack of experts than its forward did.

peft's forward saves a copy of the stack, which later writes miss. Ours saves none, and a write
through ``.data``, an address or C++ code bumps no version. So the operators hash the stack on its
device each time they read it, and the host compares the hashes when backward ends.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from overbrim.hooks.per_backward import PerBackward
from overbrim.kernels import kernels_for
from overbrim.platform.torch_private import autograd, internals

_MOST_PENDING_HASHES = 1024  # Forwards with no backward would pile them up.
_clock = itertools.count()  # It orders all forwards and reads.
_recomputing = threading.local()
_lock = threading.Lock()


def forward_time() -> int:
    """Return the clock's time, or in a recomputation, that of the forward which it repeats."""
    return getattr(_recomputing, "time", None) or 1 + next(_clock)


@contextmanager
def repeating(time: int) -> Iterator[None]:
    """Inside, this thread repeats a forward that began at ``time``, and must read its values."""
    before, _recomputing.time = getattr(_recomputing, "time", None), time
    try:
        yield
    finally:
        _recomputing.time = before


def edited_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is needed for gradient computation, and has been modified by an inplace "
        "operation since forward. Edit it after backward."
    )


class StackWatch:
    """The hashes of one stack's reads.

    The user's thread adds them in forward and autograd's in backward, on the compute stream.
    ``_lock`` guards the attributes.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._pending: list[tuple[int, Tensor]] = []  # each read's time and hash, not yet compared
        self._latest = -1, 0  # the same for the last read that was compared
        self._outdated_time = -1  # of the last read whose values a later one found changed

    def hashed(
        self, pieces: Iterable[tuple[int, Tensor]], since: int
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield and hash a stack's pieces, for the graph of a forward that began at ``since``."""
        total = None
        for first, piece in pieces:
            part = _fingerprint(piece, first)
            total = part if total is None else total + part
            yield first, piece
        assert total is not None
        with _lock:
            self._pending.append((next(_clock), total))
        if internals.backward_id() >= 0:
            needs = _needs.current()
            needs.since[self] = min(since, needs.since.get(self, since))
        elif len(self._pending) > _MOST_PENDING_HASHES:
            self.compare([self])

    @staticmethod
    def compare(watches: Iterable[StackWatch]) -> None:
        """Compare each pending hash with the one before it. This waits for the device, once."""
        with _lock, internals.plain_torch():
            reads = [(watch, *read) for watch in watches for read in watch._pending]
            hashes = [value.to(reads[0][2].device) for *_, value in reads]
            values = torch.stack(hashes).tolist() if reads else []
            for (watch, time, _), value in zip(reads, values, strict=True):
                if value != watch._latest[1]:
                    watch._outdated_time = watch._latest[0]
                watch._latest, watch._pending = (time, value), []

    def has_changed(self, since: int) -> bool:
        return self._outdated_time >= since


class _Needs:
    """For one backward: each stack that it read, and since when that must not have changed."""

    def __init__(self) -> None:
        self.since: dict[StackWatch, int] = {}

    def check(self) -> None:
        """A nested backward, such as a tile's, skips what the enclosing one will check."""
        due = self.since
        if autograd.running_node() is not None:
            for outer in _needs.others(self):
                due = {
                    w: since for w, since in due.items() if outer.since.get(w, since + 1) > since
                }
        StackWatch.compare(due)
        for watch, since in due.items():
            if watch.has_changed(since):
                raise edited_error(watch.name)


_needs = PerBackward(_Needs, _Needs.check)


def _fingerprint(piece: Tensor, first: int) -> Tensor:
    """Hash the experts from ``first`` on, so that any pieces' hashes add up to the stack's."""
    values = piece.detach().reshape(-1)
    if piece.nbytes // len(piece) % 4:  # The kernels take words of four bytes.
        values = values.float()
    elif values.data_ptr() % 4 or values.storage_offset() % 2:
        values = values.clone()
    return kernels_for(values).fingerprint(values, first * (values.nbytes // len(piece) // 4))
