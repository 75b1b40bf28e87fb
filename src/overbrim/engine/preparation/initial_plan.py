"""From the inspected parameters and the machine to chunks and a plan that all ranks share."""

from __future__ import annotations

import contextlib
import functools
import gc
import socket
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import nn

from overbrim import lazy
from overbrim.blocks.search import find_blocks
from overbrim.chunks.storage_format import StorageFormat
from overbrim.distributed.mesh import Mesh
from overbrim.engine.placement.chunk_costs import (
    format_cost,
    update_flops,
    with_optimizer_state,
    with_pieces,
)
from overbrim.engine.placement.shared_budget import KEPT_SHARES, EarlierModels, Sizes
from overbrim.engine.preparation.alternatives import other_settings
from overbrim.engine.preparation.inspection import ParamInfo, Setup
from overbrim.errors import DoesNotFit, InvalidInput
from overbrim.memory.runtime import Runtime
from overbrim.ops.experts.layers import routed_stacks
from overbrim.optim.state_size import StateSize, state_size
from overbrim.placement import Plan, Tier
from overbrim.planner.block_plan import LEAST_NUMEL
from overbrim.planner.one_memory import split_memory
from overbrim.planner.packing import Item, Pack, PieceLimits, pack, piece_limits, search_chunk_bytes
from overbrim.planner.rates import Rates, rates_for, update_threads
from overbrim.planner.request import ChunkCost, Request
from overbrim.planner.search import find_plan, make_plan, with_reserve
from overbrim.platform import gpu_models, resources
from overbrim.platform.gpu_models import GpuModel

# Detected memory is not all ours: libraries and data loaders need some.
HOST_SHARE = 0.95
# Nor is a disk: logs need some, and a file system that is nearly full is slow.
DISK_SHARE = 0.95
_BUDGET_FIELDS = {Tier.DEVICE: "device_memory", Tier.HOST: "host_memory", Tier.DISK: "disk_space"}


@dataclass(frozen=True)
class InitialPlan:
    """The chunks and the plan that ``prepare`` builds, before any step has been traced."""

    infos: Sequence[ParamInfo]  # those that go into chunks
    packs: Sequence[Pack]
    request: Request
    plan: Plan
    threads: int  # of this rank, for the host's update
    rates: Rates  # the same on all ranks
    budgets: Sizes  # with what other models have of them
    kept_share: float  # of their device memory, that earlier models keep
    dictated: bool = False  # the plan is the caller's, and stays


class _Report(NamedTuple):
    """What one rank tells the others."""

    description: list[str]
    machine: str
    gpu: str
    free_device: int
    free_host: resources.Limits
    free_disk: int | None
    cpu_limits: resources.CpuLimits
    card: GpuModel
    budgets: dict[Tier, int | None]  # those that ``Config`` states
    one_memory: bool  # the GPU and the host share it
    # By the models that the rank prepared earlier.
    allocated: Sizes = Sizes(0, 0)
    claimed: Sizes = Sizes(0, 0)
    claimed_apart: int = 0  # of device and host together, under other budgets than this model's


def plan_first_choice(setup: Setup, runtime: Runtime, mesh: Mesh) -> tuple[Setup, InitialPlan]:
    """Return the first of the setup's choices for gradients that fits, and its plan. Collective."""
    *preferred, last = setup.with_gradient_choices()
    for choice in preferred:
        with contextlib.suppress(DoesNotFit):
            return choice, make_initial_plan(choice, runtime, mesh)
    return last, make_initial_plan(last, runtime, mesh)


