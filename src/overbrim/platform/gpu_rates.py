"""Quick measurements of a GPU. Together they take about a second and 0.5 GiB."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def seconds_each(work: Callable[[], object], where: torch.device, duration_seconds: float) -> float:
    """Return the mean time of ``work``, repeated for about this long after one call to warm up."""

    def timed(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            work()
        if where.type == "cuda":
            torch.cuda.synchronize(where)
        return (time.perf_counter() - started) / count

    timed(1)
    return timed(max(3, int(duration_seconds / timed(3))))


def matmul_flops_per_second(where: torch.device, dtype: torch.dtype, size: int = 4096) -> float:
    """Measure large matmuls in this dtype."""
    # Random operands and a long burst, since both draw the power that lowers a GPU's clock.
    generator = torch.Generator(where).manual_seed(0)
    inputs = torch.randn(2 * size, size, generator=generator, dtype=dtype, device=where)
    weight, out = inputs[:size].clone(), torch.empty_like(inputs)
    duration_seconds = 0.4 if dtype.itemsize == 2 else 0.05
    seconds = seconds_each(lambda: torch.mm(inputs, weight.T, out=out), where, duration_seconds)
    return 4 * size**3 / seconds


def memory_bytes_per_second(where: torch.device, nbytes: int = 256 << 20) -> float:
    """Measure the memory traffic, reads and writes together, of an in-place pointwise kernel."""
    buffer = torch.ones(nbytes // 4, dtype=torch.float32, device=where)
    return 2 * nbytes / seconds_each(buffer.neg_, where, 0.03)


def launch_seconds(where: torch.device) -> float:
    """Measure the host's time for each operator of a layer too small to keep the GPU busy."""
    x = torch.ones(8, 8, dtype=torch.float32, device=where)

    def layer() -> Tensor:
        return x + F.silu(F.linear(F.layer_norm(x, (8,)), x))

    return statistics.median(seconds_each(layer, where, 0.01) for _ in range(15)) / 4


def link_bytes_per_second(where: torch.device, pinned: Tensor) -> tuple[float, float]:
    """Measure PCIe: the rate of uploads alone, and of each direction when both are busy."""
    source, target = pinned.chunk(2)
    arriving, leaving = torch.zeros_like(pinned, device=where).chunk(2)
    torch.cuda.synchronize(where)
    upward, downward = torch.cuda.Stream(where), torch.cuda.Stream(where)

    def up() -> None:
        with torch.cuda.stream(upward):
            arriving.copy_(source, non_blocking=True)

    def both() -> None:
        up()
        with torch.cuda.stream(downward):
            target.copy_(leaving, non_blocking=True)

    alone, together = seconds_each(up, where, 0.05), seconds_each(both, where, 0.05)
    return source.nbytes / alone, source.nbytes / together
