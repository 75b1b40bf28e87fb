"""How long a step takes under a plan.

The host's update, the disk, PCIe, the network and the GPU work side by side. The first forward of
a step is simulated chunk by chunk, since each chunk waits for its own update. Any other pass takes
as long as its busiest resource.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from overbrim.placement import TERMS_IN_A_SUM, Placement, Plan, Tier
from overbrim.planner.activation_profile import Mode, Profile, kept_bytes, offloaded_bytes
from overbrim.planner.rates import BUSY_HOST_SHARE, BUSY_LINK_SHARE, Rates
from overbrim.planner.request import ChunkCost, Request, stored_bytes
from overbrim.planner.update import Deferral, HostWork, Shares, deferral_for, share_out

# Copies that run beside kernels slow them by this share of the copies' time.
_COPY_INTERFERENCE = 0.12
# A gradient on the device is zeroed or added to, copied into its chunk, and read for its norm.
_GRADIENT_PASSES = 4
# Kernel launches for each chunk in a pass: hooks, copies, norms, the update.
_LAUNCHES_PER_CHUNK = 4
# With 8-bit moments the host's update is bound by arithmetic, and takes this much longer a byte.
_INT8_SLOWDOWN = 2.4
# The host aims to take this share of a pass's time, since chunks are not spread evenly over it.
_AHEAD_SHARE = 0.85
# A host whose update is slower than this many times PCIe's duplex rate lacks cores. A faster one is
# bound by its memory, of which a write-back takes as much as the host's own pass.
_SLOW_HOST = 3
# Python's time, in kernel launches, fitted between the hosts of several H100s. For each module of a
# compiled block, in forward and backward; and more if it is recomputed. An adapter is ten modules.
_MODULE_LAUNCHES, _RECOMPUTED_LAUNCHES = (8, 6), (9, 12)
# For each use of a piece, and of a streamed chunk; and for each gradient, in clipping and the step.
_PIECE_LAUNCHES, _FETCH_LAUNCHES, _GRADIENT_LAUNCHES = 140, 50, 12


class _Load:
    """The work that one chunk causes on one rank. What has no other unit is in bytes."""

    def __init__(self, request: Request, chunk: ChunkCost, at: Placement, rates: Rates) -> None:
        weights, trainable, share = chunk.weight_bytes, chunk.state_bytes > 0, 1 / request.shards
        on_host, on_disk = at.tier is not Tier.DEVICE, at.tier is Tier.DISK
        self.weights, self.trainable = weights, trainable
        self.on_host, self.streamed = on_host, not at.resident
        # To make its weights whole: over PCIe, and from other ranks.
        self.upload = weights * share if on_host else 0
        self.gather = weights * (1 - share)
        # To read its weights from disk or write their gradient there, and for its update.
        self.disk_weights = self.upload if at.all_on_disk else 0
        self.disk_update = 2 * stored_bytes(request, chunk, at).disk if trainable and on_disk else 0
        # An update reads and writes everything, but for the gradient, which it only reads.
        touched = (2 * (chunk.state_bytes + weights) - chunk.grad_bytes) * share if trainable else 0
        traffic = touched if chunk.fused else touched * rates.update_passes
        # Its state beside the weights, if part of its update on the host may be deferred.
        self.deferrable = chunk.state_bytes * share if at.tier is Tier.HOST and chunk.fused else 0
        # The update's time on each side, if none of it is deferred.
        self.device_seconds = traffic / rates.device_bytes_per_second
        self.device_seconds += chunk.update_flops / rates.half_flops_per_second
        if not on_host:
            self.host_seconds = 0.0
        elif chunk.update_bytes:  # The device updates it, so its state crosses PCIe once each way.
            self.host_seconds = touched / (2 * rates.duplex_bytes_per_second)
        else:
            slowdown = _INT8_SLOWDOWN if chunk.scale_bytes else 1
            self.device_seconds = 0
            self.host_seconds = (
                slowdown * traffic / rates.host_update_bytes_per_second / BUSY_HOST_SHARE
            )


def _first_forward(
    loads: Sequence[_Load], forward_seconds: float, shares: Shares, rates: Rates
) -> float:
    """Return the time from ``step()`` to the end of the next forward."""
    seconds_per_byte = forward_seconds / max(1, sum(load.weights for load in loads))
    # When each resource has finished its work for the chunks so far.
    device, host = sum(load.device_seconds for load in loads), 0.0
    disk = pcie = network = 0.0
    busy_until = (shares.early + shares.deferred) * sum(load.host_seconds for load in loads)
    for load in loads:
        link = rates.link_bytes_per_second * (BUSY_LINK_SHARE if pcie < busy_until else 1)
        host += load.host_seconds * (shares.early if load.deferrable else 1)
        if load.streamed or load.trainable:
            # An update's disk traffic covers the weights too.
            traffic = load.disk_update or load.disk_weights
            disk += traffic / rates.disk_bytes_per_second
            pcie += load.deferrable * shares.uploaded / link
            pcie += load.deferrable * shares.written_back / rates.duplex_bytes_per_second
            upload = load.upload * (1 - shares.prefetched if load.deferrable else 1)
            pcie = max(pcie, host, disk * bool(traffic)) + upload / link
            network = max(network, pcie * load.on_host)
            network += load.gather / rates.network_bytes_per_second
            device = max(device, network)
        device += load.weights * seconds_per_byte
    return device if loads else forward_seconds


def _pass(compute: float, up: float, down: float, between: float, rates: Rates) -> float:
    """Return the time of a pass of ``compute`` seconds, with these bytes over PCIe and network."""
    both = min(up, down)
    pcie = both / rates.duplex_bytes_per_second
    pcie += (max(up, down) - both) / rates.link_bytes_per_second
    network = between / rates.network_bytes_per_second
    return max(compute + _COPY_INTERFERENCE * min(compute, pcie + network), pcie, network)


def spill_seconds(profile: Profile, spilled_bytes: int, rates: Rates) -> float:
    """Return the time that inputs on disk add to a step, less what their blocks' compute hides."""
    if not spilled_bytes:
        return 0.0
    seconds = spilled_bytes / rates.disk_bytes_per_second
    share = spilled_bytes / sum(block.input_bytes for block in profile.blocks)
    passes = profile.forward_seconds, profile.forward_seconds + profile.backward_seconds
    exposed = sum(max(_COPY_INTERFERENCE * seconds, seconds - share * each) for each in passes)
    return profile.micro_batches * exposed


