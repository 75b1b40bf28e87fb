"""A call's first pass: see what it saves, then drop that, move it to the host or keep it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from overbrim.activations.recompute.saved_tensors import Stock, Ticket, send_to_host
from overbrim.activations.recompute.second_pass import Replay
from overbrim.activations.recompute.side_effects import Reads
from overbrim.platform.torch_private import internals, recomputation


class _Thread(threading.local):
    innermost: Pass | None = None
    replaying = False


_thread = _Thread()


def is_checkpointed() -> bool:
    """Is the caller part of something that will be, or is being, recomputed?"""
    return (
        _thread.innermost is not None
        or _thread.replaying
        or internals.backward_id() >= 0
        or recomputation.inside_torch_checkpoint()
    )


def storages(tensors: Sequence[Tensor]) -> set[int | None]:
    with internals.no_subclasses():
        return {internals.storage_id_of(tensor) for tensor in tensors}


class Pass:
    def __init__(self) -> None:
        self.checkpoints_inside = False
        self._tickets: list[weakref.ref[Ticket]] = []

    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        mode: contextlib.AbstractContextManager[Any] | None = None,
    ) -> Any:
        outer, _thread.innermost = _thread.innermost, self
        if outer is not None:
            outer.checkpoints_inside = True
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(self._pack, Ticket.redeem),
                mode or contextlib.nullcontext(),
            ):
                return function(*args, **kwargs)
        finally:
            _thread.innermost = outer

    def _pack(self, tensor: Tensor) -> Ticket:
        if recomputation.inside_torch_checkpoint(below=Pass.run.__code__):
            self.checkpoints_inside = True
        ticket = Ticket(tensor)
        self._tickets.append(weakref.ref(ticket))
        return ticket

    def save_count(self) -> int:
        return len(self._tickets)

    def saved(self) -> list[Ticket]:
        return list(self._alive().values())

    def _alive(self) -> dict[int, Ticket]:
        return {at: t for at, ref in enumerate(self._tickets) if (t := ref()) is not None}

    def _activations(self, others: set[int | None]) -> list[tuple[Ticket, Tensor]]:
        return [
            (ticket, ticket.tensor)
            for ticket in self._alive().values()
            if ticket.tensor is not None
            and not ticket.is_weight
            and internals.storage_id_of(ticket.tensor) not in others
        ]

    def saved_bytes(self, others: set[int | None]) -> int:
        """Count each storage once, and leave out ``others``."""
        tensors = (tensor for _, tensor in self._activations(others | {None}))
        return sum(
            {internals.storage_id_of(t): t.untyped_storage().nbytes() for t in tensors}.values()
        )

    def move_to_host(self, staying: set[int | None]) -> None:
        send_to_host([ticket for ticket, _ in self._activations(staying)])

    def drop(self, replay: Replay, reads: Reads) -> None:
        # One that was edited after it was saved stays, to fail in backward as in plain PyTorch.
        tickets = {at: t for at, t in self._alive().items() if not t.is_stale()}
        replay.commit(storages([tensor for _, tensor in self._activations(set())]), reads)

        def source(wanted: dict[int, Ticket]) -> None:
            before, _thread.replaying = _thread.replaying, True
            try:
                replay(wanted)
            finally:
                _thread.replaying = before

        Stock(tickets, source)
