"""``import deepspeed``, where a program asks for DeepSpeed and the package is not installed.

It has what frameworks call beside a Trainer. ``backend_patches`` adds what it also replaces in
the real package.
"""

from __future__ import annotations

import sys
from datetime import timedelta
from enum import Enum
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from overbrim.distributed.launch import count_ranks


def init_distributed(*args: Any, timeout: timedelta | None = None, **kwargs: Any) -> None:
    """Join the ranks that a launcher started. One rank needs no address."""
    if not dist.is_initialized():
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(backend, timeout=timeout, **(alone if count_ranks() == 1 else {}))


def _add(name: str, **members: Any) -> ModuleType:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(module).update(members)
    return module


__path__: list[str] = []
comm = _add("comm", init_distributed=init_distributed, get_rank=dist.get_rank)
zero = _add("zero")
# Programs import this to save ZeRO-3's parameters, and use it only if they find such a one.
_statuses = Enum("ZeroParamStatus", ["AVAILABLE", "NOT_AVAILABLE", "INFLIGHT"])  # type: ignore[misc]
_add("runtime.zero.partition_parameters", ZeroParamStatus=_statuses)
# Ranks may always use different experts, which is what DeepSpeed needs leaf modules for.
utils = _add("utils", set_z3_leaf_modules=lambda *args, **kwargs: [])
