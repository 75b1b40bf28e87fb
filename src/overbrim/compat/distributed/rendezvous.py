"""Make the default process group from an address, also for ranks that share a GPU."""

from __future__ import annotations

import os
import socket

import torch
import torch.distributed as dist

from overbrim.distributed.launch import destroy_group_at_exit, meet

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def join_at(
    host: str, port: int, rank: int, world_size: int, backend: str, local_rank: int | None
) -> int:
    """Choose this rank's GPU, join the others, and return the local rank.

    Without a GPU, ``nccl`` becomes ``gloo``.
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
