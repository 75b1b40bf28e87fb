import random
import re
from dataclasses import replace

import pytest

from overbrim.config import parse_size
from overbrim.errors import DoesNotFit
from overbrim.placement import Tier
from overbrim.planner.search import find_plan, make_plan
from overbrim.planner.step import plan_step
from tests.planner.requests import GIB, MIB, assert_obeys, random_request
from tests.planner.test_search import TEN
from tests.planner.test_step import PROFILE, RATES, billions


def with_disk(seed):
    request, draw = random_request(seed), random.Random(seed)
    state = draw.choice([request.state, "disk"])
    disk_bytes = int(request.host_bytes * draw.uniform(0, 2))
    return replace(request, host_bytes=request.host_bytes // 3, disk_bytes=disk_bytes, state=state)


def test_each_byte_is_in_one_place_and_every_budget_is_kept():
    planned = [(r, plan) for r in map(with_disk, range(400)) if (plan := find_plan(r))]
    assert sum(plan.disk_bytes > 0 for _, plan in planned) > 80
    for request, plan in planned:
        assert_obeys(request, plan)
        host, disk, padding = plan.staging_bytes, 0, 0
        for chunk, at in zip(request.chunks, plan.placements, strict=True):
            if at.tier is not Tier.DEVICE:
                whole = (chunk.weight_bytes + chunk.state_bytes) // request.shards
                kept = 0 if at.all_on_disk else 2 * chunk.weight_bytes // request.shards
                kept = whole if at.tier is Tier.HOST else kept
                host, disk = host + kept, disk + whole - kept
                padding += chunk.arrays * 4096 * (at.tier is Tier.DISK)
        assert plan.host_bytes == host <= request.host_bytes
        assert plan.disk_bytes == disk + padding <= request.disk_bytes
        assert plan.device_bytes <= request.device_bytes


def test_a_disk_changes_no_plan_that_fits_in_memory():
    for request in map(random_request, range(200)):
        if (plan := find_plan(request)) is not None:
            assert find_plan(replace(request, disk_bytes=1 << 50)) == plan


def test_optimizer_state_goes_first_and_the_last_chunks_go_first():
    def places(host_mib):
        request = replace(TEN, device_bytes=35 * MIB, host_bytes=host_mib * MIB, disk_bytes=GIB)
        return "".join(
            "w" if at.all_on_disk else at.tier.value[0] for at in make_plan(request).placements
        )

    assert [places(mib) for mib in (700, 600, 270, 100, 1)] == [
        "hhhhhhhhhh",
        "hhhhhddddd",
        "dddddddddd",
        "dddwwwwwww",
        "wwwwwwwwww",
    ]


@pytest.mark.parametrize("disk_bytes", [None, MIB])
def test_a_refusal_names_the_least_disk_that_would_do(disk_bytes):
    request = replace(TEN, device_bytes=100 * MIB, host_bytes=200 * MIB, disk_bytes=disk_bytes)
    with pytest.raises(DoesNotFit) as refusal:
        make_plan(request)
    words = "set disk_dir to a folder with" if disk_bytes is None else "free space, to"
    enough = parse_size(re.search(f"{words} '(.+?)'", str(refusal.value))[1], "size")
    assert find_plan(replace(request, disk_bytes=enough))
    assert not find_plan(replace(request, disk_bytes=enough - MIB))


def test_a_step_takes_at_least_as_long_as_its_disk_traffic():
    step = plan_step(billions(30, 80, disk_bytes=1 << 40), PROFILE, RATES, "auto")
    least = 2 * step.plan.disk_bytes / RATES.disk_bytes_per_second
    assert least < step.step_seconds < 1.1 * least


def test_no_byte_is_held_twice_when_memory_is_tight():
    """13B parameters are 170 GiB, and their resident weights would be 15 GiB more."""
    request = billions(13, 78, host_bytes=102 * GIB)
    plan = plan_step(request, PROFILE, RATES, "auto").plan
    stored = plan.device_bytes + plan.host_bytes - plan.window_bytes - plan.transit_bytes
    assert stored == 14 * 13 * 10**9
