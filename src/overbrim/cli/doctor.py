"""``overbrim doctor``: what is installed, what this machine has, and how fast it is."""

from __future__ import annotations

import platform
from collections.abc import Iterator

import psutil
import torch
import torch.distributed as dist

import overbrim
from overbrim.cli import terminal
from overbrim.config import format_size
from overbrim.engine import HOST_SHARE, choose_precision
from overbrim.forecast.machine import host_update_bytes_per_second, measure_rates
from overbrim.kernels import triton_problem
from overbrim.planner.one_memory import least_host_bytes
from overbrim.platform import gpu_rates, resources
from overbrim.platform.extras import installed_version

_PACKAGES = (
    *("torch", "numba", "triton", "transformers", "accelerate", "peft"),
    *("datasets", "pyarrow", "tensorboard", "lightning"),
)
Rows = Iterator[tuple[str, str]]


def doctor() -> None:
    """Print the versions, the devices, the default budgets and measured rates."""
    sections = {"Software": _software(), "Host": _host()}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        sections[f"GPU {index}"] = _gpu(torch.device("cuda", index))
    if not torch.cuda.is_available():
        sections["GPU"] = _no_gpu()
    console, failed = terminal.console(), []
    for title, rows in sections.items():
        console.print(title, style="bold")
        try:
            for name, value in rows:
                console.print(f"  {name:<20}{value}")
        except Exception as error:  # A broken driver or compiler is what this command is for.
            console.print(f"  {'failed':<20}{type(error).__name__}: {error}", style="red")
            failed.append(title)
    if failed:
        raise overbrim.OverbrimError(
            f"Could not measure: {', '.join(failed)}. Training would meet the cause shown above."
        )


def _software() -> Rows:
    yield "overbrim", overbrim.__version__
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    for name in _PACKAGES:
        yield name, installed_version(name) or "not installed"
    found = [n for n in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(n)]
    yield "collectives", ", ".join(found) or "none, so one rank only"


def _host() -> Rows:
    cpu, free_bytes = torch.device("cpu"), resources.free_host_bytes()
    yield "cores", f"{resources.usable_cores()} usable"
    total = format_size(psutil.virtual_memory().total)
    yield "memory", f"{format_size(free_bytes)} free of {total}"
    budget_bytes = int(free_bytes * HOST_SHARE)
    if torch.cuda.is_available() and resources.shares_host_memory(torch.device("cuda", 0)):
        budget_bytes = least_host_bytes(budget_bytes)
    yield "host_memory", f"{format_size(budget_bytes)} by default, shared by this machine's ranks"
    yield "AdamW update", _rate(host_update_bytes_per_second())
    if not torch.cuda.is_available():
        yield "fp32 matmuls", _flops(gpu_rates.matmul_flops_per_second(cpu, torch.float32, 512))


def _no_gpu() -> Rows:
    cause = "torch finds no GPU: check the driver and CUDA_VISIBLE_DEVICES"
    yield "none", cause if torch.version.cuda else "this build of torch has no CUDA"
    yield "device_memory", "a pool within host memory; training runs on the CPU, in fp32"


def _gpu(where: torch.device) -> Rows:
    properties = torch.cuda.get_device_properties(where)
    yield "name", f"{properties.name}, CUDA {torch.version.cuda}"
    with torch.cuda.device(where):
        yield from _gpu_memory(where, properties.total_memory)
        yield "precision", str(choose_precision("auto", where)).removeprefix("torch.")
        yield "kernels", _kernels(where)
        found = measure_rates(where)
    yield "16-bit matmuls", _flops(found.half_flops_per_second)
    yield "fp32 matmuls", _flops(found.single_flops_per_second)
    yield "memory bandwidth", _rate(found.device_bytes_per_second)
    yield "PCIe, one way", _rate(found.link_bytes_per_second)
    yield "PCIe, both ways", f"{_rate(found.duplex_bytes_per_second)} each way"


def _gpu_memory(where: torch.device, total_bytes: int) -> Rows:
    budget_bytes, one_memory = resources.free_gpu_bytes(where), resources.shares_host_memory(where)
    yield "memory", format_size(total_bytes) + ", shared with the host" * one_memory
    if one_memory:
        memory_bytes = int(resources.free_host_bytes() * HOST_SHARE)
        budget_bytes = min(budget_bytes, memory_bytes - least_host_bytes(memory_bytes))
    yield "device_memory", f"{format_size(budget_bytes)} by default"


def _kernels(where: torch.device) -> str:
    problem = triton_problem(where)
    return "Triton" if problem is None else f"torch's own operators, which are slower. {problem}"


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:,.1f} GB/s"


def _flops(per_second: float) -> str:
    return f"{per_second / 1e9:,.0f} GFLOP/s"
