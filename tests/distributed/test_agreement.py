from overbrim.distributed.agreement import ChunkOp, Message, OpKind, Status, decide, is_deadlocked

BUSY = Status(0)
GATHER, REDUCE = ChunkOp(OpKind.GATHER, 3), ChunkOp(OpKind.REDUCE, 5)
BARRIER, DISCARD = ChunkOp(OpKind.BARRIER), ChunkOp(OpKind.DISCARD)


def blocked(op, call="", ops=None):
    own = (op,) if op.kind in (OpKind.GATHER, OpKind.REDUCE) else ()
    return Message(BUSY, ops or own, op, call)


def test_message_survives_the_wire():
    message = Message(Status.IDLE | Status.NO_GRADS, (GATHER, REDUCE), GATHER, "the weights of é")
    assert Message.decode(message.encode()) == message
    assert len(Message(BUSY, (GATHER,) * 999, BARRIER, "x" * 999).encode()) == len(message.encode())


def test_common_requests_run_in_the_first_ranks_order():
    first, second = Message(BUSY, (GATHER, REDUCE)), Message(BUSY, (REDUCE, GATHER))
    assert decide([first, second]) == [GATHER, REDUCE]


def test_one_ranks_request_waits_for_busy_ranks_only():
    assert decide([blocked(GATHER), Message(BUSY)]) == []
    assert decide([blocked(GATHER), Message(Status.IDLE)]) == [GATHER]
    assert decide([blocked(REDUCE), Message(Status.IDLE)]) == []
    assert decide([blocked(REDUCE), Message(Status.IDLE | Status.LONG_IDLE)]) == [REDUCE]
    assert decide([blocked(REDUCE), blocked(GATHER)]) == [GATHER]


def test_a_read_of_a_master_is_served_while_another_rank_streams_weights():
    master = ChunkOp(OpKind.MASTER, 2)
    assert decide([blocked(master), blocked(GATHER)]) == [master, GATHER]


def test_barrier_runs_pending_requests_first():
    assert decide([blocked(BARRIER, "step", (REDUCE,)), blocked(BARRIER, "step")]) == [REDUCE]
    assert decide([blocked(BARRIER, "step")] * 2) == [BARRIER]


def test_discard_needs_every_rank_that_has_a_part_in_the_gradients():
    assert decide([blocked(DISCARD), Message(BUSY)]) == []
    assert decide([blocked(DISCARD), Message(Status.NO_GRADS)]) == [DISCARD]


def test_different_calls_are_a_deadlock_but_a_slow_rank_is_not():
    messages = [blocked(BARRIER, "step"), blocked(BARRIER, "save")]
    assert decide(messages) == [] and is_deadlocked(messages)
    assert not is_deadlocked([blocked(BARRIER, "step"), Message(Status.IDLE | Status.LONG_IDLE)])
