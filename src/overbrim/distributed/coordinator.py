"""A thread on each rank that agrees with the others on the next collective, and runs it.

Because it is a thread, a rank keeps serving while its own program is elsewhere, such as in a
barrier. Its rounds are also the heartbeat that finds dead ranks.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from overbrim.distributed.agreement import ChunkOp, Message, OpKind, Status, decide, is_deadlocked
from overbrim.distributed.communicator import ChunkTransfers, CommRequest, Communicator
from overbrim.distributed.failure_messages import describe_break, describe_deadlock
from overbrim.distributed.group import CollectiveError
from overbrim.distributed.mesh import Mesh, name_ranks
from overbrim.errors import DiskError, RankFailure
from overbrim.platform.devices import Device, Event

_QUIET_SECONDS, _AWAY_SECONDS = 0.03, 3.0
_SHORTEST_PAUSE, _EXPECTANT_PAUSE, _LONGEST_PAUSE = 0.0005, 0.004, 0.05
_EXIT_SECONDS, _LINGER_SECONDS = 2.0, 60.0


class Coordinator(Communicator):
    def __init__(
        self, transfers: ChunkTransfers, mesh: Mesh, device: Device, *, needed_later: bool
    ) -> None:
        """``needed_later``: other ranks may want this rank's shards after its program ends."""
        super().__init__(transfers)
        self._mesh, self._device, self._needed_later = mesh, device, needed_later
        # Guards every field below. Reentrant, because a finalizer may run on any thread.
        self._changed = threading.Condition(threading.RLock())
        self._pending: list[CommRequest] = []
        self._awaited: CommRequest | None = None
        self._news = self._leaving = self._parked = False
        # After a step, the first rank to clear the gradients does so for all.
        self._clean, self._spent, self._discarded_early = True, False, False
        self._added_since_step = self._retrying = False
        self._asked_at = self._served_at = time.monotonic()
        self._ended_at = math.inf
        self._failure: tuple[str, BaseException | None] | None = None
        self._broken_by: str | None = None
        self._then: Callable[[], None] | None = None
        self._inside = False
        for group in mesh.groups:
            group.give_up = self._overdue_exit
        # Not a daemon: one killed inside gloo aborts the process. It watches the main thread.
        threading.Thread(target=self._serve, name="overbrim-coordinator").start()

    # --- The caller's side ---

    def post(self, request: CommRequest) -> CommRequest:
        with self._changed:
            self._pending.append(request)
            self._added_since_step |= request.op.kind is OpKind.REDUCE
            self._announce()
        return request

    def wait(self, request: CommRequest) -> Event:
        with self._changed:
            if request.event is None:
                assert not self._inside, "the coordinator is parked during a meeting"
                self._awaited = request
                self._announce()
                try:
                    while request.event is None:
                        self._raise_failure(request.call)
                        self._changed.wait(0.1)
                finally:
                    self._awaited = None
            return request.event

    def discard(self) -> None:
        with self._changed:
            if self._discarded_early and not self._added_since_step:
                self._discarded_early = False
            else:
                self._check_not_discarded()
                self.wait(
                    CommRequest(
                        ChunkOp(OpKind.DISCARD), "the first backward or step after zero_grad"
                    )
                )

    def claim_gradients(self) -> None:
        with self._changed:
            self._clean = self._spent = self._retrying = False
            self._check_not_discarded()

    def _check_not_discarded(self) -> None:
        if self._discarded_early:
            raise RankFailure(
                f"Rank {self._mesh.members[self._mesh.rank]} kept its gradients after the step, "
                "but another rank cleared them. They are shared, so call zero_grad on every rank "
                "or on none."
            )

    def expect_retry(self) -> None:
        with self._changed:
            self._retrying = True

    def release_gradients(self) -> None:
        with self._changed:
            self._clean, self._spent, self._added_since_step = True, True, False

    @contextmanager
    def barrier(self, call: str) -> Iterator[None]:
        if self._inside:
            yield
            return
        try:
            self.wait(CommRequest(ChunkOp(OpKind.BARRIER), call))
            self._inside = True
            yield
        except CollectiveError as error:
            self._broken_by = str(error)
        finally:
            with self._changed:
                self._inside = self._parked = False
                self._asked_at = time.monotonic()
                self._changed.notify_all()
        if self._broken_by is not None:
            self.wait(
                CommRequest(ChunkOp(OpKind.BARRIER), call)
            )  # Raises, once the thread knows who failed.

    def close(self, then: Callable[[], None]) -> None:
        with self._changed:
            self._leaving, self._then = True, then
            self._announce()
            stopped = self._failure is not None
        if stopped:
            then()

    def _announce(self) -> None:
        self._news, self._asked_at = True, time.monotonic()
        self._changed.notify_all()

    def _raise_failure(self, call: str) -> None:
        if self._failure is not None:
            reason, cause = self._failure
            if isinstance(cause, DiskError):
                raise DiskError(*cause.args) from cause
            me = self._mesh.members[self._mesh.rank]
            raise RankFailure(f"Rank {me} cannot complete {call}. {reason}") from cause

    # --- The thread's side ---

    def _serve(self) -> None:
        cause, failed = None, True
        try:
            self._device.bind_thread()
            reason = self._run_rounds()
            self._device.collective.record_event().synchronize()
            failed = False
        except CollectiveError as error:
            self._mesh.close(failed=True)
            exiting = self._ended_at < math.inf
            reason = "" if exiting else describe_break(self._mesh, str(error))
        except BaseException as error:
            reason, cause = f"Its transfer thread failed: {error!r}", error
        with self._changed:
            self._failure = reason, cause
            self._pending.clear()
            self._changed.notify_all()
            then = self._then
        self._mesh.close(failed=failed)
        if then is not None:
            then()

    def _run_rounds(self) -> str:
        """Return the reason to stop."""
        pause = _SHORTEST_PAUSE
        while True:
            mine = torch.frombuffer(bytearray(self._compose(pause).encode()), dtype=torch.uint8)
            rows = self._mesh.control.exchange(mine).numpy()
            messages = [Message.decode(row.tobytes()) for row in rows]
            if actions := decide(messages):
                for op in actions:
                    self._perform(op, messages[self._mesh.rank])
                pause, self._served_at = _SHORTEST_PAUSE, time.monotonic()
                continue
            if (reason := self._reason_to_stop(messages)) is not None:
                return reason
            expectant = any(m.ops or m.blocked_on for m in messages)
            pause = min(2 * pause, _EXPECTANT_PAUSE if expectant else _LONGEST_PAUSE)

    def _reason_to_stop(self, messages: Sequence[Message]) -> str | None:
        ranks = zip(self._mesh.members, messages, strict=True)
        if gone := [rank for rank, message in ranks if Status.GONE in message.status]:
            return f"It waited for {name_ranks(gone)}, whose program has ended or failed."
        if is_deadlocked(messages):
            return describe_deadlock(self._mesh, messages)
        if all(Status.LEAVING in message.status for message in messages):
            return "Every rank has dropped the model."
        return None

    def _blocked(self) -> CommRequest | None:
        return self._awaited if self._awaited and self._awaited.event is None else None

    def _compose(self, pause: float) -> Message:
        with self._changed:
            # A blocked rank waits inside the round, so the idle ranks set the pace.
            self._changed.wait_for(lambda: self._news or self._blocked(), pause)
            self._news = False
            blocked, idle = self._blocked(), time.monotonic() - self._asked_at
            timeout = self._mesh.timeout_seconds
            # A rank that is merely late must make each discard itself, or it would lose count.
            excused = self._clean and (self._spent or self._retrying)
            status = self._exit_status() | Status.CLEAN * excused
            status |= Status.QUIET * (idle > _QUIET_SECONDS)
            status |= Status.AWAY * (idle > min(_AWAY_SECONDS, timeout / 4))
            status |= Status.EXPIRED * (blocked is not None and idle > timeout)
            ops = [request.op for request in self._pending]
            if blocked is None:
                return Message(Status(status), tuple(ops))
            if blocked.op.kind is OpKind.DISCARD:  # These are about to be forgotten.
                ops = [op for op in ops if op.kind is not OpKind.REDUCE]
            return Message(Status(status), tuple(ops), blocked.op, blocked.call)

    def _exit_status(self) -> Status:
        if not self._program_ended():
            return Status.LEAVING if self._leaving else Status(0)
        unused = time.monotonic() - max(self._ended_at, self._served_at)
        crashed = hasattr(sys, "last_value")
        if (
            self._needed_later
            and not crashed
            and unused < min(self._mesh.timeout_seconds, _LINGER_SECONDS)
        ):
            return Status.LEAVING
        return Status.LEAVING | Status.GONE

    def _program_ended(self) -> bool:
        if self._ended_at == math.inf and not threading.main_thread().is_alive():
            self._ended_at = time.monotonic()
        return self._ended_at < math.inf

    def _overdue_exit(self) -> bool:
        """After a crash or Ctrl-C, a rank that hangs must not keep this one alive."""
        crashed = self._program_ended() and hasattr(sys, "last_value")
        return crashed and time.monotonic() - self._ended_at > _EXIT_SECONDS

    def _perform(self, op: ChunkOp, said: Message) -> None:
        if op.kind is OpKind.BARRIER:
            self._park()
        elif op.kind is OpKind.DISCARD:
            self._discard()
        else:
            self._transfer(op, asked=op in said.ops or op == said.blocked_on)

    def _discard(self) -> None:
        self._transfers.discard()
        with self._changed:
            spent, self._clean, self._spent = self._spent, True, False
            request = self._blocked()
            if request is None or request.op.kind is not OpKind.DISCARD:
                self._discarded_early |= spent
                return
            for forgotten in [t for t in self._pending if t.op.kind is OpKind.REDUCE]:
                self._grant(forgotten, Event())
            self._grant(request, Event())

    def _transfer(self, op: ChunkOp, *, asked: bool) -> None:
        # A ticket posted since the message waits its turn: the others decided without it.
        with self._changed:
            request = next((t for t in self._pending if asked and t.op == op), None)
        event = self._move(op, request)
        if request is not None:
            with self._changed:
                self._clean &= op.kind is not OpKind.REDUCE
                self._grant(request, event)

    def _grant(self, request: CommRequest, event: Event) -> None:
        request.event = event
        if request in self._pending:
            self._pending.remove(request)
        if request is self._awaited:
            self._asked_at = time.monotonic()
            self._changed.notify_all()

    def _park(self) -> None:
        with self._changed:
            request = self._blocked()
            if request is None or request.op.kind is not OpKind.BARRIER:
                raise CollectiveError("this rank was interrupted as a collective call began")
            self._grant(request, Event())
            self._parked = True
            while self._parked and not self._program_ended():
                self._changed.wait(0.1)
        if self._broken_by is not None:
            raise CollectiveError(self._broken_by)