def _python_seconds(
    request: Request, plan: Plan, blocks: int, recomputed: int, rates: Rates
) -> tuple[float, float]:
    """Return the least time of a forward and a backward: the host has to queue their kernels.

    That bounds blocks with many modules and little arithmetic, as with adapters on a mixture.
    """
    pieces = sum(c.weight_bytes / c.piece_bytes for c in request.chunks if c.expanded_bytes)
    for_pieces = pieces * _PIECE_LAUNCHES / max(1, blocks)
    pairs = zip(request.chunks, plan.placements, strict=True)
    fetches = sum(not (at.resident or chunk.piece_bytes) for chunk, at in pairs) * _FETCH_LAUNCHES
    forward, backward = (
        request.block_modules * (blocks * each + recomputed * more) + blocks * for_pieces + fetches
        for each, more in zip(_MODULE_LAUNCHES, _RECOMPUTED_LAUNCHES, strict=True)
    )
    backward += recomputed * for_pieces
    return forward * rates.launch_seconds, backward * rates.launch_seconds


def _gradient_waits(request: Request, plan: Plan, leaving: float, copies: int) -> float:
    """Return the bytes that must leave while backward waits for a free gradient buffer.

    A compiled block's gradients all arrive as it ends, and each takes ``copies`` buffers.
    """
    if request.ranks > 1 or not (leaving and request.block_grad_bytes):
        return 0.0
    share = leaving / sum(chunk.grad_bytes for chunk in request.chunks)
    return leaving * max(0, 1 - plan.transit_bytes / (copies * share * request.block_grad_bytes))


class _Passes(NamedTuple):
    """The seconds of a step's passes, apart from the wait for the update."""

    forward: float
    first_backward: float
    later_backward: float


