"""How fast a machine is. Training and the forecast both plan with the result of ``rates_for``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from overbrim.platform.gpu_models import H100, GpuModel

# With this many threads, the host's update is bound by memory bandwidth.
_THREADS_TO_FILL_MEMORY = 12
# While the host's update and PCIe share the host's memory, they keep these shares of their rates.
BUSY_HOST_SHARE, BUSY_LINK_SHARE = 0.85, 0.8
# The host's rate is corrected by the median of so many steps.
STEPS_TO_CORRECT = 3
_MOST_DUPLEX_SHARE = 0.7


@dataclass(frozen=True, kw_only=True)
class Rates:
    """What one rank gets. The defaults were measured on an H100 with 16 host cores."""

    # Large matmuls, under sustained load.
    half_flops_per_second: float = 720e12
    single_flops_per_second: float = 50e12
    # Memory traffic, reads and writes together, of a kernel that passes over its data once.
    device_bytes_per_second: float = 2.6e12
    host_update_bytes_per_second: float = 125e9
    # PCIe: one direction alone, and each direction when both are busy.
    link_bytes_per_second: float = 41e9
    duplex_bytes_per_second: float = 25.6e9
    # Direct reads and writes in turn, as an update makes them.
    disk_bytes_per_second: float = 1.5e9
    # Between ranks. Never measured: it stands for NVLink within machines and InfiniBand between.
    network_bytes_per_second: float = 150e9
    # From one operator's launch to the next, in eager PyTorch.
    launch_seconds: float = 10e-6
    # How often an optimizer with no fused kernel passes over its state: once for each operator.
    update_passes: float = 10

    def flops_per_second(self, itemsize: int) -> float:
        return self.half_flops_per_second if itemsize <= 2 else self.single_flops_per_second


def update_threads(cores: int) -> int:
    """Return how many of a rank's cores run the host's update. The next forward needs the rest."""
    return cores - cores // 8


def rates_for(card: GpuModel, cores: int, h100: Rates) -> Rates:
    """Scale the rates of an H100 by a card's published figures, and by a rank's host cores.

    Nothing is measured, so equal machines start with equal plans. The optimizer is described by
    each chunk's ``ChunkCost``, since a model may have several.
    """
    pcie = 2.0 ** (card.pcie_generation - H100.pcie_generation)
    half = card.half_teraflops / H100.half_teraflops
    single = card.single_teraflops / H100.single_teraflops
    memory = card.memory_gigabytes_per_second / H100.memory_gigabytes_per_second
    host = min(1, update_threads(cores) / _THREADS_TO_FILL_MEMORY)
    return replace(
        h100,
        half_flops_per_second=h100.half_flops_per_second * half,
        single_flops_per_second=h100.single_flops_per_second * single,
        device_bytes_per_second=h100.device_bytes_per_second * memory,
        host_update_bytes_per_second=h100.host_update_bytes_per_second * host,
        link_bytes_per_second=h100.link_bytes_per_second * pcie,
        duplex_bytes_per_second=h100.duplex_bytes_per_second * pcie,
    )


def corrected(rates: Rates, host: Sequence[float], link: Sequence[float], off: float) -> Rates:
    """Replace the rates that steps have shown to be ``off`` by a factor. Each list has one a step.

    ``host`` is the update's rate beside PCIe's copies, which varies, and is low in the first step.
    ``link`` is that of the fastest upload, which tells only whether duplex copies must be slower.
    """

    def factor(seen: float, assumed: float) -> float:
        return seen / assumed if max(seen / assumed, assumed / seen) > off else 1

    host_rate, link_rate = rates.host_update_bytes_per_second, rates.link_bytes_per_second
    if len(host) >= STEPS_TO_CORRECT:
        host_rate *= factor(median(host), BUSY_HOST_SHARE * host_rate)
    link_rate *= factor(max(link, default=link_rate), link_rate)
    return replace(
        rates,
        host_update_bytes_per_second=host_rate,
        link_bytes_per_second=link_rate,
        duplex_bytes_per_second=min(rates.duplex_bytes_per_second, _MOST_DUPLEX_SHARE * link_rate),
    )