def make_initial_plan(setup: Setup, runtime: Runtime, mesh: Mesh) -> InitialPlan:
    """Pack the parameters and place the chunks, alike on all ranks. Collective.

    Earlier models on the device are asked to keep less and less of it, until this one fits.
    """
    setup, where = setup.without_locals(), runtime.device.where
    EarlierModels(runtime, setup.config).return_to_plans()
    runtime.pinned.trim(runtime.pinned.nbytes)
    runtime.spare.clear()
    if runtime.device.meter and resources.shares_host_memory(where):
        runtime.device.meter.release_cache()  # The host would count it as used.

    def attempt(kept_share: float | None) -> InitialPlan | None:
        """Plan beside earlier models that keep this share. With None, ignore them, or raise.

        Where the GPU and the host share one memory they cannot be ignored, and keep their plans.
        """
        earlier = EarlierModels(runtime, setup.config)
        mine = _report(setup, where)
        if kept_share is not None or mine.one_memory:
            mine = mine._replace(
                allocated=earlier.allocated(),
                claimed=earlier.claimed(kept_share or 1.0),
                claimed_apart=earlier.claimed_apart(),
            )
        reports = mesh.world.exchange_objects(mine)
        _check_alike(reports, mesh)
        budgets, left = _budgets(reports)
        sizes = max(left.device, 1), max(left.host, 0)
        packs, request = make_request(
            setup, *sizes, shards=mesh.shards.size, ranks=mesh.size, on_gpu=where.type == "cuda"
        )
        request = replace(request, disk_bytes=_disk_budget(reports))
        if any(report.one_memory for report in reports):
            request = split_memory(request, _unclaimed_memory(reports), setup.config)
            budgets = Sizes(
                budgets.device - left.device + request.device_bytes,
                budgets.host - left.host + request.host_bytes,
            )
        if runtime.device.meter:
            request = with_reserve(request)
        shared = kept_share is not None and any(any(report.claimed) for report in reports)
        if (plan := find_plan(request) if shared else make_plan(request)) is None:
            return None
        cores = [_cores(report, reports) for report in reports]
        slowest = min((report.card for report in reports), key=lambda card: card.half_teraflops)
        threads, rates = update_threads(cores[mesh.rank]), rates_for(slowest, min(cores), Rates())
        return InitialPlan(
            setup.infos, packs, request, plan, threads, rates, budgets, kept_share or 1.0
        )

    if (found := attempt(1.0)) is not None:
        return found
    gc.collect()  # A dropped model holds its memory until then.
    if (found := next(filter(None, map(attempt, KEPT_SHARES)), None)) is not None:
        return found
    found = attempt(None)
    assert found is not None
    warnings.warn(
        "This model and those prepared before it cannot keep to one budget together, so it takes "
        "a whole device_memory and host_memory of its own. Raise them, or drop a model.",
        stacklevel=5,
    )
    return found


def _cores(mine: _Report, reports: Sequence[_Report]) -> int:
    """Return one rank's share of its machine's cores."""
    neighbours = [report.cpu_limits for report in reports if report.machine == mine.machine]
    return resources.share_of_cores(mine.cpu_limits, neighbours)


def make_request(
    setup: Setup, device_bytes: int, host_bytes: int, *, shards: int, ranks: int, on_gpu: bool
) -> tuple[list[Pack], Request]:
    """Pack the parameters that are not local, and describe them to the planner."""
    setup, model, config = setup.without_locals(), setup.model, setup.config

    def packed(setup: Setup) -> tuple[list[Pack], dict[str, Any]]:
        """Return the chunks under these settings, and the fields of ``Request`` that follow."""
        infos = setup.infos
        items = [
            Item(_padded(m.param.numel(), m), m.format.working_bytes(1), (m.format, m.optimizer))
            for m in infos
        ]
        chunk_bytes = setup.config._bytes("chunk_size") or search_chunk_bytes(items, device_bytes)
        packs = [
            replace(each, numel=_padded(each.numel, infos[each.items[0]], shards))
            for each in pack(items, chunk_bytes, shards)
        ]
        costs = _costs(setup, packs, piece_limits(chunk_bytes, device_bytes), shards)
        chunk_of = {id(infos[i].param): at for at, each in enumerate(packs) for i in each.items}
        by_block = [[costs[at] for at in _chunks_in(block, chunk_of)] for block in compiled]
        needs = [
            sum(cost.weight_bytes if cost.piece_bytes else cost.window_bytes for cost in each)
            for each in by_block
        ]
        gives = [sum(cost.grad_bytes for cost in each) for each in by_block]
        return packs, {
            "chunks": costs,
            "together_bytes": _together_bytes(model, chunk_of, costs, whole),
            "block_bytes": max(needs, default=0),
            "block_grad_bytes": max(gives, default=0),
        }

    # Only a block that is large enough to be compiled needs all its weights at once.
    compiled = [
        block
        for block in find_blocks(model)
        if config.compile is True
        or (config.compile and on_gpu and sum(p.numel() for p in block.parameters()) >= LEAST_NUMEL)
    ]
    whole = set(compiled)
    module_count = sum(len(list(block.modules())) for block in compiled)
    packs, sizes = packed(setup)
    return packs, Request(
        **sizes,
        block_modules=module_count // max(1, len(compiled)),  # the mean, since blocks may differ
        gradient_count=sum(info.trainable for info in setup.infos) if compiled else 0,
        device_bytes=device_bytes,
        host_bytes=host_bytes,
        shards=shards,
        ranks=ranks,
        state=config.state,
        weights=config.weights,
        alternatives={words: packed(other)[1] for words, other in other_settings(setup).items()},
    )


