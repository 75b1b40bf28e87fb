from overbrim.parallel.agreement import Kind, Message, Mood, Wish, decide, hopeless

BUSY = Mood(0)
GATHER, REDUCE = Wish(Kind.GATHER, 3), Wish(Kind.REDUCE, 5)
MEET, DISCARD = Wish(Kind.MEET), Wish(Kind.DISCARD)


def blocked(wish, call="", wishes=None):
    own = (wish,) if wish.kind in (Kind.GATHER, Kind.REDUCE) else ()
    return Message(BUSY, wishes or own, wish, call)


def test_message_survives_the_wire():
    message = Message(Mood.QUIET | Mood.CLEAN, (GATHER, REDUCE), GATHER, "the weights of é")
    assert Message.decode(message.encode()) == message
    assert len(Message(BUSY, (GATHER,) * 999, MEET, "x" * 999).encode()) == len(message.encode())


def test_shared_wishes_run_in_the_first_ranks_order():
    first, second = Message(BUSY, (GATHER, REDUCE)), Message(BUSY, (REDUCE, GATHER))
    assert decide([first, second]) == [GATHER, REDUCE]


def test_lone_wish_waits_for_busy_ranks_only():
    assert decide([blocked(GATHER), Message(BUSY)]) == []
    assert decide([blocked(GATHER), Message(Mood.QUIET)]) == [GATHER]
    assert decide([blocked(REDUCE), Message(Mood.QUIET)]) == []
    assert decide([blocked(REDUCE), Message(Mood.QUIET | Mood.AWAY)]) == [REDUCE]
    assert decide([blocked(REDUCE), blocked(GATHER)]) == [GATHER]


def test_meeting_drains_all_wishes_first():
    assert decide([blocked(MEET, "step", (REDUCE,)), blocked(MEET, "step")]) == [REDUCE]
    assert decide([blocked(MEET, "step")] * 2) == [MEET]


def test_discard_needs_every_rank_that_has_a_part_in_the_gradients():
    assert decide([blocked(DISCARD), Message(BUSY)]) == []
    assert decide([blocked(DISCARD), Message(Mood.CLEAN)]) == [DISCARD]


def test_different_calls_are_hopeless_but_a_slow_rank_is_not():
    messages = [blocked(MEET, "step"), blocked(MEET, "save")]
    assert decide(messages) == [] and hopeless(messages)
    assert not hopeless([blocked(MEET, "step"), Message(Mood.QUIET | Mood.AWAY)])
