"""How long a step takes under a plan.

The host's update, the disk, the links and the device work side by side. The first forward of a step
is followed chunk by chunk, since it waits for the update; any other pass takes as long as its
busiest resource.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from overbrim.placement import Plan, Tier
from overbrim.planner.activation_profile import Mode, Profile, offloaded_bytes
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request, stored_bytes

# Copies that run beside kernels take a little memory bandwidth and launch time from them.
_COPY_INTERFERENCE = 0.12
# A gradient on the device is zeroed or added to, copied into its chunk, and read for its norm.
_GRADIENT_PASSES = 4
# Launches for each chunk in a pass: hooks, copies, norms, the update.
_LAUNCHES_PER_CHUNK = 4
# With 8-bit moments the host is bound by arithmetic, and takes this much longer for a byte.
_CODED_SLOWDOWN = 2.4
# The GPU-assisted update adds this share of the link's rate to the host's. It is fitted to steps on
# an H100.
_ASSIST_EFFICIENCY = 0.35


class _Load(NamedTuple):
    """The bytes that one chunk moves, on one rank."""

    weights: int
    update: float  # memory traffic of its update
    on_host: bool
    host_seconds: float  # of its update, with no help
    upload: float  # to make its weights whole: over the link,
    gather: float  # and from other ranks
    streamed: bool
    trainable: bool
    disk_update: int  # traffic of its update, on the disk
    disk_weights: float  # to read its weights from there, or to write their gradient


def _loads(request: Request, plan: Plan, rates: Rates) -> list[_Load]:
    loads, share = [], 1 / request.shards
    for chunk, placement in zip(request.chunks, plan.placements, strict=True):
        weights, trainable = chunk.weight_bytes, chunk.state_bytes > 0
        on_host = placement.tier is not Tier.DEVICE
        # Everything is read and written back, but for the gradient, which is only read.
        touched = 2 * (chunk.state_bytes + weights) - chunk.grad_bytes
        update = touched * share * trainable * rates.update_passes
        upload, gather = weights * share * on_host, weights * (1 - share)
        spilled = 0
        if trainable and placement.tier is Tier.DISK:
            spilled = stored_bytes(request, chunk, placement).disk
        on_disk = 2 * spilled, upload * placement.all_on_disk
        slowdown = _CODED_SLOWDOWN if chunk.scale_bytes else 1
        hosted = on_host, on_host * slowdown * update / rates.host_update_bytes_per_second
        streamed = not placement.resident
        loads.append(_Load(weights, update, *hosted, upload, gather, streamed, trainable, *on_disk))
    return loads


def _share_left_to_host(request: Request, loads: Sequence[_Load], rates: Rates) -> float:
    """The GPU takes slices of the host's update, until the link is as busy as the host."""
    assisted = [load for load in loads if load.on_host and not load.disk_update]
    host = sum(load.host_seconds for load in assisted)
    uploads = (
        sum(x.upload for x in loads if x.streamed or x.trainable) / rates.link_bytes_per_second
    )
    if request.ranks > 1 or rates.update_passes > 1 or host <= uploads:
        return 1.0
    assist_bytes_per_second = _ASSIST_EFFICIENCY * 2 * rates.duplex_bytes_per_second
    link = sum(load.update for load in assisted) / assist_bytes_per_second
    return (link + uploads) / (link + host)


def _first_forward(
    request: Request, loads: Sequence[_Load], forward_seconds: float, rates: Rates
) -> float:
    """From ``step()`` to the end of the next forward."""
    seconds_per_byte = forward_seconds / max(1, sum(load.weights for load in loads))
    device = sum(load.update for load in loads if not load.on_host) / rates.device_bytes_per_second
    host = disk = link = network = 0.0
    share = _share_left_to_host(request, loads, rates)
    for load in loads:
        host += load.host_seconds * share
        if load.streamed or load.trainable:
            # An update only reads the gradient, which leaves just the time to fetch the weights.
            traffic = load.disk_update or load.disk_weights
            disk += traffic / rates.disk_bytes_per_second
            link = max(link, host, disk * bool(traffic)) + load.upload / rates.link_bytes_per_second
            network = max(network, link * load.on_host)
            network += load.gather / rates.network_bytes_per_second
            device = max(device, network)
        device += load.weights * seconds_per_byte
    return device if loads else forward_seconds


def _pass(compute: float, up: float, down: float, between: float, rates: Rates) -> float:
    both = min(up, down)
    link = both / rates.duplex_bytes_per_second
    link += (max(up, down) - both) / rates.link_bytes_per_second
    network = between / rates.network_bytes_per_second
    return max(compute + _COPY_INTERFERENCE * min(compute, link + network), link, network)


def spill_seconds(profile: Profile, spilled_bytes: int, rates: Rates) -> float:
    """Return what spilled inputs add to a step. A block hides its own input's write and read."""
    if not spilled_bytes:
        return 0.0
    seconds = spilled_bytes / rates.disk_bytes_per_second
    share = spilled_bytes / sum(block.input_bytes for block in profile.blocks)
    passes = profile.forward_seconds, profile.forward_seconds + profile.backward_seconds
    exposed = sum(max(_COPY_INTERFERENCE * seconds, seconds - share * each) for each in passes)
    return profile.micro_batches * exposed


def step_seconds(
    request: Request, plan: Plan, profile: Profile, modes: Sequence[Mode], rates: Rates
) -> float:
    loads = _loads(request, plan, rates)
    streamed = [load for load in loads if load.streamed]
    trained = [load for load in loads if load.trainable]
    fetched, gathered = sum(x.upload for x in streamed), sum(x.gather for x in streamed)
    gradients, leaving = sum(x.weights for x in trained), sum(x.upload for x in trained)
    replicas = request.ranks // request.shards
    reduced = sum(x.gather for x in trained) + 2 * gradients / request.shards * (1 - 1 / replicas)
    inputs = offloaded_bytes(profile, modes)

    launches = len(loads) * _LAUNCHES_PER_CHUNK * rates.launch_seconds
    launches += sum(c.dequantized_bytes for c in request.chunks) / rates.device_bytes_per_second
    forward = profile.forward_seconds + launches
    backward = profile.backward_seconds + launches
    backward += _GRADIENT_PASSES * gradients / rates.device_bytes_per_second
    pairs = zip(profile.blocks, modes, strict=True)
    backward += sum(block.forward_seconds for block, mode in pairs if mode is not Mode.KEEP)

    # A pass that waits for the disk takes as long as its reads and writes.
    reading = sum(x.disk_weights for x in streamed) / rates.disk_bytes_per_second
    writing = sum(x.disk_weights for x in trained) / rates.disk_bytes_per_second

    later_forward = max(reading, _pass(forward, fetched, inputs, gathered, rates))
    first = max(later_forward, _first_forward(request, loads, later_forward, rates))
    between = gathered + reduced
    first += max(reading + writing, _pass(backward, fetched + inputs, leaving, between, rates))
    # Accumulating brings each host gradient up, to be added to.
    later = _pass(backward, fetched + inputs + leaving, leaving, between, rates)
    later = max(reading + 2 * writing, later)
    if plan.sums_on_device:
        later = max(reading, _pass(backward, fetched + inputs, 0, between, rates))
    return first + (profile.micro_batches - 1) * (later_forward + later)