def _padded(numel: int, info: ParamInfo, shards: int = 1) -> int:
    """Round a size up so that no quantization block spans two parameters or two shards."""
    codec = info.format.codec
    return numel if codec is None else numel + -numel % (codec.block_numel * shards)


def _report(setup: Setup, where: torch.device) -> _Report:
    """Describe this rank's model, settings and free resources to the other ranks."""
    config, infos, folder = setup.config, setup.infos, setup.config._disk_folder()
    description = [
        f"{f}={getattr(config, f)!r}"
        for f in ("state", "weights", "moments", "gradients", "chunk_size", "quantize")
    ]
    description += ["a disk_dir" if folder else "no disk_dir"]
    description += [f"optimizer {type(optimizer).__name__}" for optimizer in setup.optimizers]
    description += [
        f"{m.name} {list(m.param.shape)} ({m.param.dtype} as {m.dtype}, "
        f"{f'optimizer {m.optimizer}' if m.trainable else m.format.codec or 'frozen'})"
        for m in infos
    ]
    description += [
        f"buffer {name} {list(b.shape)} ({b.dtype})" for name, b in setup.model.named_buffers()
    ]

    params = [info.param for info in infos]
    one_memory = resources.shares_host_memory(where)
    held = held_bytes(params, "cpu") + held_bytes(params, "cuda") * one_memory
    host = {name: free * HOST_SHARE + held for name, free in resources.memory_limits().items()}
    gpu, device_bytes = "", int(min(host.values()))
    if where.type == "cuda":
        gpu = str(torch.cuda.get_device_properties(where).uuid)
        freed_bytes = held if one_memory else held_bytes(params, "cuda")
        device_bytes = resources.free_gpu_bytes(where) + freed_bytes
    budgets = {tier: config._bytes(field) for tier, field in _BUDGET_FIELDS.items()}
    disk_bytes = int(resources.free_disk_bytes(folder) * DISK_SHARE) if folder else None
    machine, cpus, card = socket.gethostname(), resources.cpu_limits(), gpu_models.model_at(where)
    return _Report(
        description, machine, gpu, device_bytes, host, disk_bytes, cpus, card, budgets, one_memory
    )


def held_bytes(params: Iterable[nn.Parameter], device_type: str) -> int:
    """Return the bytes of the weights now on this type of device, which ``prepare`` will free."""
    real = (p for p in params if not (lazy.is_lazy(p) or nn.parameter.is_lazy(p)))
    return sum(param.nbytes for param in real if param.device.type == device_type)


def _check_alike(reports: Sequence[_Report], mesh: Mesh) -> None:
    """Raise ``InvalidInput`` at the first difference between the ranks' models or settings."""
    for rank, report in zip(mesh.members, reports, strict=True):
        for first, theirs in zip_longest(
            reports[0].description, report.description, fillvalue="nothing"
        ):
            if first != theirs:
                raise InvalidInput(
                    f"The ranks differ: rank {mesh.members[0]} has {first} where rank {rank} has "
                    f"{theirs}. Build the same model, optimizer and Config on every rank, and "
                    "list rank-local parameters in Config.ignore."
                )


