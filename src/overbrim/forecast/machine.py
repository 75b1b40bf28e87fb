"""The machine that a forecast is for: a named card, this one, or else an assumed H100."""

from __future__ import annotations

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import nn

from overbrim.config import Config, format_size
from overbrim.distributed.launch import count_ranks
from overbrim.engine import DISK_SHARE, HOST_SHARE, choose_precision, held_bytes
from overbrim.errors import DoesNotFit
from overbrim.kernels import kernels_for
from overbrim.kernels.coefficients import adam_coefficients
from overbrim.memory.host import host_zeros
from overbrim.optim.host_update import TASK_NUMEL
from overbrim.planner.rates import Rates, rates_for
from overbrim.platform import gpu_models, gpu_rates, resources
from overbrim.platform.gpu_models import GpuModel

# Python, torch, the CUDA libraries and the compilers, in a process that trains on a GPU. Measured:
# 1.64 to 1.95 GiB.
PROCESS_BYTES = 1840 << 20
# What the CUDA context and the engine's slack take of a card.
_CONTEXT_GIB = 1.1
_H100_HOST_BYTES, _H100_HOST_CORES = 125 << 30, 16
_MOST_TASKS, _ROUNDS = 8, 4


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What one rank has."""

    device_bytes: int
    host_bytes: int
    disk_bytes: int | None
    precision: torch.dtype
    rates: Rates  # that plans are chosen with, here as in training
    measured: Rates | None = None  # that times are reported with, if the GPU is here
    assumptions: tuple[str, ...]
    shared_bytes: int | None = None  # of the one memory, if the GPU and the host share it


def find_machine(
    model: nn.Module, config: Config, ranks: int, gpu: GpuModel | None = None
) -> Machine:
    """Return the budgets and rates of a rank: on the named card, or this GPU, or else an H100."""
    is_here = gpu is None and torch.cuda.is_available()
    where = torch.device("cuda", torch.cuda.current_device()) if is_here else torch.device("cpu")
    card, precision, measured = gpu or gpu_models.model_at(where), config.precision, None
    one_memory = resources.shares_host_memory(where)
    if is_here:
        neighbours = min(ranks, torch.cuda.device_count())
        on_gpu, on_host = (held_bytes(model.parameters(), kind) for kind in ("cuda", "cpu"))
        free_device = resources.free_gpu_bytes(where) + on_gpu + on_host * one_memory
        free_host = (resources.free_host_bytes() + on_host + on_gpu * one_memory) // neighbours
        cores = _cores_of_a_rank(neighbours)
        measured, notes = _measured(where, card, cores)
        notes += ["The GPU and the host share one memory, and so do their budgets."] * one_memory
    else:
        neighbours, cores = 1, _H100_HOST_CORES
        free_device = int(round(card.memory_gib - _CONTEXT_GIB, 1) * 2**30)
        free_host = _H100_HOST_BYTES - PROCESS_BYTES
        precision = "bf16" if precision == "auto" else precision
        notes = _assumptions(config, gpu, free_device)
    return Machine(
        device_bytes=config._bytes("device_memory") or free_device,
        host_bytes=config._bytes("host_memory") or int(free_host * HOST_SHARE),
        disk_bytes=_disk_budget(config, neighbours),
        precision=choose_precision(precision, where),
        rates=rates_for(card, max(1, int(cores)), Rates()),
        measured=measured,
        assumptions=tuple(notes),
        shared_bytes=int(free_host * HOST_SHARE) if one_memory else None,
    )


def _assumptions(config: Config, gpu: GpuModel | None, free_bytes: int) -> list[str]:
    """Say what is assumed of a machine that is not here."""
    if gpu is None:
        notes = ["There is no GPU here, so speeds are those of an H100 with 16 host cores a rank."]
        if config.device_memory is None:
            notes.append(
                "No device memory was given, so each rank is assumed to have an 80 GB GPU."
            )
    else:
        notes = [
            f"Times are estimates from the published figures of the {gpu.name}, with 16 host "
            "cores a rank."
        ]
        if (config._bytes("device_memory") or 0) > free_bytes:
            notes.append(
                f"The device memory given is more than its {format_size(free_bytes)} free."
            )
    if config.host_memory is None:
        size = format_size(_H100_HOST_BYTES)
        notes.append(f"No host memory was given, so each rank is assumed to have {size}.")
    return notes


def _measured(where: torch.device, card: GpuModel, cores: float) -> tuple[Rates | None, list[str]]:
    """Return the rates of a rank with ``cores`` here, if they can be measured, and a note."""
    try:
        found = measure_rates(where)
    except (torch.OutOfMemoryError, DoesNotFit):
        return None, [
            "Too little memory is free to measure this machine, so speeds are estimated from the "
            f"figures of the {card.name}."
        ]
    host_rate = found.host_update_bytes_per_second * cores / resources.usable_cores()
    note = f"Speeds were measured on this machine ({torch.cuda.get_device_name(where)})."
    return replace(found, host_update_bytes_per_second=host_rate), [note]


def _disk_budget(config: Config, neighbours: int) -> int | None:
    """Return the disk budget. ``disk_space`` is believed: the disk may be yet to be bought."""
    if (folder := config._disk_folder()) is None:
        return None
    free_bytes = int(resources.free_disk_bytes(folder) * DISK_SHARE) // neighbours
    return config._bytes("disk_space") or free_bytes


def _cores_of_a_rank(neighbours: int) -> float:
    """Split the cores among the ranks here. A launcher may have bound this one to its share."""
    mine = to_split = resources.usable_cores()
    if count_ranks() > 1:
        with contextlib.suppress(OSError):
            to_split = max(mine, resources.usable_cores(os.getppid()))
    return min(mine, to_split / neighbours)


@functools.cache
def measure_rates(where: torch.device) -> Rates:
    """Measure a GPU and its host, once in a process."""
    with torch.inference_mode(False), torch.no_grad():
        half = torch.float16 if choose_precision("auto", where).itemsize == 4 else torch.bfloat16
        pinned = host_zeros(128 << 20, torch.uint8, pin_for=where)
        link, duplex = gpu_rates.link_bytes_per_second(where, pinned)
        found = Rates(
            half_flops_per_second=gpu_rates.matmul_flops_per_second(where, half),
            single_flops_per_second=gpu_rates.matmul_flops_per_second(where, torch.float32),
            device_bytes_per_second=gpu_rates.memory_bytes_per_second(where),
            host_update_bytes_per_second=host_update_bytes_per_second(),
            link_bytes_per_second=link,
            duplex_bytes_per_second=duplex,
            launch_seconds=gpu_rates.launch_seconds(where),
        )
    torch.cuda.empty_cache()
    return found


def host_update_bytes_per_second() -> float:
    """Measure the host's AdamW kernel on every core, over more memory than the caches hold."""
    threads = resources.usable_cores()
    numel = TASK_NUMEL * min(_MOST_TASKS, max(2, threads))
    dtypes = torch.bfloat16, torch.int16, torch.bfloat16, torch.float32, torch.float32
    # Ones, since zeros would decay into denormals, and untouched pages are not yet memory.
    buffers = [host_zeros(numel, dtype).fill_(1) for dtype in dtypes]
    settings = {"lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    settings |= {"decoupled_weight_decay": True, "maximize": False}
    coefficients, adam = adam_coefficients(settings, 1, 1.0), kernels_for(buffers[0]).adam
    tasks = list(zip(*(buffer.chunk(threads) for buffer in buffers), strict=True)) * _ROUNDS
    with ThreadPoolExecutor(threads, "overbrim-measure") as workers:
        seconds = gpu_rates.seconds_each(
            lambda: list(workers.map(lambda task: adam(*task, coefficients), tasks)),
            torch.device("cpu"),
            0.1,
        )
    moved = 2 * sum(buffer.nbytes for buffer in buffers) - buffers[2].nbytes
    return _ROUNDS * moved / seconds
