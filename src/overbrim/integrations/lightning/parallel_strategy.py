"""Launches the ranks and keeps them in step: collectives, lone failures and SLURM's requeue.

Unlike DDP, one device gets no process group and keeps its sampler.
"""

from __future__ import annotations

import signal
import time
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _init_dist_connection, _sync_ddp_if_available
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch import Tensor

from overbrim.platform.signals import on_main_thread
from overbrim.platform.torch_private import internals

WAIT_SECONDS = 10.0
_POLL_SECONDS = 0.02


class RankStrategy(ParallelStrategy):
    num_nodes = 1  # The Trainer sets it.
    timeout = dist.constants.default_pg_timeout
    failed_alone = False  # The other ranks will then join no collective.
    _run_name: str  # The same on all ranks, and new for each run.
    _all_failed: bool | None = None
    _requeue_handler: Any = None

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
        self.failed_alone, self._all_failed = False, None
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

    # --- ``save_on_exception`` may run on one rank, while the others wait for it in a step. ---

    def _has_failed_alone(self) -> bool:
        status = self.lightning_module.trainer.state.status
        if status == TrainerStatus.INTERRUPTED and self.world_size > 1 and self._all_failed is None:
            self._all_failed = self._all_ranks_failed()
            self.failed_alone = not self._all_failed
        return self.failed_alone

    def _all_ranks_failed(self) -> bool:
        """Wait a moment for the other ranks to ask too. All that ask get the same answer.

        It goes through the store, since a collective would be matched with whatever they are in.
        """
        store = dist.PrefixStore(f"overbrim/failed/{self._run_name}", internals.default_store())
        deadline, world_size = time.monotonic() + WAIT_SECONDS, self.world_size
        try:
            store.add("count", 1)
            while (count := store.add("count", 0)) < world_size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            return store.compare_set("all", "", str(count >= world_size)) == b"True"
        except dist.DistError:  # The rank that held the store is gone.
            return False

    # --- Under SLURM, Lightning saves from a signal handler. A save is collective, and the signal
    # finds each rank at another point of its batch, so the handler runs between two batches. ---

    def on_train_start(self) -> None:
        self._requeue_handler, self._requeue_asked = None, False
        cluster = self.cluster_environment
        if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue:
            self._signal = cluster.requeue_signal
            if on_main_thread() and callable(handler := signal.getsignal(self._signal)):
                self._requeue_handler = handler
                signal.signal(self._signal, self._note_requeue)

    def _note_requeue(self, *_: object) -> None:
        self._requeue_asked = True

    def _requeue_if_asked(self) -> None:
        """Run Lightning's handler on all ranks, if any has had the signal. Collective."""
        if self._requeue_handler is None:
            return
        mine = torch.tensor(float(self._requeue_asked), device=self.root_device)
        if self.reduce(mine, reduce_op="sum"):
            self._requeue_asked = False
            self._requeue_handler(self._signal, None)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._requeue_if_asked()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        # Validation may outlast SLURM's warning. Several ranks may have unequal numbers of batches.
        if self.world_size == 1:
            self._requeue_if_asked()
        return super().validation_step(*args, **kwargs)

    def on_train_end(self) -> None:
        self._requeue_if_asked()
        if self._requeue_handler and signal.getsignal(self._signal) == self._note_requeue:
            signal.signal(self._signal, self._requeue_handler)
