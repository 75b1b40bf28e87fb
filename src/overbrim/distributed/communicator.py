"""What the engine asks of the other ranks, and its trivial form for a single process."""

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
    """A request. Its buffers travel with it, and are in use until ``mark`` is reached."""

    op: ChunkOp
    call: str
    buffers: list[Tensor] = field(default_factory=list)
    after: Event = field(default_factory=Event)
    event: Event | None = None  # set once the work is queued


class ChunkTransfers(Protocol):
    """Does the work. ``ticket`` is None where this rank only serves the others."""

    lock: threading.RLock

    def gather(self, index: int, request: CommRequest | None) -> Event: ...
    def reduce(self, index: int, request: CommRequest | None) -> Event: ...
    def discard(self) -> None: ...


class Communicator:
    """With no other ranks, every request is granted at once."""

    def __init__(self, transfers: ChunkTransfers) -> None:
        self._transfers = transfers

    def post(self, request: CommRequest) -> CommRequest:
        request.event = self._move(request.op, request)
        return request

    def wait(self, request: CommRequest) -> Event:
        """Block until the work is queued."""
        assert request.event is not None
        return request.event

    def discard(self) -> None:
        """Forget the accumulated gradients, and this rank's reduces that have not run."""
        self._transfers.discard()

    def claim_gradients(self) -> None:
        """Declare that the accumulated gradients are now this rank's concern too."""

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

    def _move(self, op: ChunkOp, request: CommRequest | None) -> Event:
        move = self._transfers.gather if op.kind is OpKind.GATHER else self._transfers.reduce
        with self._transfers.lock:
            return move(op.chunk, request)
