"""``launch`` and its small helpers."""

from __future__ import annotations

import os
import random
import runpy
import socket
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from overbrim.compat.distributed import seeds
from overbrim.compat.distributed.coordinator import DistCoordinator
from overbrim.compat.distributed.rendezvous import join_at
from overbrim.errors import InvalidInput, Unsupported


def launch(*args: Any, **kwargs: Any) -> None:
    """``launch([config,] rank, world_size, host, port, backend, local_rank, seed, verbose)``.

    Join the other ranks at ``host:port``, choose a GPU, seed all generators and make DATA the
    current seed mode. ``config`` is a dict or a Python file; tensor or pipeline parallelism in it
    raises ``Unsupported``. ``rank`` counts from 0, or it raises ``InvalidInput``. ``backend`` is
    "nccl" by default, and ``seed`` 1024. ``local_rank`` is the GPU, by default this rank's position
    on its machine.

        colossalai.launch(rank=0, world_size=1, host="localhost", port=free_port())
    """
    _launch(*_after_config(args, kwargs, omitted=not args or isinstance(args[0], int)), **kwargs)


def launch_from_torch(*args: Any, **kwargs: Any) -> None:
    """``launch_from_torch([config,] backend, seed, verbose)``: ``launch`` under ``torchrun``.

    Without torchrun's environment variables it raises ``InvalidInput``.

        colossalai.launch_from_torch(seed=42)
    """
    omitted = not args or (isinstance(args[0], str) and args[0] in dist.Backend.backend_list)
    _launch_from_torch(*_after_config(args, kwargs, omitted=omitted), **kwargs)


def _after_config(args: tuple[Any, ...], kwargs: dict[str, Any], omitted: bool) -> tuple[Any, ...]:
    _apply_config(kwargs.pop("config", None) if omitted else args[0])
    return args if omitted else args[1:]


def _apply_config(config: Any) -> None:
    """``launch`` itself only ever read these keys. The others were for ``initialize``."""
    if isinstance(config, str | os.PathLike):
        config = runpy.run_path(os.fspath(config))
    if config is None:
        return
    if not isinstance(config, Mapping):
        raise InvalidInput(f"config is a dict or a file's path, not a {type(config).__name__}.")
    for kind, setting in (config.get("parallel") or {}).items():
        size = setting.get("size", 1) if isinstance(setting, Mapping) else setting
        if kind != "data" and size not in (1, None):
            raise Unsupported(
                f"The config asks for {kind} parallelism of size {size}, and Overbrim is data "
                "parallel only. Set that size to 1."
            )
    if "cudnn_benchmark" in config:
        torch.backends.cudnn.benchmark = config["cudnn_benchmark"]
    if "cudnn_deterministic" in config:
        torch.backends.cudnn.deterministic = config["cudnn_deterministic"]


def _launch(
    rank: int,
    world_size: int,
    host: str,
    port: int,
    backend: str = "nccl",
    local_rank: int | None = None,
    seed: int = 1024,
    verbose: bool = True,
) -> None:
    if not 0 <= rank < world_size:
        raise InvalidInput(f"rank={rank} is not one of {world_size} ranks. Count from 0.")
    local_rank = join_at(host, int(port), rank, world_size, backend, local_rank)
    DistCoordinator.launched_local_rank = local_rank
    set_seed(seed)
    seeds.reset_seeds()
    seeds.add_seed(seeds.ParallelMode.DATA, seed)
    seeds.set_mode(seeds.ParallelMode.DATA)
    if verbose:
        print_rank_0(f"Overbrim: world size {world_size}, back end {dist.get_backend()}.")


def _launch_from_torch(backend: str = "nccl", seed: int = 1024, verbose: bool = True) -> None:
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK")
    if missing := [name for name in names if name not in os.environ]:
        raise InvalidInput(
            f"launch_from_torch found no {missing[0]} in the environment. Start the program "
            "with `overbrim compat colossalai run ...` or `overbrim compat torchrun ...`."
        )
    rank, size, host, port, local_rank = (os.environ[name] for name in names)
    _launch(int(rank), int(size), host, int(port), backend, int(local_rank), seed, verbose)


def set_seed(seed: int) -> None:
    """Seed Python's, NumPy's and torch's generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def free_port() -> int:
    """Return a port that is free on this machine now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def print_rank_0(msg: object, logger: Any = None) -> None:
    """On rank 0, print ``msg``, or give it to ``logger.info``."""
    if dist.is_initialized() and dist.get_rank() != 0:
        return
    if logger is None:
        print(msg, flush=True)
    else:
        logger.info(msg)