def _passes(
    request: Request,
    plan: Plan,
    loads: Sequence[_Load],
    profile: Profile,
    modes: Sequence[Mode],
    rates: Rates,
) -> _Passes:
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
    again = [block.forward_seconds for block, mode in pairs if mode is not Mode.KEEP]
    # A recomputation expands the pieces of quantized experts once more.
    expanded_bytes = sum(c.dequantized_bytes for c in request.chunks if c.piece_bytes)
    expanding = expanded_bytes / rates.device_bytes_per_second / max(1, len(modes))
    backward += sum(again) + len(again) * expanding

    in_python = _python_seconds(request, plan, len(modes), len(again), rates)
    forward, backward = max(forward, in_python[0]), max(backward, in_python[1])

    # A pass that waits for the disk takes as long as its reads and writes.
    reading = sum(x.disk_weights for x in streamed) / rates.disk_bytes_per_second
    writing = sum(x.disk_weights for x in trained) / rates.disk_bytes_per_second

    between = gathered + reduced
    waits = _gradient_waits(request, plan, leaving, 1) / rates.link_bytes_per_second
    first = _pass(backward + waits, fetched + inputs, leaving, between, rates)
    first = max(reading + writing, first)
    # Each later micro-batch uploads the host's gradients, adds to them, and sends them back.
    waits = _gradient_waits(request, plan, leaving, 2) / rates.duplex_bytes_per_second
    later = _pass(backward + waits, fetched + inputs + leaving, leaving, between, rates)
    later = max(reading + 2 * writing, later)
    if plan.sums_on_device:
        later = max(reading, _pass(backward, fetched + inputs, 0, between, rates))
    return _Passes(max(reading, _pass(forward, fetched, inputs, gathered, rates)), first, later)


def _host_work(
    request: Request,
    plan: Plan,
    loads: Sequence[_Load],
    passes: _Passes,
    profile: Profile,
    modes: Sequence[Mode],
    rates: Rates,
) -> HostWork:
    """Describe the host's update to ``planner/update.py``."""
    own, alone = [load for load in loads if load.deferrable], request.ranks == 1
    streams = any(load.streamed for load in own)
    # Deferred passes must end before gradients come down, and streamed weights go up again.
    slack = passes.first_backward
    if plan.sums_on_device and not streams:
        slack += max(0, profile.micro_batches - 2) * (passes.forward + passes.later_backward)
    prefetch_bytes = 0.0
    # A step's only backward has the deferred passes beside it, so their results come too late.
    if alone and own and not streams and 1 < profile.micro_batches <= TERMS_IN_A_SUM:
        # Backward's own uploads must not be late, so they count as if they ran at the duplex rate.
        others = sum(x.upload for x in loads if x.streamed) + offloaded_bytes(profile, modes)
        others += sum(load.upload for load in loads if load.trainable) * (not plan.sums_on_device)
        seconds = passes.first_backward - others / rates.duplex_bytes_per_second
        up = seconds * rates.link_bytes_per_second
        prefetch_bytes = max(0, min(up, kept_bytes(profile, modes)))
    host, duplex = rates.host_update_bytes_per_second, rates.duplex_bytes_per_second
    return HostWork(
        seconds=sum(load.host_seconds for load in own),
        state_bytes=sum(load.deferrable for load in own),
        weight_bytes=sum(load.upload for load in loads if load.streamed or load.trainable),
        link_bytes_per_second=BUSY_LINK_SHARE * rates.link_bytes_per_second * alone,
        write_back_bytes_per_second=duplex * (host < _SLOW_HOST * duplex),
        may_split=not any(chunk.scale_bytes for chunk in request.chunks),
        enough_seconds=_AHEAD_SHARE * passes.forward,
        slack_seconds=_AHEAD_SHARE * slack,
        prefetch_bytes=prefetch_bytes,
    )


def _analyse(
    request: Request, plan: Plan, profile: Profile, modes: Sequence[Mode], rates: Rates
) -> tuple[list[_Load], _Passes, HostWork]:
    chunks = zip(request.chunks, plan.placements, strict=True)
    loads = [_Load(request, chunk, placement, rates) for chunk, placement in chunks]
    passes = _passes(request, plan, loads, profile, modes, rates)
    return loads, passes, _host_work(request, plan, loads, passes, profile, modes, rates)


def step_seconds(
    request: Request, plan: Plan, profile: Profile, modes: Sequence[Mode], rates: Rates
) -> float:
    """Return the time of one step: all its micro-batches, and the update."""
    loads, passes, work = _analyse(request, plan, profile, modes, rates)
    first = max(passes.forward, _first_forward(loads, passes.forward, share_out(work), rates))
    if work.seconds > passes.forward:  # Forward waits for uploads, which offloaded inputs slow.
        first += offloaded_bytes(profile, modes) / rates.duplex_bytes_per_second / 2
    first += request.gradient_count * _GRADIENT_LAUNCHES * rates.launch_seconds  # The GPU idles.
    later = (profile.micro_batches - 1) * (passes.forward + passes.later_backward)
    return first + passes.first_backward + later


def plan_deferral(
    request: Request, plan: Plan, profile: Profile, modes: Sequence[Mode], rates: Rates
) -> Deferral:
    """Return how much of the host's update is to be deferred under this plan."""
    return deferral_for(_analyse(request, plan, profile, modes, rates)[2])
