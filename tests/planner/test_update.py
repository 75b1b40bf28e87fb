"""The shares of the host's update, and the waits that the planner counts."""

import random
from dataclasses import replace

import pytest

from overbrim.planner.activation_profile import Mode, kept_bytes
from overbrim.planner.rates import BUSY_HOST_SHARE, Rates, corrected
from overbrim.planner.request import ChunkCost
from overbrim.planner.step import plan_step
from overbrim.planner.timing import plan_deferral, step_seconds
from overbrim.planner.update import Deferral, HostWork, Shares, deferral_for, share_out
from tests.planner.test_step import PROFILE, RATES, billions

WORK = HostWork(
    seconds=1.0,
    state_bytes=48e9,
    weight_bytes=8e9,
    link_bytes_per_second=36e9,
    write_back_bytes_per_second=0,
    may_split=True,
    enough_seconds=0.2,
    slack_seconds=10,
    prefetch_bytes=0,
)


def test_nothing_is_deferred_that_forward_hides_or_that_backward_could_not():
    assert deferral_for(WORK._replace(enough_seconds=1.0)) == Deferral()
    assert deferral_for(WORK._replace(slack_seconds=0)) == Deferral()
    assert share_out(WORK._replace(enough_seconds=0.9)) == pytest.approx(Shares(uploaded=0.1))


def test_the_host_and_pcie_finish_together():
    shares = share_out(WORK)
    assert shares.early == pytest.approx((8 + 48 * shares.uploaded) / 36, abs=0.01)
    assert shares.split == pytest.approx(1 - shares.uploaded, abs=0.01)


def test_any_work_keeps_to_its_limits():
    draw = random.Random(0)
    for _ in range(500):
        work = HostWork(*(value * draw.choice([0.1, 0.5, 1, 3]) for value in WORK))._replace(
            link_bytes_per_second=draw.choice([0, 6e9, 36e9]),
            write_back_bytes_per_second=draw.choice([0, 4e9]),
            may_split=draw.random() < 0.5,
            slack_seconds=draw.uniform(0, 2),
            prefetch_bytes=draw.choice([0, 10e9]),
        )
        shares = share_out(work)
        assert min(shares) >= -1e-6 and sum(shares) <= 1 + 1e-6
        assert shares.deferred * work.seconds <= work.slack_seconds + 1e-6
        assert shares.prefetched * work.state_bytes <= work.prefetch_bytes + 1
        assert work.may_split or shares.split < 1e-6
        assert work.link_bytes_per_second or not (shares.uploaded or shares.written_back)


def deferral(request, profile, rates=RATES, activations="keep"):
    step = plan_step(request, profile, rates, activations)
    return plan_deferral(request, step.plan, profile, step.modes, rates)


def test_state_is_prefetched_only_into_the_memory_of_kept_blocks():
    request, profile = billions(5, 48, weights="resident"), replace(PROFILE, micro_batches=4)
    assert 0 < deferral(request, profile).prefetch_bytes <= kept_bytes(profile, [Mode.KEEP] * 16)
    assert not deferral(request, profile, activations="recompute").prefetch_bytes
    assert not deferral(request, PROFILE).prefetch_bytes


def test_only_a_host_with_few_cores_has_state_written_back():
    assert not deferral(billions(5, 48), PROFILE).written_back
    assert deferral(billions(5, 48), PROFILE, Rates(host_update_bytes_per_second=20e9)).written_back


def test_several_ranks_only_split():
    found = deferral(billions(12, 48, ranks=2, shards=2), PROFILE)
    assert found.split and found == Deferral(split=found.split)


def test_too_few_buffers_for_a_blocks_gradients_cost_time():
    request = billions(5, 48, block_grad_bytes=625_000_000, weights="resident")
    step = plan_step(request, PROFILE, RATES, "keep")
    narrow, wide, wider = (
        step_seconds(request, replace(step.plan, transit_bytes=nbytes), PROFILE, step.modes, RATES)
        for nbytes in (1e8, 7e8, 9e8)
    )
    assert narrow > 1.02 * wide and wide == wider


def test_a_tiny_update_on_the_host_slows_no_stream_of_frozen_weights():
    chunks = [*[ChunkCost(10**9, 0, 0)] * 60, ChunkCost(1000, 1000, 6000)]
    request = replace(billions(1, 24, weights="streamed"), chunks=chunks, together_bytes=10**9)
    on_host, on_device = (
        plan_step(replace(request, state=state), PROFILE, RATES, "offload").step_seconds
        for state in ("host", "device")
    )
    assert on_host == pytest.approx(on_device, rel=0.005)


def test_rates_follow_the_median_of_several_steps_that_are_far_off():
    usual = BUSY_HOST_SHARE * RATES.host_update_bytes_per_second
    assert corrected(RATES, [usual / 9] * 2, [], 1.3) == RATES
    assert corrected(RATES, [usual / 9, usual, usual * 1.2], [40e9] * 3, 1.3) == RATES
    slow = corrected(RATES, [usual / 2] * 3, [RATES.link_bytes_per_second / 4] * 3, 1.3)
    assert slow.host_update_bytes_per_second == RATES.host_update_bytes_per_second / 2
    assert slow.duplex_bytes_per_second < slow.link_bytes_per_second == 41e9 / 4
    assert corrected(RATES, [], [9e9, 55e9], 1.3) == replace(RATES, link_bytes_per_second=55e9)
