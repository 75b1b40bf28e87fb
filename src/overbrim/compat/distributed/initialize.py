"""``launch`` joins the ranks, and ``DistCoordinator`` then tells each rank its place."""

from __future__ import annotations

import functools
import os
import runpy
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from overbrim.compat.distributed import seeds
from overbrim.compat.distributed.groups import launched_group
from overbrim.compat.utils import print_rank_0, set_seed
from overbrim.distributed.launch import destroy_group_at_exit, meet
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


_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def join_at(
    host: str, port: int, rank: int, world_size: int, backend: str, local_rank: int | None
) -> int:
    """Choose this rank's GPU, join the others, and return the local rank.

    Without a GPU, ``nccl`` becomes ``gloo``. Ranks may share a GPU.
    """
    address = f"[{host}]" if ":" in host else host
    store, _, _ = meet(f"tcp://{address}:{port}", rank, world_size)
    machines = _exchange(store, "machine", socket.gethostname(), rank, world_size)
    one_machine = len(set(machines)) == 1
    if one_machine and host in _LOOPBACK and (interface := _loopback_interface()):
        # The machine's own name need not resolve.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if local_rank is None:
        local_rank = machines[:rank].count(machines[rank])
    if torch.cuda.is_available():
        torch.cuda.set_device(index := local_rank % torch.cuda.device_count())
        gpu = f"{machines[rank]}/{torch.cuda.get_device_properties(index).uuid}"
        if len(set(_exchange(store, "gpu", gpu, rank, world_size))) < world_size:
            _share_gpus(rank, one_machine=one_machine)
    if backend == "nccl":
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    destroy_group_at_exit()
    return local_rank


def _exchange(store: dist.Store, key: str, mine: str, rank: int, world_size: int) -> list[str]:
    store.set(f"{key}/{rank}", mine)
    return [store.get(f"{key}/{other}").decode() for other in range(world_size)]


def _loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def _share_gpus(rank: int, *, one_machine: bool) -> None:
    """NCCL accepts two ranks on one GPU if it takes them for different hosts."""
    os.environ["NCCL_HOSTID"] = f"overbrim-rank-{rank}"
    if one_machine:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


_Group = dist.ProcessGroup | None


class OnAllRanks:
    """Gives a class this process's ``rank`` and the ``world_size``."""

    @property
    def rank(self) -> int:
        return launched_group().rank

    @property
    def world_size(self) -> int:
        return launched_group().size


class DistCoordinator(OnAllRanks):
    """The one object that tells a rank its place. ``process_group=None`` means all ranks.

    Under a launcher of several ranks, a use before ``launch`` raises ``InvalidInput``.

        coordinator = DistCoordinator()
        with coordinator.priority_execution():
            dataset = download()
    """

    launched_local_rank: ClassVar[int | None] = None
    _shared: ClassVar[DistCoordinator]

    def __new__(cls) -> DistCoordinator:
        if "_shared" not in vars(cls):
            cls._shared = super().__new__(cls)
        return cls._shared

    @property
    def local_rank(self) -> int:
        launched = self.launched_local_rank
        return int(os.environ.get("LOCAL_RANK", self.rank)) if launched is None else launched

    _rank, _world_size, _local_rank = OnAllRanks.rank, OnAllRanks.world_size, local_rank

    def is_master(self, process_group: _Group = None) -> bool:
        return launched_group(process_group).rank == 0

    def is_node_master(self) -> bool:
        return self.local_rank == 0

    def is_last_process(self, process_group: _Group = None) -> bool:
        group = launched_group(process_group)
        return group.rank == group.size - 1

    def print_on_master(self, msg: object, process_group: _Group = None) -> None:
        if self.is_master(process_group):
            print(msg, flush=True)

    def print_on_node_master(self, msg: object) -> None:
        if self.is_node_master():
            print(msg, flush=True)

    def block_all(self, process_group: _Group = None) -> None:
        """Wait until every rank of the group is here."""
        if launched_group(process_group).size > 1:
            dist.barrier(process_group)

    def destroy(self, process_group: _Group = None) -> None:
        dist.destroy_process_group(process_group)

    @contextmanager
    def priority_execution(
        self, executor_rank: int = 0, process_group: _Group = None
    ) -> Iterator[None]:
        """Run the block on ``executor_rank`` first, and then on the others."""
        first = launched_group(process_group).rank == executor_rank
        if not first:
            self.block_all(process_group)
        yield
        if first:
            self.block_all(process_group)

    def on_master_only(self, process_group: _Group = None) -> Callable[..., Any]:
        """Return a decorator. On the other ranks, the function does nothing and returns None."""

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def run(*args: Any, **kwargs: Any) -> Any:
                return function(*args, **kwargs) if self.is_master(process_group) else None

            return run

        return decorate
