from overbrim.engine.weights.usage_order import UsageOrder

# Three blocks of two chunks, each recomputed just before its backward.
FORWARD = [(chunk, False) for chunk in range(6)]
BACKWARD = [(chunk, True) for first in (4, 2, 0) for chunk in (first, first + 1, first)]


def misses(order, uses):
    missed = 0
    for chunk, backward in uses:
        missed += order.upcoming()[:1] != [chunk]
        order.use(chunk, backward)
    order.step()
    return missed


def test_first_guess_is_forward_then_reverse():
    assert misses(UsageOrder(range(6)), FORWARD + [(c, True) for c in reversed(range(6))]) == 0


def test_an_order_is_learnt_in_one_step_and_dropped_when_it_changes():
    order = UsageOrder(range(6))
    for uses in (FORWARD + BACKWARD, FORWARD[::-2] + BACKWARD[3:]):
        assert misses(order, uses) > 0
        assert misses(order, uses) <= 1
        assert misses(order, uses) == 0


def test_nothing_is_prefetched_past_the_step():
    order = UsageOrder(range(6))
    misses(order, FORWARD)
    for use in FORWARD:
        order.use(*use)
    assert order.upcoming() == []
