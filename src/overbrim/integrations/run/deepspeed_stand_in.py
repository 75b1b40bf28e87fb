"""``import deepspeed``, where a program asks for DeepSpeed and the package is not installed.

It has what frameworks call beside a Trainer. ``patches`` adds what it also replaces in the real
package.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from overbrim.distributed.launch import count_ranks
from overbrim.errors import Unsupported


def init_distributed(*args: Any, timeout: timedelta | None = None, **kwargs: Any) -> None:
    """Join the ranks that a launcher started. One rank needs no address."""
    if not dist.is_initialized():
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(backend, timeout=timeout, **(alone if count_ranks() == 1 else {}))


@contextmanager
def GatheredParameters(
    params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> Iterator[None]:
    """Parameters always read as whole, so there is nothing to gather."""
    if enabled and modifier_rank is not None and count_ranks() > 1:
        raise Unsupported(
            "Overbrim does not support GatheredParameters with a modifier_rank on several ranks. "
            "Remove the block, and make the edit on every rank."
        )
    yield


def _add(name: str, **members: Any) -> ModuleType:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(module).update(members)
    return module


__path__: list[str] = []
comm = _add("comm", init_distributed=init_distributed, get_rank=dist.get_rank)
zero = _add("zero", GatheredParameters=GatheredParameters)
# Ranks may always use different experts, which is what DeepSpeed needs leaf modules for.
utils = _add("utils", set_z3_leaf_modules=lambda *args, **kwargs: [])
