"""From a survey and the machine to chunks and a plan that all ranks share."""

from __future__ import annotations

import functools
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.chunks.storage_format import StorageFormat
from overbrim.config import Config
from overbrim.distributed.mesh import Mesh
from overbrim.engine.init.inspection import ParamInfo
from overbrim.errors import InvalidInput
from overbrim.optim.moments import scale_nbytes
from overbrim.optim.state_size import StateSize, state_size
from overbrim.placement import Plan
from overbrim.planner.packing import Item, Pack, pack, search_chunk_bytes
from overbrim.planner.request import ChunkCost, Request
from overbrim.planner.search import make_plan, with_reserve
from overbrim.platform import resources
from overbrim.platform.devices import Device

# Detected memory is not all ours: libraries and data loaders need some.
HOST_SHARE = 0.95
# Nor is a disk: logs need some, and a file system that is nearly full is slow.
DISK_SHARE = 0.95


@dataclass(frozen=True)
class InitialPlan:
    members: Sequence[ParamInfo]  # those that go into chunks
    packs: Sequence[Pack]
    request: Request
    plan: Plan
    threads: int
    dictated: bool = False  # the plan is the caller's, and stays


class _Report(NamedTuple):
    """What one rank tells the others."""

    contents: list[str]
    machine: str
    gpu: str
    free_device: int
    free_host: int
    free_disk: int | None
    device_budget: int | None
    host_budget: int | None
    disk_budget: int | None


