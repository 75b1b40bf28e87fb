import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from overbrim.config import parse_size
from overbrim.errors import DoesNotFit
from overbrim.placement import Tier
from overbrim.planner.activation_profile import Block, Mode, Profile, offloaded_bytes, peak_bytes
from overbrim.planner.rates import Rates
from overbrim.planner.request import ChunkCost, Request
from overbrim.planner.step import _fastest, find_step, plan_step
from tests.planner.requests import (
    GIB,
    MIB,
    assert_obeys,
    bytes_by_tier,
    random_profile,
    random_request,
)

RATES = Rates()
WORDS = ("auto", "keep", "recompute", "offload")
CASES = [(random_request(seed), random_profile(seed)) for seed in range(150)]
PROFILE = Profile(
    base_bytes=4 * GIB,
    blocks=(Block(GIB, 128 * MIB, 0.01),) * 16,
    forward_seconds=0.17,
    backward_seconds=0.34,
)


def billions(count, device_gib, **more):
    weight_bytes = int(count * 2e9) // 100
    return Request(
        chunks=[ChunkCost(weight_bytes, weight_bytes, 6 * weight_bytes)] * 100,
        together_bytes=weight_bytes,
        device_bytes=int(device_gib * GIB),
        **{"host_bytes": 120 * GIB} | more,
    )


@pytest.mark.parametrize("word", WORDS)
def test_steps_keep_to_the_budgets_and_the_choices(word):
    planned = [(*case, step) for case in CASES if (step := find_step(*case, RATES, word))]
    assert len(planned) > 30
    for request, profile, step in planned:
        device_bytes, host_bytes = bytes_by_tier(request, step.plan)
        if step.plan.sums_on_device:
            pairs = zip(request.chunks, step.plan.placements, strict=True)
            device_bytes += sum(c.grad_bytes for c, at in pairs if at.tier is not Tier.DEVICE)
        assert step.peak_device_bytes == device_bytes + peak_bytes(profile, step.modes)
        assert step.peak_device_bytes < device_bytes + step.reserve_bytes <= request.device_bytes
        assert step.peak_host_bytes == host_bytes + offloaded_bytes(profile, step.modes)
        assert step.peak_host_bytes <= request.host_bytes
        compute_seconds = profile.forward_seconds + profile.backward_seconds
        assert step.step_seconds > profile.micro_batches * compute_seconds
        assert_obeys(request, step.plan)
        assert word == "auto" or set(step.modes) <= {Mode(word)}


def test_auto_fits_whenever_a_uniform_choice_does_and_is_as_fast():
    for case in CASES:
        auto, *others = (find_step(*case, RATES, word) for word in WORDS)
        times = [step.step_seconds for step in others if step]
        assert bool(auto) == bool(times)
        assert not auto or auto.step_seconds <= 1.01 * min(times)


def test_the_search_passes_a_plateau_to_reach_a_valley_near_the_last_level_that_fits():
    def at(level):
        seconds = 1.43 + 1e-6 * level if level <= 0 else 1.38 - 0.008 * level
        return SimpleNamespace(level=level, step_seconds=seconds) if level <= 38 else None

    assert _fastest(at, [-48, 0, 48]).level == 38


def test_everything_is_kept_when_all_fits():
    step = plan_step(billions(1, 80), PROFILE, RATES, "auto")
    assert set(step.modes) == {Mode.KEEP}
    assert step.peak_host_bytes == 0


def test_state_leaves_if_its_update_hides_behind_the_forward():
    step = plan_step(billions(2, 40), PROFILE, RATES, "auto")
    assert set(step.modes) == {Mode.KEEP}
    assert step.peak_host_bytes > 0


def test_the_gpu_makes_up_for_a_slow_host():
    request, slow = billions(5, 24), Rates(host_update_bytes_per_second=10e9)
    step = plan_step(request, PROFILE, slow, "recompute")
    update_bytes = 26 / 14 * step.peak_host_bytes
    # The host has 10 GB/s. PCIe adds under 51, since it also carries the weights.
    assert update_bytes / 46e9 < step.step_seconds < update_bytes / 40e9


