"""Launching and collectives. Unlike DDP, one device gets no process group and keeps its sampler."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _init_dist_connection, _sync_ddp_if_available
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch import Tensor


class RankStrategy(ParallelStrategy):
    num_nodes = 1  # The Trainer sets it.
    timeout = dist.constants.default_pg_timeout
    failed_alone = False  # The other ranks will then join no collective.

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank]

    @property
    def is_distributed(self) -> bool:
        return self.num_nodes * len(self.parallel_devices) > 1

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        cluster, devices = self.cluster_environment, len(self.parallel_devices)
        cluster.set_global_rank(self.node_rank * devices + self.local_rank)
        cluster.set_world_size(self.num_nodes * devices)
        rank_zero_only.rank = self.global_rank

    def _configure_launcher(self) -> None:
        if self.is_distributed:
            self._launcher = _SubprocessScriptLauncher(
                self.cluster_environment, len(self.parallel_devices), self.num_nodes
            )

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.is_distributed:
            reset_seed()
            self.set_world_ranks()
            gpu = self.root_device if self.root_device.type == "cuda" else None
            options = {"timeout": self.timeout, "device_id": gpu}
            _init_dist_connection(self.cluster_environment, "nccl" if gpu else "gloo", **options)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, Tensor) and not self.failed_alone:
            return _sync_ddp_if_available(tensor, group, reduce_op=reduce_op)
        return tensor

    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized() and not self.failed_alone:
            where = self.root_device
            dist.barrier(device_ids=[where.index] if where.type == "cuda" else None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        objects = [obj]
        if dist.is_initialized() and not self.failed_alone:
            dist.broadcast_object_list(objects, src)
        return objects[0]
