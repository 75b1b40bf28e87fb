"""Find this process's device and, under a launcher, its process group."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn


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
        dist.init_process_group(backend, timeout=timeout)
        atexit.register(destroy_group)


def destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
