from dataclasses import replace

import pytest

from overbrim.errors import DoesNotFit
from overbrim.placement import Tier
from overbrim.planner.request import ChunkCost, Request
from overbrim.planner.search import find_plan, make_plan
from tests.planner.requests import GIB, MIB, assert_obeys, bytes_by_tier, random_request

REQUESTS = [random_request(seed) for seed in range(400)]
TEN = Request(
    chunks=[ChunkCost(10 * MIB, 10 * MIB, 60 * MIB)] * 10,
    together_bytes=10 * MIB,
    device_bytes=GIB,
    host_bytes=GIB,
)


def test_plans_keep_to_the_budgets_and_the_choices():
    planned = [(request, plan) for request in REQUESTS if (plan := find_plan(request))]
    assert 100 < len(planned) < len(REQUESTS)
    for request, plan in planned:
        assert (plan.device_bytes, plan.host_bytes) == bytes_by_tier(request, plan)
        assert plan.device_bytes <= request.device_bytes
        assert plan.host_bytes <= request.host_bytes
        assert_obeys(request, plan)


@pytest.mark.parametrize("field", ["device_bytes", "host_bytes"])
def test_more_memory_never_stops_a_fit(field):
    for request in REQUESTS[:100]:
        sizes = (getattr(request, field) * tenths // 10 for tenths in range(1, 25))
        fits = [find_plan(replace(request, **{field: size})) is not None for size in sizes]
        assert fits == sorted(fits)


def test_what_fits_on_the_device_needs_no_buffers_and_no_host():
    plan = make_plan(replace(TEN, device_bytes=700 * MIB, host_bytes=0))
    assert plan.device_bytes == 700 * MIB
    assert {(each.tier, each.resident) for each in plan.placements} == {(Tier.DEVICE, True)}


def on_device(plan):
    return {index for index, each in enumerate(plan.placements) if each.tier is Tier.DEVICE}


def test_host_state_is_spread_over_the_model_and_more_room_moves_nothing_back():
    hundred, earlier = replace(TEN, chunks=TEN.chunks * 10, host_bytes=8 * GIB), set()
    for gib in range(2, 7):
        chosen = on_device(make_plan(replace(hundred, device_bytes=gib * GIB)))
        for start in range(0, 100, 20):
            assert abs(len(chosen & set(range(start, start + 20))) - len(chosen) / 5) < 2
        assert 0 in chosen and chosen > earlier
        earlier = chosen


def test_outsized_chunks_get_the_device_first_and_then_need_no_buffers():
    table = ChunkCost(100 * MIB, 100 * MIB, 600 * MIB)
    request = replace(
        TEN, chunks=[table, *TEN.chunks, table], together_bytes=100 * MIB, device_bytes=1800 * MIB
    )
    plan = make_plan(request)
    assert {0, 11} < on_device(plan) and len(on_device(plan)) == 6
    assert plan.transit_bytes == (2 + 4) * 10 * MIB


def test_a_refusal_gives_need_and_budget_for_each_tier():
    with pytest.raises(DoesNotFit) as refusal:
        make_plan(replace(TEN, state="host", weights="resident", host_bytes=500 * MIB))
    for words in ("has 1.00 GiB", "needs 700.00 MiB on the host and has 500.00 MiB"):
        assert words in str(refusal.value)
    for change in ("host_memory to '700.0MiB'", "use 2 ranks", "leave state='auto'"):
        assert change in str(refusal.value)
    assert "device_memory" not in str(refusal.value)
    assert "weights=" not in str(refusal.value)


def test_the_window_holds_the_next_compiled_block_if_there_is_room():
    sizes = {"together_bytes": 70 * MIB, "block_bytes": 70 * MIB}
    request = replace(TEN, **sizes, state="host", weights="streamed")
    assert make_plan(request).window_bytes == 140 * MIB
    tight = replace(request, device_bytes=180 * MIB)
    plan = make_plan(tight)
    assert plan.window_bytes == 120 * MIB
    assert plan.device_bytes == bytes_by_tier(tight, plan)[0] == 180 * MIB


def test_a_compiled_blocks_gradients_and_their_sums_fit_in_transit():
    request = replace(TEN, block_grad_bytes=50 * MIB, accumulates=True, state="host")
    assert make_plan(request).transit_bytes == 2 * 50 * MIB
    assert make_plan(replace(request, device_bytes=180 * MIB)).transit_bytes == 80 * MIB
    # No sum comes up from the host in these.
    for change in ({"accumulates": False}, {"sums_on_device": True}):
        assert make_plan(replace(request, **change)).transit_bytes == (2 + 4) * 10 * MIB


def test_a_full_host_gives_up_the_room_for_a_block_before_all_overlap():
    request = replace(TEN, block_grad_bytes=70 * MIB, accumulates=True, device_bytes=360 * MIB)
    wide = make_plan(request)
    assert wide.transit_bytes == 140 * MIB
    narrow = make_plan(replace(request, host_bytes=wide.host_bytes - 1))
    assert narrow.transit_bytes == (2 + 4) * 10 * MIB