def test_with_a_slow_host_and_link_the_first_blocks_are_recomputed_instead():
    slow = Rates(
        host_update_bytes_per_second=10e9, link_bytes_per_second=6e9, duplex_bytes_per_second=4e9
    )
    step = plan_step(billions(2, 40), PROFILE, slow, "auto")
    kept = step.modes.count(Mode.KEEP)
    assert 6 < kept < 16
    assert set(step.modes[-kept:]) == {Mode.KEEP}
    assert sum(each.tier is Tier.HOST for each in step.plan.placements) < 10


def test_accumulation_makes_keeping_worth_more_than_state():
    def kept(micro_batches):
        profile = replace(PROFILE, micro_batches=micro_batches)
        return plan_step(billions(5, 48), profile, RATES, "auto").modes.count(Mode.KEEP)

    assert kept(1) == 1  # It ties with none, and ties go to keeping.
    assert kept(32) == 16


def test_weights_stream_only_when_the_link_has_time_to_spare():
    def streams(rates):
        plan = plan_step(billions(5, 24), PROFILE, rates, "recompute").plan
        return any(not each.resident for each in plan.placements)

    assert streams(RATES)
    assert not streams(Rates(link_bytes_per_second=6e9, duplex_bytes_per_second=4e9))


def test_a_profile_of_no_bytes_reserves_none():
    profile = Profile(base_bytes=0, forward_seconds=0.1, backward_seconds=0.2)
    assert plan_step(billions(1, 80), profile, RATES, "auto").reserve_bytes == 0


def changed(request, word, change):
    """Apply a change as a user would read it."""
    for tier, size in re.findall(r"(device|host)_memory to '(.+?)'", change):
        request = replace(request, **{f"{tier}_bytes": parse_size(size, tier)})
    for size in re.findall(r"disk_dir to a folder with '(.+?)'", change):
        request = replace(request, disk_bytes=parse_size(size, "disk"))
    for count in re.findall(r"use (\d+) ranks", change):
        shards = int(count) * request.shards // request.ranks
        request = replace(request, ranks=int(count), shards=shards)
    freed = dict.fromkeys(re.findall(r"(\w+)='auto'", change), "auto")
    word = freed.pop("activations", word)
    return replace(request, **freed), word


def test_every_proposed_change_fits_and_none_is_larger_than_it_must_be():
    seen = Counter()
    for number, (request, profile) in enumerate(CASES):
        word = WORDS[number % 4]
        if find_step(request, profile, RATES, word):
            continue
        with pytest.raises(DoesNotFit) as refusal:
            plan_step(request, profile, RATES, word)
        for change in str(refusal.value).split("would fit: ")[1].split("; "):
            seen[" ".join(re.findall(r"[a-z_]{5,}", change)[:2])] += 1
            if "micro-batch" in change:
                continue
            fixed, fixed_word = changed(request, word, change)
            assert find_step(fixed, profile, RATES, fixed_word), change
            if "ranks" in change:
                fewer = fixed.ranks - fixed.ranks // fixed.shards
                less = replace(fixed, shards=fixed.shards - 1, ranks=fewer)
            elif "raise" in change:
                field = "host_bytes" if "host" in change else "device_bytes"
                less = replace(fixed, **{field: getattr(fixed, field) - GIB // 10 - 1})
            else:
                continue
            assert not find_step(less, profile, RATES, word), change
    assert len(seen) >= 7, seen


def test_a_batch_that_is_too_large_is_told_how_far_to_shrink():
    profile = Profile(base_bytes=60 * GIB, forward_seconds=1, backward_seconds=2)
    with pytest.raises(DoesNotFit, match="micro-batch 1/3 of its size"):
        plan_step(billions(1, 24), profile, RATES, "auto")


@pytest.mark.parametrize(("forward_seconds", "offloads"), [(0.2, True), (3.0, False)])
def test_adapters_make_room_for_frozen_weights_if_pcie_is_the_bottleneck(forward_seconds, offloads):
    layer = [ChunkCost(400 * MIB, 0, 0)] * 4 + [ChunkCost(64 * MIB, 64 * MIB, 384 * MIB)]
    request = Request(
        chunks=layer * 32, together_bytes=GIB, device_bytes=24 * GIB, host_bytes=80 * GIB
    )
    times = {"forward_seconds": forward_seconds, "backward_seconds": forward_seconds}
    plan = plan_step(request, Profile(base_bytes=3 * GIB, **times), RATES, "auto").plan
    adapters_off_device = [at.tier is Tier.HOST for at in plan.placements[4::5]]
    assert (sum(adapters_off_device) > 16) == offloads
