"""Find this process's device and, under a launcher, its process group."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from overbrim.distributed.fresh_store import RanksAbsent, fresh_store
from overbrim.distributed.mesh import name_ranks
from overbrim.errors import RankFailure


def choose_device(model: nn.Module) -> torch.device:
    """Prefer the GPU that the user chose, by ``set_device`` or by placing the model."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    placed = next((p.device.index for p in model.parameters() if p.is_cuda), None)
    launched = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    # GPU 0 is every process's default, so it says nothing of a choice.
    index = placed or torch.cuda.current_device() or launched
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def count_ranks() -> int:
    """Return how many ranks run, also before a launcher's ranks have joined."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def join_launched_ranks(where: torch.device, timeout_seconds: float) -> None:
    """Make the default process group, if ``torchrun`` started several ranks and none exists."""
    if not dist.is_initialized() and count_ranks() > 1:
        backend = "cpu:gloo,cuda:nccl" if where.type == "cuda" else "gloo"
        # This time-out also rules the user's own collectives, so never shorten it.
        timeout = max(timedelta(seconds=timeout_seconds), dist.constants.default_pg_timeout)
        store, rank, size = meet("env://", timeout=timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        destroy_group_at_exit()


def meet(
    url: str, rank: int = -1, size: int = -1, timeout: timedelta = dist.constants.default_pg_timeout
) -> tuple[dist.Store, int, int]:
    """As torch's rendezvous, but the store has no keys from before a restart by ``torchrun``."""
    store, rank, size = next(dist.rendezvous(url, rank, size, timeout=timeout))
    store.set_timeout(timeout)
    store, seconds = dist.PrefixStore("overbrim/launch", store), timeout.total_seconds()
    try:
        return fresh_store(store, rank, range(size), seconds), rank, size
    except RanksAbsent as absent:
        raise RankFailure(
            f"Rank {rank} timed out after {seconds:g} s, waiting for {name_ranks(absent.ranks)} "
            "to join. Check that every rank has started, and makes the same calls."
        ) from None


def destroy_group_at_exit() -> None:
    """A forked process inherits exit handlers, but not the threads that this one would join."""
    pid = os.getpid()
    atexit.register(lambda: destroy_group() if os.getpid() == pid else None)


def destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
