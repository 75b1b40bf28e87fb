"""The engine's interface to the other ranks, and its trivial form for a single process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from overbrim.distributed.agreement import ChunkOp, OpKind
from overbrim.platform.devices import Event


@dataclass(eq=False)
class CommRequest:
    """A request for one collective.

    The work is ordered behind ``after``, and ``buffers`` are in use until ``event`` completes.
    ``call`` names what the user was doing, for error messages.
    """

    op: ChunkOp
    call: str
    buffers: list[Tensor] = field(default_factory=list)
    after: Event = field(default_factory=Event)
    event: Event | None = None  # set once the work is queued
    terms: int = 1  # how many micro-batches a gradient is the sum of


class ChunkTransfers(Protocol):
    """Queues the collectives. ``request`` is None where only other ranks asked for one."""

    lock: threading.RLock

    def gather(self, index: int, request: CommRequest | None) -> Event: ...
    def reduce(self, index: int, request: CommRequest | None) -> Event: ...
    def assemble_master(self, index: int, request: CommRequest | None) -> Event: ...
    def discard(self) -> None: ...


class Communicator:
    """Runs each request at once, on the calling thread, as there is no other rank to agree with.

    It has no state of its own. ``Coordinator`` is the subclass for several ranks.
    """

    def __init__(self, transfers: ChunkTransfers) -> None:
        self._transfers = transfers

    def post(self, request: CommRequest) -> CommRequest:
        """Submit a gather or a reduce, without waiting for other ranks."""
        request.event = self._run_collective(request.op, request)
        return request

    def wait(self, request: CommRequest) -> Event:
        """Block until the work is queued on a stream, and return the event of its end."""
        assert request.event is not None
        return request.event

    def discard(self) -> None:
        """Forget the accumulated gradients, and this rank's reduces that have not run."""
        self._transfers.discard()

    def claim_gradients(self) -> None:
        """Declare that this rank uses the accumulated gradients, so a discard must wait for it."""

    def expect_retry(self) -> None:
        """Declare that a forward failed here, so others may clear gradients that it never had."""

    def release_gradients(self) -> None:
        """Declare that a step has used them, so that clearing need not wait for this rank."""

    @contextmanager
    def barrier(self, call: str) -> Iterator[None]:
        """Run the block on every rank, with no request pending and the groups free to use."""
        yield

    def close(self, then: Callable[[], None]) -> None:
        """Ask for nothing more, and call ``then`` once no rank can. Safe in a finalizer."""
        then()

    def _run_collective(self, op: ChunkOp, request: CommRequest | None) -> Event:
        run = {
            OpKind.GATHER: self._transfers.gather,
            OpKind.REDUCE: self._transfers.reduce,
            OpKind.MASTER: self._transfers.assemble_master,
        }[op.kind]
        with self._transfers.lock:
            return run(op.chunk, request)
