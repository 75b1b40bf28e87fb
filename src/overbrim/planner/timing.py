"""How long a step takes under a plan.

The host's update, the disk, PCIe, the network and the GPU work side by side. The first forward of
a step is simulated chunk by chunk, since each chunk waits for its own update. Any other pass takes
as long as its busiest resource.
"""

from __future__ import annotations

from collections.abc import Sequence

from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.activation_profile import Mode, Profile, offloaded_bytes
from overbrim.planner.rates import Rates
from overbrim.planner.request import ChunkCost, Request, stored_bytes

# Copies that run beside kernels slow them by this share of the copies' time.
_COPY_INTERFERENCE = 0.12
# A gradient on the device is zeroed or added to, copied into its chunk, and read for its norm.
_GRADIENT_PASSES = 4
# Kernel launches for each chunk in a pass: hooks, copies, norms, the update.
_LAUNCHES_PER_CHUNK = 4
# With 8-bit moments the host's update is bound by arithmetic, and takes this much longer a byte.
_INT8_SLOWDOWN = 2.4
# The GPU-assisted update adds this share of PCIe's rate to the host's. Fitted on an H100.
_ASSIST_EFFICIENCY = 0.35
# Python's time, in kernel launches, fitted between the hosts of several H100s. For each module of a
# compiled block: in forward, backward, and a recomputation. An adapter adds about ten modules.
_MODULE_LAUNCHES = 8, 6, 12
# For each use of a piece of a stack; and for each gradient, in clipping and ``step()``.
_PIECE_LAUNCHES, _GRADIENT_LAUNCHES = 140, 12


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
        # The memory traffic of the host's update, if the GPU may take slices of it.
        self.assisted = traffic if on_host and chunk.fused and not on_disk else 0
        # The update's time on each side, if the GPU does not assist.
        self.device_seconds = traffic / rates.device_bytes_per_second
        self.device_seconds += chunk.update_flops / rates.half_flops_per_second
        if not on_host:
            self.host_seconds = 0.0
        elif chunk.update_bytes:  # The device updates it, so its state crosses PCIe once each way.
            self.host_seconds = touched / (2 * rates.duplex_bytes_per_second)
        else:
            slowdown = _INT8_SLOWDOWN if chunk.scale_bytes else 1
            self.device_seconds = 0
            self.host_seconds = slowdown * traffic / rates.host_update_bytes_per_second


def _share_left_to_host(request: Request, loads: Sequence[_Load], rates: Rates) -> float:
    """Return the share of its update that the host does itself.

    The GPU takes slices of that update, until PCIe is as busy as the host.
    """
    host = sum(load.host_seconds for load in loads if load.assisted)
    uploaded_bytes = sum(load.upload for load in loads if load.streamed or load.trainable)
    uploads = uploaded_bytes / rates.link_bytes_per_second
    if request.ranks > 1 or host <= uploads:
        return 1.0
    assist_bytes_per_second = _ASSIST_EFFICIENCY * 2 * rates.duplex_bytes_per_second
    pcie = sum(load.assisted for load in loads) / assist_bytes_per_second
    return (pcie + uploads) / (pcie + host)


def _first_forward(
    request: Request, loads: Sequence[_Load], forward_seconds: float, rates: Rates
) -> float:
    """Return the time from ``step()`` to the end of the next forward."""
    seconds_per_byte = forward_seconds / max(1, sum(load.weights for load in loads))
    # When each resource has finished its work for the chunks so far.
    device, host = sum(load.device_seconds for load in loads), 0.0
    disk = pcie = network = 0.0
    share = _share_left_to_host(request, loads, rates)
    for load in loads:
        host += load.host_seconds * (share if load.assisted or load.disk_update else 1)
        if load.streamed or load.trainable:
            # An update's disk traffic covers the weights too.
            traffic = load.disk_update or load.disk_weights
            disk += traffic / rates.disk_bytes_per_second
            pcie = max(pcie, host, disk * bool(traffic)) + load.upload / rates.link_bytes_per_second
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
    request: Request, blocks: int, recomputed: int, rates: Rates
) -> tuple[float, float]:
    """Return the least time of a forward and a backward: the host has to queue their kernels.

    That bounds blocks with many modules and little arithmetic, as with adapters on a mixture.
    """
    pieces = sum(c.weight_bytes / c.piece_bytes for c in request.chunks if c.expanded_bytes)
    for_pieces = pieces * _PIECE_LAUNCHES / max(1, blocks)
    forward, backward, again = (
        (request.block_modules * each + for_pieces) * rates.launch_seconds
        for each in _MODULE_LAUNCHES
    )
    return blocks * forward, blocks * backward + recomputed * again


def step_seconds(
    request: Request, plan: Plan, profile: Profile, modes: Sequence[Mode], rates: Rates
) -> float:
    """Return the time of one step: all its micro-batches, and the update."""
    chunks = zip(request.chunks, plan.placements, strict=True)
    loads = [_Load(request, chunk, placement, rates) for chunk, placement in chunks]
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

    in_python = _python_seconds(request, len(modes), len(again), rates)
    forward, backward = max(forward, in_python[0]), max(backward, in_python[1])

    # A pass that waits for the disk takes as long as its reads and writes.
    reading = sum(x.disk_weights for x in streamed) / rates.disk_bytes_per_second
    writing = sum(x.disk_weights for x in trained) / rates.disk_bytes_per_second

    later_forward = max(reading, _pass(forward, fetched, inputs, gathered, rates))
    first = max(later_forward, _first_forward(request, loads, later_forward, rates))
    first += request.gradient_count * _GRADIENT_LAUNCHES * rates.launch_seconds  # The GPU idles.
    between = gathered + reduced
    first += max(reading + writing, _pass(backward, fetched + inputs, leaving, between, rates))
    # Each later micro-batch uploads the host's gradients, adds to them, and sends them back.
    later = _pass(backward, fetched + inputs + leaving, leaving, between, rates)
    later = max(reading + 2 * writing, later)
    if plan.sums_on_device:
        later = max(reading, _pass(backward, fetched + inputs, 0, between, rates))
    return first + (profile.micro_batches - 1) * (later_forward + later)
