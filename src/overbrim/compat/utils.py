"""``colossalai.utils``: data loaders that give each rank its part, and small helpers."""

from __future__ import annotations

import random
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from overbrim.blocks.recompute.api import recompute
from overbrim.compat import devices
from overbrim.compat.distributed.groups import launched_group


def _seed_worker(seed: int, worker_id: int) -> None:
    set_seed(seed)


def rank_sampler(dataset: Dataset[Any], shuffle: bool, kind: Any = None) -> Any:
    world = launched_group()
    kind = kind or DistributedSampler
    return kind(dataset, num_replicas=world.size, rank=world.rank, shuffle=shuffle)


def seeded_loader(dataset: Dataset[Any], seed: int, **options: Any) -> DataLoader[Any]:
    options.setdefault("worker_init_fn", partial(_seed_worker, seed))
    return DataLoader(dataset, **options)


def get_dataloader(
    dataset: Dataset[Any],
    shuffle: bool = False,
    seed: int = 1024,
    add_sampler: bool = True,
    drop_last: bool = False,
    pin_memory: bool = False,
    num_workers: int = 0,
    **options: Any,
) -> DataLoader[Any]:
    """Return a loader of this rank's part of the data, or of all of it without ``add_sampler``.

    ``seed`` seeds the workers. The other arguments are ``DataLoader``'s.

        loader = get_dataloader(dataset, shuffle=True, batch_size=8)
    """
    options |= {"drop_last": drop_last, "pin_memory": pin_memory, "num_workers": num_workers}
    if add_sampler and launched_group().size > 1:
        return seeded_loader(dataset, seed, sampler=rank_sampler(dataset, shuffle), **options)
    return seeded_loader(dataset, seed, shuffle=shuffle, **options)


def get_current_device() -> devices.IndexedDevice:
    """Return this process's GPU, or the CPU, as a string that formats as its index."""
    return devices.IndexedDevice(devices.get_current_device())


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


def checkpoint(
    function: Callable[..., Any], activation_offload: bool, *args: Any, use_reentrant: bool = True
) -> Any:
    """Return ``function(*args)``, and run it again in backward rather than keep its activations.

    ``activation_offload`` keeps its saved inputs on the host. ``use_reentrant`` changes nothing:
    ``recompute`` does all that either variant could.

        hidden = checkpoint(block, False, hidden)
    """
    return recompute(function, *args, offload=bool(activation_offload))


class CheckpointModule(torch.nn.Module):
    """A subclass defines ``_forward``, which is recomputed in training if ``checkpoint`` is on.

    ``offload`` keeps its saved inputs on the host.

        class Block(CheckpointModule):
            def _forward(self, hidden): ...
    """

    def __init__(self, checkpoint: bool = True, offload: bool = False) -> None:
        super().__init__()
        self.checkpoint, self._offload = checkpoint, offload

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _forward.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.checkpoint and self.training:
            return recompute(self._forward, *args, offload=self._offload, **kwargs)
        return self._forward(*args, **kwargs)