def _budgets(reports: Sequence[_Report]) -> tuple[Sizes, Sizes]:
    """Return the budgets, and what earlier models leave of them.

    Ranks that share a machine or a GPU split it, and all plan for the tightest rank.
    """
    on_gpu = Counter((report.machine, report.gpu) for report in reports)
    whole = [
        Sizes(
            r.budgets[Tier.DEVICE]
            or r.free_device // on_gpu[r.machine, r.gpu] + r.allocated.device,
            r.budgets[Tier.HOST] or _host_share(r, reports) + r.allocated.host,
        )
        for r in reports
    ]
    left = [
        Sizes(sizes.device - r.claimed.device, sizes.host - r.claimed.host)
        for sizes, r in zip(whole, reports, strict=True)
    ]
    return Sizes(*map(min, *whole, whole[0])), Sizes(*map(min, *left, left[0]))


def _host_share(mine: _Report, reports: Sequence[_Report]) -> int:
    """Return one rank's share of its machine's free memory."""
    neighbours = [report.free_host for report in reports if report.machine == mine.machine]
    return int(resources.fair_share(mine.free_host, neighbours))


def _unclaimed_memory(reports: Sequence[_Report]) -> int:
    """Return the least that earlier models leave a rank of a memory that GPU and host share."""
    return min(
        _host_share(r, reports) + sum(r.allocated) - sum(r.claimed) - r.claimed_apart
        for r in reports
        if r.one_memory
    )


def _disk_budget(reports: Sequence[_Report]) -> int | None:
    """Return the least disk budget of any rank, capped by the free space; None with no disk."""
    on_machine = Counter(report.machine for report in reports)
    sizes = [
        min(r.budgets[Tier.DISK] or r.free_disk // on_machine[r.machine], r.free_disk)
        for r in reports
        if r.free_disk is not None
    ]
    return min(sizes, default=None)


def _costs(
    setup: Setup, packs: Sequence[Pack], limits: PieceLimits, shards: int
) -> list[ChunkCost]:
    """Describe each chunk to the planner, with its optimizer's state."""
    infos, optimizers, moments = setup.infos, setup.optimizers, setup.config.moments
    stacks = set(map(id, routed_stacks(setup.model)))

    @functools.cache
    def size_of(at: int, format: StorageFormat) -> StateSize:
        return state_size(optimizers[at], format, moments)

    costs = []
    for each in packs:
        members = [infos[index] for index in each.items]
        first, numels = members[0], [member.param.numel() for member in members]
        cost = format_cost(first.format, each.numel, inexact=any(m.inexact for m in members))
        if first.optimizer is not None:
            size = size_of(first.optimizer, first.format)
            cost = with_optimizer_state(cost, size, moments, each.numel, numels, shards)
            shapes = (member.param.shape for member in members)
            cost = replace(cost, update_flops=update_flops(optimizers[first.optimizer], shapes))
        elif id(first.param) in stacks and numels == [each.numel] and not first.trainable:
            cost = with_pieces(cost, first.format, first.param.shape, limits, shards)
        costs.append(cost)
    return costs


def _together_bytes(
    model: nn.Module, chunk_of: Mapping[int, int], costs: Sequence[ChunkCost], whole: set[nn.Module]
) -> int:
    """Return the most weight bytes that are fetched at once: a module's and its ancestors'.

    A module in ``whole`` is compiled, and so fetches its descendants' weights too.
    """

    def most(module: nn.Module, held: frozenset[int]) -> int:
        held |= {chunk_of[id(p)] for p in module.parameters(module in whole) if id(p) in chunk_of}
        below = (most(child, held) for child in module.children())
        return max([sum(costs[at].window_bytes for at in held), *below])

    return most(model, frozenset())


def _chunks_in(block: nn.Module, chunk_of: Mapping[int, int]) -> set[int]:
    """Return the indices of all the chunks that hold a parameter of this block."""
    return {chunk_of[id(p)] for p in block.parameters() if id(p) in chunk_of}
