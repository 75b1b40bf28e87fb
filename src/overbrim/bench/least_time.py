"""The least time that a machine's measured rates allow for a step of Overbrim's plan."""

from __future__ import annotations

from typing import Any

from overbrim.bench.workloads import Workload

# AdamW reads a bf16 gradient, and reads and writes a master of 4 bytes and two moments.
_UPDATE_BYTES = {"fp32": 26, "int8": 14}
_WEIGHT_BYTES, _QUANTIZED_BYTES = 2, 0.5


def least_time(
    workload: Workload, flops: float, plan: dict[str, Any], rates: dict[str, float]
) -> dict[str, float]:
    """Return the seconds that the GPU, the host and PCIe each need in a step, and their maximum.

    ``plan`` has the fields of ``stats(model).plan``, and ``rates`` those of ``Rates``.
    """
    on_host, streamed = plan["host_parameters"], plan["streamed_parameters"]
    # A streamed weight goes up for each forward and each backward, and a resident one only after
    # the host has updated it.
    streamed_bytes = streamed * (_QUANTIZED_BYTES if workload.quantize else _WEIGHT_BYTES)
    up = 2 * workload.micro_batches * streamed_bytes + _WEIGHT_BYTES * max(0, on_host - streamed)
    down = _WEIGHT_BYTES * on_host
    update_bytes = _UPDATE_BYTES[workload.moments] * on_host
    needs = {
        "matmul_seconds": flops / rates["half_flops_per_second"],
        "host_seconds": update_bytes / rates["host_update_bytes_per_second"],
        "pcie_seconds": max(
            max(up, down) / rates["link_bytes_per_second"],
            (up + down) / (2 * rates["duplex_bytes_per_second"]),
        ),
    }
    return needs | {"step_seconds": max(needs.values())}
