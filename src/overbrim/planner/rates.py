"""How fast a machine is."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rates:
    """What one rank gets. The defaults are those of an H100 with 16 host cores."""

    # Large matrix products, under sustained load.
    half_flops_per_second: float = 720e12
    single_flops_per_second: float = 50e12
    # Memory traffic, reads and writes together, of a kernel that passes over its data once.
    device_bytes_per_second: float = 2.6e12
    host_update_bytes_per_second: float = 125e9
    # Between host and device: one way alone, and each way when both are busy.
    link_bytes_per_second: float = 41e9
    duplex_bytes_per_second: float = 25.6e9
    # Direct reads and writes in turn, as an update makes them.
    disk_bytes_per_second: float = 1.5e9
    # Between ranks. Never measured: it stands for NVLink within machines and InfiniBand between.
    network_bytes_per_second: float = 150e9
    # From one operator's launch to the next, in eager PyTorch.
    launch_seconds: float = 10e-6
    # How many times the optimizer passes over its state.
    update_passes: float = 1
