"""The plan of a call without gradients."""

import random

import pytest

from overbrim.planner.inference import Holding, InferencePlan, most_room_bytes, plan_inference

WITH_STATE = Holding(state_bytes=60, state_host_bytes=70, weight_bytes=10)
RESIDENT, STREAMED = Holding(weight_bytes=10), Holding(missing_bytes=10)
MIXED = [WITH_STATE, WITH_STATE, RESIDENT, STREAMED, STREAMED, STREAMED]
PLENTY, WINDOW = 10_000, 15


@pytest.mark.parametrize(
    ("spare", "host", "passes", "wanted"),
    [
        (30, PLENTY, 1, InferencePlan(kept=[3, 4, 5], keeps_dequantized=True)),
        (28, PLENTY, 1, InferencePlan(kept=[3])),
        (28, PLENTY, 100, InferencePlan([0], kept=[3, 4, 5], keeps_dequantized=True)),
        (30, PLENTY, 0, InferencePlan()),
        (-40, PLENTY, 1, InferencePlan([0])),
        (-60, 100, 100, InferencePlan([0], streamed=[0, 2])),
    ],
    ids=[
        "all weights fit",
        "one pass moves no state for weights",
        "many passes do",
        "a pending graph keeps nothing",
        "state goes before weights",
        "weights go when the host is full",
    ],
)
def test_what_moves(spare, host, passes, wanted):
    assert plan_inference(MIXED, spare, host, WINDOW, passes) == wanted


@pytest.mark.parametrize(("spare", "expands"), [(100, True), (99, False)])
def test_quantized_weights_stay_expanded_only_if_all_fit(spare, expands):
    holdings = [Holding(missing_bytes=10, dequantized_bytes=45), Holding(dequantized_bytes=45)]
    plan = plan_inference(holdings, spare, PLENTY, WINDOW, 100)
    assert (plan.keeps_dequantized, plan.kept) == (expands, [0, 1] if expands else [0])


def test_a_plan_keeps_to_both_budgets_whenever_one_can():
    draw = random.Random(0)
    for _ in range(500):
        holdings = draw.choices([WITH_STATE, RESIDENT, STREAMED], k=8)
        spare, host = draw.randint(-300, 100), draw.randint(0, 400)
        plan = plan_inference(holdings, spare, host, WINDOW, draw.choice([1, 100]))
        missing = sum(each.missing_bytes for each in holdings) - 10 * len(plan.kept)
        left = spare + 60 * len(plan.offloaded) + 10 * (len(plan.streamed) - len(plan.kept))
        left -= WINDOW * bool(missing or plan.streamed)
        assert 70 * len(plan.offloaded) <= host
        assert left >= 0 or spare + most_room_bytes(holdings, host) < WINDOW
