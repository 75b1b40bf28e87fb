"""Raise if backward reads other values from an adapted stack of experts than its forward did.

peft's forward saves a copy of the stack, which later writes miss. Ours saves none, and a write
through ``.data``, an address or C++ code bumps no version. So the operators hash the stack on its
device each time they read it, and a backward that finds it changed gives NaN gradients.

The host raises when that backward ends. In a training loop it raises in the optimizer's step, which
waits for the GPU anyway, so that clipping is launched while the GPU is still busy with backward.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from overbrim.hooks.per_backward import PerBackward
from overbrim.kernels import kernels_for
from overbrim.platform.torch_private import autograd, internals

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
    """What the reads of one stack have found.

    The user's thread reads in forward and autograd's in backward, on the compute stream.
    ``_lock`` guards the attributes.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.raises_in_step = False  # a step has followed a backward, so one will again
        self._latest: tuple[int, Tensor] | None = None  # the last read's time and hash
        self._outdated_time: Tensor  # of the last read whose values the next one found changed

    def hashed(
        self, pieces: Iterable[tuple[int, Tensor]], since: int, product: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield and hash a stack's pieces, for the graph of a forward that began at ``since``.

        The caller computes ``product`` from them. If they have changed, all of it becomes NaN.
        """
        total = None
        for first, piece in pieces:
            part = _fingerprint(piece, first)
            total = part if total is None else total + part
            yield first, piece
        assert total is not None
        with _lock:
            self._record(total)
            if internals.backward_id() >= 0:
                changed = self._outdated_time >= since
                kernels_for(product).fill_nan_if(product, changed)
                _in_backward.current().add(self, changed)

    def _record(self, total: Tensor) -> None:
        if self._latest is None or self._latest[1].device != total.device:
            self._outdated_time = torch.full_like(total, self._latest[0] if self._latest else -1)
        else:
            self._outdated_time.masked_fill_(total != self._latest[1], self._latest[0])
        self._latest = next(_clock), total


class _Findings:
    """For each stack, a flag on its device: a backward has read it changed."""

    def __init__(self) -> None:
        self.flags = weakref.WeakKeyDictionary[StackWatch, Tensor]()

    def add(self, watch: StackWatch, changed: Tensor) -> None:
        before = self.flags.get(watch)
        self.flags[watch] = changed if before is None else changed | before.to(changed.device)

    def end_backward(self) -> None:
        """Check the flags, but leave them to an enclosing backward or a step that would anyway."""
        outers = _in_backward.others(self) if autograd.running_node() is not None else []
        with _lock:
            for watch, changed in list(self.flags.items()):
                outer = next((each for each in outers if watch in each.flags), None)
                if outer is not None:
                    outer.add(watch, self.flags.pop(watch))
                elif watch.raises_in_step and _is_worth_deferring(changed):
                    _until_step.add(watch, self.flags.pop(watch))
                _read_since_step.add(watch)
        self.check()

    def check(self) -> None:
        """Raise if a flag is set, and forget them all. This waits for the device, once."""
        with _lock, internals.plain_torch():
            found = dict(self.flags)
            self.flags.clear()
            where = next((flag.device for flag in found.values()), None)
            flags = torch.stack([x.to(where) for x in found.values()]).tolist() if found else []
        for watch, changed in zip(found, flags, strict=True):
            if changed:
                raise edited_error(watch.name)


_in_backward = PerBackward(_Findings, _Findings.end_backward)
_until_step, _read_since_step = _Findings(), weakref.WeakSet[StackWatch]()


def check_in_step() -> None:
    """Raise for a backward that left its check to the optimizer's step."""
    with _lock:
        while _read_since_step:
            _read_since_step.pop().raises_in_step = True
    _until_step.check()


def _is_worth_deferring(flag: Tensor) -> bool:
    return not flag.is_cpu


def _fingerprint(piece: Tensor, first: int) -> Tensor:
    """Hash the experts from ``first`` on, so that any pieces' hashes add up to the stack's."""
    values, experts = piece.detach().reshape(-1), piece.size(0)
    if values.nbytes // experts % 4:  # The kernels take words of four bytes.
        values = values.float()
    elif values.data_ptr() % 4 or values.storage_offset() % 2:
        values = values.clone()
    return kernels_for(values).fingerprint(values, first * (values.nbytes // experts // 4))
