"""How much memory and disk, and how many cores, this process may use."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

# For what CUDA allocates behind torch's back: kernels, library handles, NCCL buffers.
_GPU_SLACK_BYTES = 512 << 20
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")
# Those of cgroup v2, then v1. Past memory.high the kernel all but stops a process.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "file", "shmem"),
    ("memory.high", "memory.current", "file", "shmem"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem"),
)
_CPU_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")

# How much there is of each thing that limits a process, by a name that all processes on the
# machine give it. So ranks can tell the limits that they share from those that are their own.
Limits = dict[str, float]


class CpuLimits(NamedTuple):
    cores: frozenset[int]  # that the process may run on
    quotas: Limits  # in cores


def _cgroup_folders(controller: str, pid: int) -> Iterator[Path]:
    """Yield a process's cgroup and its ancestors, since any of them may set the limit."""
    membership = Path(f"/proc/{pid}/cgroup") if pid else _MEMBERSHIP
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                # The kernel may list joined controllers in another order than their mount does.
                root = _CGROUPS / (controllers if (_CGROUPS / controllers).exists() else controller)
                relative = Path(path.lstrip("/"))
                yield from (root / each for each in (relative, *relative.parents))


def _cgroup_limits(controller: str, pid: int, *readers: Callable[[Path], float]) -> Limits:
    """A reader raises where its files are absent, or say "max"."""
    limits: Limits = {}
    for folder, read in itertools.product(_cgroup_folders(controller, pid), readers):
        with contextlib.suppress(OSError, ValueError):
            # Not the path: in a container, every cgroup is the root.
            name = f"cgroup {folder.stat().st_ino}"
            if (amount := read(folder)) < limits.get(name, math.inf):
                limits[name] = amount
    return limits


def _memory_room(limit: str, usage: str, cache: str, shared: str, folder: Path) -> int:
    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
    counters = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
    # The page cache counts as used, but gives way. Shared memory counts as cache, but does not.
    return max(0, room + int(counters.get(cache, 0)) - int(counters.get(shared, 0)))


def _cpu_quota(files: Sequence[str], folder: Path) -> float:
    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
    return quota / period if quota > 0 else math.inf


def fair_share(mine: Limits, everyone: Sequence[Limits]) -> float:
    """Split each limit among the processes under it, and return the tightest.

    ``everyone`` has the limits of all the ranks on this machine, this one included.
    """
    shares = (amount / sum(name in each for each in everyone) for name, amount in mine.items())
    return min(shares, default=math.inf)


def memory_limits() -> Limits:
    """Return the free bytes of the machine, and of this process's cgroups."""
    readers = (functools.partial(_memory_room, *names) for names in _MEMORY_FILES)
    free_bytes = psutil.virtual_memory().available
    return {"machine": free_bytes} | _cgroup_limits("memory", 0, *readers)


def free_host_bytes() -> int:
    return int(min(memory_limits().values()))


def free_disk_bytes(folder: Path) -> int:
    """The folder need not exist yet."""
    return shutil.disk_usage(next(filter(os.path.exists, (folder, *folder.parents)))).free


def is_in_memory(folder: Path) -> bool:
    """Does this folder's file system keep its files in RAM?"""
    with contextlib.suppress(OSError):
        number = folder.stat().st_dev
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(number)}:{os.minor(number)}":
                return line.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs", "devtmpfs")
    return False


def shares_host_memory(where: torch.device) -> bool:
    """Is this an integrated GPU, such as a DGX Spark's, whose memory is the host's?"""
    return where.type == "cuda" and bool(torch.cuda.get_device_properties(where).is_integrated)


def free_gpu_bytes(where: torch.device) -> int:
    """Return what torch could still allocate, its own idle cache included."""
    free, total = torch.cuda.mem_get_info(where)
    if shares_host_memory(where):  # CUDA counts the page cache as used there, but it gives way.
        free = free_host_bytes()
    allowed = int(torch.cuda.get_per_process_memory_fraction(where) * total)
    reach = min(free + torch.cuda.memory_reserved(where) - _GPU_SLACK_BYTES, allowed)
    return max(0, reach - torch.cuda.memory_allocated(where))


def cpu_limits(pid: int = 0) -> CpuLimits:
    """Return a process's affinity and its cgroups' quotas. 0 is this process."""
    bindable = hasattr(os, "sched_getaffinity")
    cores = os.sched_getaffinity(pid) if bindable else range(os.cpu_count() or 1)
    readers = (functools.partial(_cpu_quota, names) for names in _CPU_FILES)
    return CpuLimits(frozenset(cores), _cgroup_limits("cpu", pid, *readers))


def share_of_cores(mine: CpuLimits, everyone: Sequence[CpuLimits]) -> int:
    """Return one rank's cores, where each core and quota is split among the ranks that have it."""
    users = Counter(core for each in everyone for core in each.cores)
    cores = sum(Fraction(1, users[core]) for core in mine.cores)
    quota = fair_share(mine.quotas, [each.quotas for each in everyone])
    return max(1, math.ceil(min(math.floor(cores), quota)))


def usable_cores(pid: int = 0) -> int:
    return share_of_cores(limits := cpu_limits(pid), [limits])
