"""How much memory and disk, and how many cores, this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# For what CUDA allocates behind torch's back: kernels, library handles, NCCL buffers.
_GPU_SLACK_BYTES = 512 << 20
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, since any of them may set the limit."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / p for p in (relative, *relative.parents))


def _cgroup_room(folder: Path) -> float:
    for limit, usage, cache in (
        ("memory.max", "memory.current", "file"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
    ):
        with contextlib.suppress(OSError, ValueError):
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            counters = dict(
                row.split() for row in (folder / "memory.stat").read_text().splitlines()
            )
            # The page cache counts as used, but gives way.
            return room + int(counters.get(cache, 0)) - int(counters.get("shmem", 0))
    return math.inf


def free_host_bytes() -> int:
    rooms = map(_cgroup_room, _cgroup_folders("memory"))
    return max(0, int(min([psutil.virtual_memory().available, *rooms])))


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


def free_gpu_bytes(where: torch.device) -> int:
    """Return what torch could still allocate, its own idle cache included."""
    free, total = torch.cuda.mem_get_info(where)
    allowed = int(torch.cuda.get_per_process_memory_fraction(where) * total)
    reach = min(free + torch.cuda.memory_reserved(where) - _GPU_SLACK_BYTES, allowed)
    return max(0, reach - torch.cuda.memory_allocated(where))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for folder in _cgroup_folders("cpu"):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (folder / "cpu.max").read_text().split()
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
