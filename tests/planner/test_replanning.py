"""When to replan, as a function of plain data."""

from dataclasses import replace

import pytest

from overbrim.planner.activation_profile import Block, Mode, Profile
from overbrim.planner.replanning import (
    Basis,
    Forward,
    History,
    Report,
    Step,
    Trace,
    Vote,
    cautious_mode,
    decide_forward,
    decide_step,
    heavier,
    planned_mode,
    review,
    still_serves,
    tally,
)

# Under these modes the peak is 1,500 bytes.
PROFILE = Profile(base_bytes=1000, blocks=(Block(500, 100, 1.0),) * 2)
PLANNED = Basis(profile=PROFILE, indices=(0, 1), size=100, modes={0: Mode.RECOMPUTE, 1: Mode.KEEP})
TRACE = Trace(100, PROFILE, (0, 1))
LONG = Profile(base_bytes=9000, blocks=(Block(900, 300, 3.0),) * 3)
CALM = Step(size=100, micro_batches=1, peak_bytes=1500, spare_bytes=500, traced_size=100)


def forward(size, **facts):
    return Forward(size=size, device_bytes=10_000, free_bytes=2000, **facts)


def trace(size, base_bytes, micro_batches=1):
    return Trace(size, replace(PROFILE, base_bytes=base_bytes, micro_batches=micro_batches), (0, 1))


@pytest.mark.parametrize("size", [1, 100, 130])
def test_a_batch_that_has_room_keeps_the_plan(size):
    assert decide_forward(PLANNED, forward(size)) is None


def test_a_batch_that_outgrows_the_room_is_planned_with_headroom():
    profile, basis = decide_forward(PLANNED, forward(200))
    assert profile.base_bytes == 2200 and profile.blocks[0].saved_bytes == 1100
    assert (basis.profile, basis.size, basis.guessed) == (profile, 220, True)


def test_growth_moves_nothing_while_a_backward_is_pending():
    assert decide_forward(PLANNED, forward(200, graph_pending=True)) is None


@pytest.mark.parametrize("before", [PLANNED, Basis()], ids=["planned", "first step"])
def test_running_out_of_memory_asks_for_more_than_was_free(before):
    profile, basis = decide_forward(before, forward(100, failed=TRACE, graph_pending=True))
    assert profile == replace(PROFILE, base_bytes=3000)
    assert (basis.indices, basis.size, basis.guessed) == ((0, 1), 100, False)


def test_a_first_batch_gets_room_but_no_modes():
    assert decide_forward(Basis(), forward(100, estimated_bytes=2000)) is None
    for estimated_bytes, reserved_bytes in (2001, 2001), (99_000, 10_000):
        proposal = decide_forward(Basis(), forward(100, estimated_bytes=estimated_bytes))
        assert proposal == (Profile(base_bytes=reserved_bytes), Basis())


@pytest.mark.parametrize(
    ("before", "size", "tiled"), [(Basis(), 50, False), (PLANNED, 201, False), (PLANNED, 150, True)]
)
def test_a_long_batch_is_planned_from_its_shape_unless_a_like_one_was_traced(before, size, tiled):
    profile, basis = decide_forward(before, forward(size, long=LONG, tiled=tiled))
    assert profile == LONG and basis.guessed and basis.from_shape
    assert (basis.indices, basis.size, basis.tiled) == ((0, 1, 2), size, tiled)
    assert decide_forward(PLANNED, forward(200, long=LONG)) == decide_forward(PLANNED, forward(200))


def test_the_first_step_keeps_then_recomputes_then_offloads():
    modes = [cautious_mode(held, 100, 1000, 0, 0) for held in (250, 251, 500, 501)]
    assert modes == [Mode.KEEP, Mode.RECOMPUTE, Mode.RECOMPUTE, Mode.OFFLOAD]
    assert cautious_mode(50, 100, 1000, estimated_bytes=900, floor_bytes=0) is Mode.RECOMPUTE
    assert cautious_mode(300, 100, 1000, estimated_bytes=900, floor_bytes=800) is Mode.OFFLOAD


def test_planned_modes_give_way_to_a_far_smaller_batch_and_to_low_memory():
    assert [planned_mode(PLANNED, index, 100, 200, 2000) for index in (0, 1)] == [
        Mode.RECOMPUTE,
        Mode.KEEP,
    ]
    assert planned_mode(PLANNED, 0, size=25, kept_bytes=200, free_bytes=2000) is Mode.KEEP
    assert planned_mode(PLANNED, 1, size=100, kept_bytes=1201, free_bytes=2000) is Mode.RECOMPUTE


def votes(steps, history=None):
    history, found = history or History(micro_batches=1), []
    for step in steps:
        history, vote = review(PLANNED, history, step)
        found.append(vote)
    return found


def test_a_rank_calls_for_a_plan_without_a_tested_one_or_when_memory_is_tight():
    assert votes([CALM]) == [Vote()]
    assert votes([CALM._replace(spare_bytes=29)]) == [Vote(outdated=True)]
    for basis in Basis(), replace(PLANNED, guessed=True):
        assert review(basis, History(), CALM)[1] == Vote(untested=True)


def test_a_new_number_of_micro_batches_counts_the_second_time():
    steps = [CALM._replace(micro_batches=count) for count in (3, 1, 3, 0, 3)]
    assert [vote.outdated for vote in votes(steps)] == [False, False, False, False, True]


def test_batches_must_stay_small_for_as_long_as_the_patience():
    small = CALM._replace(size=50)
    assert [vote.shrunk for vote in votes([small] * 4)] == [False, False, False, True]
    assert not any(vote.shrunk for vote in votes([small] * 3 + [CALM] + [small] * 3))
    assert not any(vote.shrunk for vote in votes([small] * 7, History(patience=8)))


def test_one_rank_can_call_for_room_but_only_all_can_give_it_up():
    assert tally([Vote(outdated=True), Vote(shrunk=True)]) == Vote(outdated=True)
    assert tally([Vote(shrunk=True)] * 2) == Vote(shrunk=True)


def test_a_plan_serves_a_trace_that_fits_and_is_not_far_smaller():
    served = [still_serves(PLANNED, trace(100, base), 2000) for base in (800, 801, 1460, 1470)]
    assert served == [False, True, True, False]
    assert not still_serves(replace(PLANNED, from_shape=True), TRACE, 2000)
    assert not still_serves(PLANNED, TRACE._replace(indices=(0, 2)), 2000)


def test_small_batches_do_not_displace_the_heaviest_trace():
    assert heavier(TRACE, trace(10, 100, micro_batches=4)) == trace(100, 1000, micro_batches=4)
    for new in trace(100, 900), trace(10, 1001):
        assert heavier(TRACE, new) == heavier(None, new) == new


def test_all_ranks_plan_for_the_heaviest_trace_and_the_least_memory():
    heavy, light = Report(trace(50, 3000), 9000, True), Report(TRACE, 8000, True)
    assert decide_step([heavy, light]) is None
    reports = [heavy, light._replace(content=False)]
    assert decide_step(reports) == decide_step(reports[::-1]) == (heavy.trace, 8000)
