"""Split one memory into the two budgets, where the GPU and the host share it, as in a DGX Spark.

Offloading to the host frees nothing there. So the host gets only what has to be there, and the
device all the rest. A model that overflows the device is then recomputed, or goes to disk.
"""

from __future__ import annotations

from dataclasses import replace

from overbrim.config import Config, format_size
from overbrim.errors import InvalidInput
from overbrim.planner.request import Request
from overbrim.planner.search import find_plan, with_reserve
from overbrim.planner.shortfall import PLENTY_BYTES


def least_host_bytes(memory_bytes: int) -> int:
    """Return the host's part for what no plan counts on, and for staging the disk's traffic."""
    return memory_bytes // 64


def split_memory(request: Request, memory_bytes: int, config: Config) -> Request:
    """Return the request with budgets that add up to at most ``memory_bytes``.

    A budget that ``config`` states is kept, and the other gets the rest. Stated budgets that are
    more than the memory raise ``InvalidInput``.
    """
    states_device, states_host = config.device_memory is not None, config.host_memory is not None
    stated_bytes = request.device_bytes * states_device + request.host_bytes * states_host
    memory_bytes = max(memory_bytes, 0)
    if stated_bytes > memory_bytes:
        raise InvalidInput(
            f"device_memory and host_memory ask for {format_size(stated_bytes)} together, but the "
            f"GPU and the host share one memory here, with {format_size(memory_bytes)} free for "
            "this rank. Lower them, or leave them unset."
        )
    if states_device:
        rest_bytes = memory_bytes - request.device_bytes
        return replace(request, host_bytes=min(request.host_bytes, rest_bytes))

    def giving_host(nbytes: int) -> Request:
        device_bytes = max(1, min(request.device_bytes, memory_bytes - nbytes))
        return replace(request, device_bytes=device_bytes, host_bytes=nbytes, one_memory=True)

    if states_host:
        return giving_host(request.host_bytes)
    least = giving_host(least_host_bytes(memory_bytes))
    # Settings such as state="host", and frozen remainders, use the host whatever the device has.
    roomy = find_plan(replace(request, device_bytes=PLENTY_BYTES, host_bytes=PLENTY_BYTES))
    whole = giving_host(least.host_bytes + (roomy.host_bytes if roomy else 0))
    return whole if find_plan(with_reserve(whole)) else least