def make_initial_plan(
    model: nn.Module,
    members: Sequence[ParamInfo],
    optimizers: Sequence[Optimizer],
    config: Config,
    device: Device,
    mesh: Mesh,
) -> InitialPlan:
    where = device.where
    members = [member for member in members if not member.local]
    reports = mesh.world.exchange_objects(_report(model, members, optimizers, config, where))
    _check_alike(reports, mesh)
    device_bytes, host_bytes = _budgets(reports)
    sizes = {"device_bytes": device_bytes, "host_bytes": host_bytes}
    packs, request = make_request(
        model, members, optimizers, config, **sizes, shards=mesh.shards.size, ranks=mesh.size
    )
    request = replace(request, disk_bytes=_disk_budget(reports))
    if device.meter:
        request = with_reserve(request)
    neighbours = sum(report.machine == reports[mesh.rank].machine for report in reports)
    cores = max(1, resources.usable_cores() // neighbours)
    threads = cores - cores // 8  # The next forward needs a core too.
    return InitialPlan(members, packs, request, make_plan(request), threads)


def make_request(
    model: nn.Module,
    members: Sequence[ParamInfo],
    optimizers: Sequence[Optimizer],
    config: Config,
    *,
    device_bytes: int,
    host_bytes: int,
    shards: int,
    ranks: int,
) -> tuple[list[Pack], Request]:
    """Pack the members that are not local, and describe them to the planner."""
    members = [member for member in members if not member.local]
    items = [
        Item(m.param.numel(), m.format.working_bytes(1), (m.format, m.optimizer)) for m in members
    ]
    chunk_bytes = config._bytes("chunk_size") or search_chunk_bytes(items, device_bytes)
    packs = pack(items, chunk_bytes, shards)
    costs = _costs(members, packs, optimizers, config.moments, shards)
    return packs, Request(
        chunks=costs,
        together_bytes=_together_bytes(model, members, packs, costs),
        device_bytes=device_bytes,
        host_bytes=host_bytes,
        shards=shards,
        ranks=ranks,
        state=config.state,
        weights=config.weights,
    )


def _report(
    model: nn.Module,
    members: Sequence[ParamInfo],
    optimizers: Sequence[Optimizer],
    config: Config,
    where: torch.device,
) -> _Report:
    folder = config._disk_folder()
    contents = [
        f"{f}={getattr(config, f)!r}" for f in ("state", "weights", "moments", "chunk_size")
    ]
    contents += ["a disk_dir" if folder else "no disk_dir"]
    contents += [f"optimizer {type(optimizer).__name__}" for optimizer in optimizers]
    contents += [
        f"{m.name} {list(m.param.shape)} ({m.param.dtype} as {m.dtype}, "
        f"{f'optimizer {m.optimizer}' if m.trainable else 'frozen'})"
        for m in members
    ]
    contents += [f"buffer {name} {list(b.shape)} ({b.dtype})" for name, b in model.named_buffers()]

    params = [member.param for member in members]
    host_bytes = int(resources.free_host_bytes() * HOST_SHARE) + held_bytes(params, "cpu")
    gpu, device_bytes = "", host_bytes
    if where.type == "cuda":
        gpu = str(torch.cuda.get_device_properties(where).uuid)
        device_bytes = resources.free_gpu_bytes(where) + held_bytes(params, "cuda")
    budgets = (config._bytes(field) for field in ("device_memory", "host_memory", "disk_space"))
    disk_bytes = int(resources.free_disk_bytes(folder) * DISK_SHARE) if folder else None
    machine = socket.gethostname()
    return _Report(contents, machine, gpu, device_bytes, host_bytes, disk_bytes, *budgets)


def held_bytes(params: Iterable[nn.Parameter], device_type: str) -> int:
    """Return the present weights there, which are let go as their chunks are made."""
    real = (p for p in params if not (lazy.is_lazy(p) or nn.parameter.is_lazy(p)))
    return sum(param.nbytes for param in real if param.device.type == device_type)


def _check_alike(reports: Sequence[_Report], mesh: Mesh) -> None:
    for rank, report in zip(mesh.members, reports, strict=True):
        for first, theirs in zip_longest(reports[0].contents, report.contents, fillvalue="nothing"):
            if first != theirs:
                raise InvalidInput(
                    f"The ranks differ: rank {mesh.members[0]} has {first} where rank {rank} has "
                    f"{theirs}. Build the same model, optimizer and Config on every rank, and "
                    "list rank-local parameters in Config.ignore."
                )


def _budgets(reports: Sequence[_Report]) -> tuple[int, int]:
    """Ranks that share a machine or a GPU split it, and all plan for the tightest rank."""
    on_machine = Counter(report.machine for report in reports)
    on_gpu = Counter((report.machine, report.gpu) for report in reports)
    return (
        min(r.device_budget or r.free_device // on_gpu[r.machine, r.gpu] for r in reports),
        min(r.host_budget or r.free_host // on_machine[r.machine] for r in reports),
    )


def _disk_budget(reports: Sequence[_Report]) -> int | None:
    """``disk_space`` is a cap: unlike memory, more than is free can never be had."""
    on_machine = Counter(report.machine for report in reports)
    rooms = [
        min(r.disk_budget, r.free_disk) if r.disk_budget else r.free_disk // on_machine[r.machine]
        for r in reports
        if r.free_disk is not None
    ]
    return min(rooms, default=None)


def _costs(
    members: Sequence[ParamInfo],
    packs: Sequence[Pack],
    optimizers: Sequence[Optimizer],
    moments: str,
    shards: int,
) -> list[ChunkCost]:
    @functools.cache
    def size_of(at: int, format: StorageFormat) -> StateSize:
        return state_size(optimizers[at], format, moments)

    costs = []
    for each in packs:
        first, numel = members[each.items[0]], each.numel
        format, scale_bytes = first.format, 0
        state_bytes = format.grad_bytes(numel) + format.remainder_bytes(numel)
        arrays = format.array_count
        if first.optimizer is not None:
            size = size_of(first.optimizer, format)
            state_bytes += numel * size.itemsize
            arrays += size.arrays * (1 if size.fused else len(each.items))
            if size.fused:
                scale_bytes = shards * scale_nbytes(moments, numel // shards, len(each.items))
        costs.append(
            ChunkCost(
                weight_bytes=format.stored_bytes(numel),
                grad_bytes=format.grad_bytes(numel),
                state_bytes=state_bytes + scale_bytes,
                scale_bytes=scale_bytes,
                arrays=arrays,
            )
        )
    return costs


def _together_bytes(
    model: nn.Module,
    members: Sequence[ParamInfo],
    packs: Sequence[Pack],
    costs: Sequence[ChunkCost],
) -> int:
    chunk_of = {id(members[i].param): at for at, each in enumerate(packs) for i in each.items}

    def most(module: nn.Module, held: frozenset[int]) -> int:
        held |= {chunk_of[id(p)] for p in module.parameters(recurse=False) if id(p) in chunk_of}
        below = (most(child, held) for child in module.children())
        return max([sum(costs[at].weight_bytes for at in held), *below])

    return most(model, frozenset())
