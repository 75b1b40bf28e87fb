import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import overbrim
from overbrim.forecast import machine
from overbrim.memory.runtime import Runtime
from overbrim.platform import resources


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Write the files of a machine with 128 cores. ``self`` is this process's membership."""
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


def v2_memory(folder, limit):
    files = {"max": limit, "current": 0, "stat": "file 0"}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("4:cpu,cpuacct:/docker/abc", v1_quota("cpu,cpuacct", 400_000), 4),
        ("4:cpuacct,cpu:/docker/abc", v1_quota("cpu", 250_000), 3),
        ("1:cpu:/a/b\n0::/", v1_quota("cpu/a", 600_000) | v1_quota("cpu/a/b", -1), 6),
        ("1:cpu:/", v1_quota("cpu", -1), 128),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "20000000 100000"}, 128),
    ],
)
def test_cores_heed_the_tightest_quota(cgroups, membership, files, cores):
    cgroups({"self": membership} | files)
    assert resources.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/a/b", "a", {"max": 1000, "current": 700, "stat": "file 300\nshmem 100"}),
        ("0::/a/b", "a", {"max": "max", "high": 1000, "current": 500, "stat": "file 0"}),
        ("0::/a/b", "a", {"max": 1000, "high": 2000, "current": 500, "stat": "file 0"}),
        (
            "5:memory:/a/b",
            "memory/a",
            {
                "limit_in_bytes": 1000,
                "usage_in_bytes": 700,
                "stat": "cache 0\nshmem 0\ntotal_cache 300\ntotal_shmem 100",
            },
        ),
    ],
)
def test_memory_heeds_the_tightest_cgroup(cgroups, membership, folder, files):
    cgroups({"self": membership} | v2_memory("a/b", "max"))
    cgroups({f"{folder}/memory.{name}": text for name, text in files.items()})
    assert resources.free_host_bytes() == 500


@pytest.mark.parametrize(("job", "task", "share"), [(32, 128, 16), (128, 8, 8), (12, 8, 6)])
def test_ranks_split_only_the_cgroups_that_they_share(cgroups, job, task, share):
    cpus, memories = [], []
    for folder, limit in (("job", job), ("job/0", task), ("job/1", task)):
        cgroups({f"{folder}/cpu.max": f"{limit}000 1000"} | v2_memory(folder, limit))
    for rank in range(2):
        cgroups({"self": f"0::/job/{rank}"})
        cpus.append(resources.cpu_limits())
        memories.append(resources.memory_limits())
    assert resources.share_of_cores(cpus[0], cpus) == share
    assert resources.fair_share(memories[0], memories) == share


def count_update_threads(affinities):
    model = torch.nn.Linear(8, 8)
    with (
        mock.patch.object(os, "sched_getaffinity", lambda _: affinities[dist.get_rank()]),
        mock.patch.object(resources, "_cgroup_folders", lambda *_: ()),
        mock.patch.object(Runtime, "thread_pool", autospec=True, side_effect=Runtime.thread_pool),
    ):
        overbrim.prepare(model, torch.optim.AdamW(model.parameters()))
        return max(call.args[2] for call in Runtime.thread_pool.call_args_list)


@pytest.mark.parametrize(
    ("affinities", "threads"),
    [
        ([range(16), range(16, 32)], [14, 14]),
        ([range(16), range(16)], [7, 7]),
        ([range(4), range(8)], [2, 6]),
        ([range(1), range(1)], [1, 1]),
    ],
)
def test_ranks_split_only_the_cores_that_they_share(ranks, affinities, threads):
    assert ranks(2).run(count_update_threads, affinities) == threads


@pytest.mark.parametrize(
    ("launched", "mine", "share"), [(True, 16, 1), (True, 32, 1 / 2), (False, 16, 1 / 4)]
)
def test_a_forecast_does_not_split_a_bound_ranks_cores(monkeypatch, launched, mine, share):
    monkeypatch.setattr(resources, "_cgroup_folders", lambda *_: ())
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64 if pid else mine))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4" if launched else "1")
    assert machine._cores_of_a_rank(4) == share * mine
