"""A thread on each rank that agrees with the others on the next collective, and runs it.

Ranks may need different chunks, so none can assume an order of collectives. Because it is a
thread, a rank keeps serving its shards while its own program is elsewhere, such as in
``dist.barrier``. Its rounds are also the heartbeat that finds dead ranks.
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
from overbrim.platform import signals
from overbrim.platform.devices import Device, Event

_IDLE_SECONDS, _LONG_IDLE_SECONDS = 0.03, 3.0
_MIN_PAUSE_SECONDS, _PENDING_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.0005, 0.004, 0.05
_STREAM_POLL_SECONDS = 0.0002
_EXIT_SECONDS, _LINGER_SECONDS = 2.0, 60.0


class Coordinator(Communicator):
    """The communicator for several ranks.

    In each round, the coordinator thread all-gathers one ``Message`` from every rank on
    ``mesh.control``, and runs the collectives that ``agreement.decide`` picks from them.

    Threads. The training thread, or autograd's during backward, posts requests and waits for one
    at a time. ``close`` may come from a finalizer on any thread. Only the coordinator thread uses
    ``mesh.control``, completes requests and queues gathers and reduces, which run on the device's
    side streams. It also owns the mesh's other groups, except inside ``barrier``: there it is
    paused, and the caller may use them. ``_changed`` protects the shared fields, and is not held
    during a collective.

    A collective never waits for a rank's compute stream, which may be behind a collective of the
    program's own that waits for the others. So a request is announced only once the stream has
    reached its ``after``. Until then this rank serves the others as an idle one does.

    Between rounds, all ranks have queued the same collectives in the same order. ``_pending``
    holds the gathers and reduces that have no event yet, oldest first. Once ``_failure`` is set,
    no round follows, and every wait for an incomplete request raises it.
    """

    def __init__(self, transfers: ChunkTransfers, mesh: Mesh, device: Device) -> None:
        super().__init__(transfers)
        self._mesh, self._device = mesh, device
        # The lock for the fields below. Reentrant, because a finalizer may run on any thread.
        self._changed = threading.Condition(threading.RLock())
        self._pending: list[CommRequest] = []
        self._awaited: CommRequest | None = None
        self._behind = False  # the compute stream has yet to reach some request
        self._has_update = self._closing = self._paused = False
        # After a step, the first rank to clear the gradients does so for all.
        self._no_grads, self._grads_stepped, self._discarded_early = True, False, False
        self._added_since_step = self._retrying = False
        self._requested_at = self._served_at = time.monotonic()
        self._ended_at = math.inf
        self._announced: set[CommRequest] = set()
        # When a peer first blocked since this rank last made progress; inf if none has.
        self._wanted_since = math.inf
        self._failure: tuple[str, BaseException | None] | None = None
        self._barrier_error: str | None = None
        self._on_closed: Callable[[], None] | None = None
        self._in_barrier = False
        for group in mesh.groups:
            group.give_up = self._overdue_exit
        # Not a daemon: one killed inside gloo aborts the process. It watches the main thread.
        threading.Thread(target=self._serve, name="overbrim-coordinator").start()

    # --- Called by the training and autograd threads ---

    def post(self, request: CommRequest) -> CommRequest:
        with self._changed:
            self._pending.append(request)
            self._added_since_step |= request.op.kind is OpKind.REDUCE
            self._notify()
        return request

    def wait(self, request: CommRequest) -> Event:
        with self._changed:
            if request.event is None:
                assert not self._in_barrier, "the coordinator is paused inside a barrier"
                self._awaited, started = request, time.monotonic()
                self._notify()
                try:
                    while request.event is None:
                        self._raise_failure(request.call)
                        self._changed.wait(0.1)
                        signals.deliver_if_stuck(started)
                finally:
                    self._awaited = None
            return request.event

    def discard(self) -> None:
        with self._changed:
            if self._discarded_early and not self._added_since_step:
                self._discarded_early = False
            else:
                self._check_not_discarded()
                call = "the first backward or step after zero_grad"
                self.wait(CommRequest(ChunkOp(OpKind.DISCARD), call))

    def claim_gradients(self) -> None:
        with self._changed:
            self._no_grads = self._grads_stepped = self._retrying = False
            self._check_not_discarded()

    def _check_not_discarded(self) -> None:
        if self._discarded_early:
            raise RankFailure(
                f"Rank {self._mesh.global_rank} kept its gradients after the step, but another "
                "rank cleared them. They are shared, so call zero_grad on every rank or on none."
            )

    def expect_retry(self) -> None:
        with self._changed:
            self._retrying = True

    def release_gradients(self) -> None:
        with self._changed:
            self._no_grads, self._grads_stepped, self._added_since_step = True, True, False

    @contextmanager
    def barrier(self, call: str) -> Iterator[None]:
        if self._in_barrier:
            yield
            return
        try:
            after = self._device.record_event()
            self.wait(CommRequest(ChunkOp(OpKind.BARRIER), call, after=after))
            self._in_barrier = True
            yield
        except CollectiveError as error:
            self._barrier_error = str(error)
        finally:
            with self._changed:
                self._in_barrier = self._paused = False
                self._requested_at = time.monotonic()
                self._changed.notify_all()
        if self._barrier_error is not None:
            # Raises, once the thread knows who failed.
            self.wait(CommRequest(ChunkOp(OpKind.BARRIER), call))

    def close(self, then: Callable[[], None]) -> None:
        with self._changed:
            self._closing, self._on_closed = True, then
            self._notify()
            stopped = self._failure is not None
        if stopped:
            then()

    def _notify(self) -> None:
        self._has_update, self._requested_at, self._wanted_since = True, time.monotonic(), math.inf
        self._changed.notify_all()

    def _raise_failure(self, call: str) -> None:
        if self._failure is not None:
            reason, cause = self._failure
            if isinstance(cause, DiskError):
                raise DiskError(*cause.args) from cause
            me = self._mesh.global_rank
            raise RankFailure(f"Rank {me} cannot complete {call}. {reason}") from cause

    # --- Run by the coordinator thread ---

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
            then = self._on_closed
        self._mesh.close(failed=failed)
        if then is not None:
            then()

    def _run_rounds(self) -> str:
        """Run rounds until the ranks must stop, and return why."""
        pause = _MIN_PAUSE_SECONDS
        while True:
            mine = bytearray(self._next_message(pause).encode())
            rows = self._mesh.control.exchange(torch.frombuffer(mine, dtype=torch.uint8)).numpy()
            messages = [Message.decode(row.tobytes()) for row in rows]
            if actions := decide(messages):
                for op in actions:
                    self._perform(op, messages[self._mesh.rank])
                pause, self._served_at = _MIN_PAUSE_SECONDS, time.monotonic()
                continue
            if (reason := self._reason_to_stop(messages)) is not None:
                return reason
            if any(message.blocked_on for message in messages):
                with self._changed:
                    self._wanted_since = min(self._wanted_since, time.monotonic())
            any_pending = any(m.ops or m.blocked_on for m in messages)
            pause = min(2 * pause, _PENDING_PAUSE_SECONDS if any_pending else _MAX_PAUSE_SECONDS)

    def _reason_to_stop(self, messages: Sequence[Message]) -> str | None:
        ranks = zip(self._mesh.members, messages, strict=True)
        if gone := [rank for rank, message in ranks if Status.EXITED in message.status]:
            return f"It waited for {name_ranks(gone)}, whose program has ended or failed."
        if is_deadlocked(messages):
            return describe_deadlock(self._mesh, messages)
        if all(Status.CLOSING in message.status for message in messages):
            return "Every rank has dropped the model."
        return None

    def _blocked(self) -> CommRequest | None:
        return self._awaited if self._awaited and self._awaited.event is None else None

    def _announce(self) -> bool:
        """Note the requests that the compute stream has reached. Return whether any is new."""
        waiting = [*self._pending, *filter(None, [self._blocked()])]
        reached = {r for r in waiting if r in self._announced or r.after.query()}
        news, self._announced = bool(reached - self._announced), reached
        self._behind = len(reached) < len(set(waiting))
        if news:
            self._requested_at, self._wanted_since = time.monotonic(), math.inf
        return news

    def _wait_for_news(self, pause: float) -> None:
        """A blocked rank waits inside the round, so the idle ranks set the pace."""
        deadline = time.monotonic() + pause
        while not (self._announce() or self._has_update or self._blocked() in self._announced):
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._changed.wait(min(left, _STREAM_POLL_SECONDS) if self._behind else left)
        self._has_update = False

    def _next_message(self, pause: float) -> Message:
        with self._changed:
            self._wait_for_news(pause)
            now, timeout = time.monotonic(), self._mesh.timeout_seconds
            blocked, idle = self._blocked(), now - self._requested_at
            timed_out = blocked is not None and idle > timeout
            call = blocked.call if blocked else ""
            if blocked is not None and blocked not in self._announced:
                timed_out &= now - self._served_at > timeout
                blocked = None
            if self._behind:  # Its kernels may be about to end, however long ago it last asked.
                idle = min(idle, now - self._wanted_since)
            # A rank that is merely late must make each discard itself, or it would lose count.
            may_skip_discard = self._no_grads and (self._grads_stepped or self._retrying)
            flags = {
                Status.NO_GRADS: may_skip_discard,
                Status.IDLE: idle > _IDLE_SECONDS,
                Status.LONG_IDLE: idle > min(_LONG_IDLE_SECONDS, timeout / 4),
                Status.TIMED_OUT: timed_out,
            }
            status = self._exit_status() | sum(flag for flag, is_set in flags.items() if is_set)
            ops = [request.op for request in self._pending if request in self._announced]
            if blocked is None:
                return Message(Status(status), tuple(ops), call=call)
            if blocked.op.kind is OpKind.DISCARD:  # These are about to be dropped.
                ops = [op for op in ops if op.kind is not OpKind.REDUCE]
            return Message(Status(status), tuple(ops), blocked.op, blocked.call)

    def _exit_status(self) -> Status:
        """After the program ends, keep serving shards for as long as other ranks may need them."""
        if not self._program_ended():
            return Status.CLOSING if self._closing else Status(0)
        unused = time.monotonic() - max(self._ended_at, self._served_at)
        crashed = hasattr(sys, "last_value")
        if not crashed and unused < min(self._mesh.timeout_seconds, _LINGER_SECONDS):
            return Status.CLOSING
        return Status.CLOSING | Status.EXITED

    def _program_ended(self) -> bool:
        if self._ended_at == math.inf and not threading.main_thread().is_alive():
            self._ended_at = time.monotonic()
        return self._ended_at < math.inf

    def _overdue_exit(self) -> bool:
        """After a crash or Ctrl-C, a rank that hangs must not keep this one alive."""
        crashed = self._program_ended() and hasattr(sys, "last_value")
        return crashed and time.monotonic() - self._ended_at > _EXIT_SECONDS

    def _perform(self, op: ChunkOp, sent: Message) -> None:
        if op.kind is OpKind.BARRIER:
            self._pause_for_barrier()
        elif op.kind is OpKind.DISCARD:
            self._discard()
        else:
            self._transfer(op, requested=op in sent.ops or op == sent.blocked_on)

    def _discard(self) -> None:
        self._transfers.discard()
        with self._changed:
            stepped, self._no_grads, self._grads_stepped = self._grads_stepped, True, False
            request = self._blocked()
            if request is None or request.op.kind is not OpKind.DISCARD:
                self._discarded_early |= stepped
                return
            for dropped in [r for r in self._pending if r.op.kind is OpKind.REDUCE]:
                self._complete(dropped, Event())
            self._complete(request, Event())

    def _transfer(self, op: ChunkOp, *, requested: bool) -> None:
        # A request posted since the message waits its turn: the others decided without it.
        with self._changed:
            mine = (r for r in self._pending if r.op == op and r in self._announced)
            request = next(mine, None) if requested else None
        event = self._run_collective(op, request)
        if request is not None:
            with self._changed:
                self._no_grads &= op.kind is not OpKind.REDUCE
                self._complete(request, event)

    def _complete(self, request: CommRequest, event: Event) -> None:
        request.event = event
        self._announced.discard(request)
        self._wanted_since = math.inf
        if request in self._pending:
            self._pending.remove(request)
        if request is self._awaited:
            self._requested_at = time.monotonic()
            self._changed.notify_all()

    def _pause_for_barrier(self) -> None:
        """Let the caller into its barrier block, and leave it the groups until that ends."""
        with self._changed:
            request = self._blocked()
            if request is None or request.op.kind is not OpKind.BARRIER:
                raise CollectiveError("this rank was interrupted as a collective call began")
            self._complete(request, Event())
            self._paused = True
            while self._paused and not self._program_ended():
                self._changed.wait(0.1)
        if self._barrier_error is not None:
            raise CollectiveError(self._barrier_error)
