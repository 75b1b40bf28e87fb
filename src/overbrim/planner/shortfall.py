"""What to say when nothing fits. Every change that is proposed has been planned, and fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from overbrim.config import format_size, parse_size
from overbrim.placement import Plan
from overbrim.planner.request import Request

_MOST_RANKS = 4096
_UNITS = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))
PLENTY_BYTES = 1 << 56


def least(fits: Callable[[int], bool], failing: int, most: int) -> int | None:
    """Bisect for the least number above ``failing`` that fits; None if ``most`` does not."""
    if most <= failing or not fits(most):
        return None
    enough = min(most, max(1, 2 * failing))
    while not fits(enough):
        failing, enough = enough, min(most, 2 * enough)
    while enough - failing > 1:
        middle = (failing + enough) // 2
        failing, enough = (failing, middle) if fits(middle) else (middle, enough)
    return enough


def _least_size(fits: Callable[[int], bool], failing: int) -> str | None:
    """Return the least size that fits, as ``Config`` takes it, rounded up to a tenth of a unit."""
    if not fits(PLENTY_BYTES):
        return None
    enough = max(2 * failing, 1 << 10)
    while not fits(enough):
        enough *= 2
    name, unit = next((each for each in _UNITS if enough >= 2 * each[1]), _UNITS[-1])
    tenths = least(lambda n: fits(n * unit // 10), failing * 10 // unit, enough * 10 // unit + 1)
    return None if tenths is None else f"'{tenths // 10}.{tenths % 10}{name}'"


def remedies(request: Request, fits: Callable[[Request], bool]) -> list[str]:
    """Return changes to the request, each of which is enough alone."""

    changes = _more_memory(request, fits)
    if disk := _least_size(lambda n: fits(replace(request, disk_bytes=n)), request.disk_bytes or 0):
        unset = request.disk_bytes is None
        start = (
            "set disk_dir to a folder with" if unset else "raise disk_space, and the free space, to"
        )
        changes.append(f"{start} {disk}{' free' * unset}")

    replicas = request.ranks // request.shards
    shards = least(
        lambda n: fits(replace(request, shards=n, ranks=n * replicas)), request.shards, _MOST_RANKS
    )
    if shards:
        changes.append(f"use {shards * replicas} ranks with these budgets each")
    freed = {"state": replace(request, state="auto"), "weights": replace(request, weights="auto")}
    alone = [f"leave {name}='auto'" for name, each in freed.items() if fits(each)]
    if not alone and fits(replace(request, state="auto", weights="auto")):
        alone = ["leave state='auto' and weights='auto'"]
    others = request.alternatives.items()
    return changes + alone + [words for words, new in others if fits(replace(request, **new))]


def _more_memory(request: Request, fits: Callable[[Request], bool]) -> list[str]:
    """Propose the least budgets of device and host memory that are enough."""

    def device_size(start: Request) -> str | None:
        return _least_size(lambda n: fits(replace(start, device_bytes=n)), start.device_bytes)

    device = device_size(request)
    if request.one_memory:  # Raising one budget would lower the other.
        return [f"free memory until the device has {device}"] if device else []
    changes = [f"raise device_memory to {device}"] if device else []
    if host := _least_size(lambda n: fits(replace(request, host_bytes=n)), request.host_bytes):
        changes.append(f"raise host_memory to {host}")
    elif device := device_size(replace(request, host_bytes=PLENTY_BYTES)):
        changes += _raise_both(request, fits, device)
    return changes


def _raise_both(request: Request, fits: Callable[[Request], bool], device: str) -> list[str]:
    """Propose raising both budgets, if the host is short too once the device has ``device``."""
    request = replace(request, device_bytes=parse_size(device.strip("'"), "device_memory"))
    if fits(request):
        return []
    host = _least_size(lambda n: fits(replace(request, host_bytes=n)), request.host_bytes)
    return [f"raise device_memory to {device} and host_memory to {host}"]


def describe(request: Request, need: Plan, changes: Sequence[str]) -> str:
    """Word the message of ``DoesNotFit``: each tier's need and budget, then the changes."""
    reserve = request.reserve_bytes
    share = f" ({format_size(reserve)} of it for activations)" if reserve else ""
    tiers = [
        (need.device_bytes + reserve, f"the device{share}", request.device_bytes),
        (need.host_bytes, "the host", request.host_bytes),
    ]
    if request.disk_bytes is not None:
        tiers.append((need.disk_bytes, "disk", request.disk_bytes))
    needs = "; it needs ".join(
        f"{format_size(needed)} on {where} and has {format_size(budget)}"
        for needed, where, budget in tiers
    )
    shared = "The GPU and the host share one memory, so offloading frees none. "
    return (
        f"The model does not fit. Each rank needs {needs}. {shared * request.one_memory}"
        f"Any one of these would fit: {'; '.join(changes)}."
    )
