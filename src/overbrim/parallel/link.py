"""What the engine asks of the other ranks, and its trivial form for a single process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from overbrim.parallel.agreement import Kind, Wish
from overbrim.platform.devices import Mark


@dataclass(eq=False)
class Ticket:
    """A request. Its buffers travel with it, and are in use until ``mark`` is reached."""

    wish: Wish
    call: str
    buffers: list[Tensor] = field(default_factory=list)
    after: Mark = field(default_factory=Mark)
    mark: Mark | None = None  # set once the work is queued


class Mover(Protocol):
    """Does the work. ``ticket`` is None where this rank only serves the others."""

    lock: threading.RLock

    def gather(self, index: int, ticket: Ticket | None) -> Mark: ...
    def reduce(self, index: int, ticket: Ticket | None) -> Mark: ...
    def discard(self) -> None: ...


class Link:
    """With no other ranks, every request is granted at once."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover

    def post(self, ticket: Ticket) -> Ticket:
        ticket.mark = self._move(ticket.wish, ticket)
        return ticket

    def wait(self, ticket: Ticket) -> Mark:
        """Block until the work is queued."""
        assert ticket.mark is not None
        return ticket.mark

    def discard(self) -> None:
        """Forget the accumulated gradients, and this rank's reduces that have not run."""
        self._mover.discard()

    def claim_gradients(self) -> None:
        """Declare that the accumulated gradients are now this rank's concern too."""

    def expect_retry(self) -> None:
        """Declare that a forward failed here, so others may clear gradients that it never had."""

    def release_gradients(self) -> None:
        """Declare that a step has used them, so that clearing need not wait for this rank."""

    @contextmanager
    def meeting(self, call: str) -> Iterator[None]:
        """Run the block on every rank, with no request pending and the groups free to use."""
        yield

    def close(self, then: Callable[[], None]) -> None:
        """Ask for nothing more, and call ``then`` once no rank can. Safe in a finalizer."""
        then()

    def _move(self, wish: Wish, ticket: Ticket | None) -> Mark:
        move = self._mover.gather if wish.kind is Kind.GATHER else self._mover.reduce
        with self._mover.lock:
            return move(wish.chunk, ticket)
