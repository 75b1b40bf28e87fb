"""What each chunk could give up or gain outside the training plan, and where it would then go."""

from __future__ import annotations

from dataclasses import replace

from overbrim.chunks.chunk import Chunk
from overbrim.config import format_size
from overbrim.engine.placement.migration import Migrator
from overbrim.engine.weights.param_fetcher import ParamFetcher
from overbrim.errors import DoesNotFit
from overbrim.placement import Placement, Plan, Tier
from overbrim.planner.inference import Holding
from overbrim.planner.request import Request
from overbrim.planner.search import least_plan, with_overlap
from overbrim.planner.shortfall import PLENTY_BYTES
from overbrim.planner.spill import PAGE_BYTES, staging_bytes


def window_sizes(request: Request) -> tuple[int, int]:
    """Return the least window for streamed weights, and one with room to prefetch."""
    least = least_plan(request, False, Tier.HOST)
    return least.window_bytes, with_overlap(request, least, PLENTY_BYTES).window_bytes


def holding_of(chunk: Chunk, request: Request, fetcher: ParamFetcher, *, gains: bool) -> Holding:
    """Describe a chunk to the planner, within the user's ``state`` and ``weights``.

    Without ``gains``, it is another model's, and may only give memory up.
    """
    shard, holding = chunk.shard, Holding()
    # A chunk with an unmerged edit cannot move.
    stored_bytes = shard.charges()[Tier.DEVICE] * (chunk.edited is None)
    if shard.trainable and stored_bytes:
        staying_bytes = shard.unallocated_bytes(Tier.DEVICE) + chunk.nbytes * chunk.held_once
        if request.state == "auto":
            holding = Holding(stored_bytes - staying_bytes, stored_bytes)
    if request.weights != "auto":
        return holding
    may_stream = chunk.edited is None and not (chunk.resident and chunk.in_a_graph())
    if may_stream and not shard.trainable and stored_bytes:
        holding = holding._replace(weight_bytes=stored_bytes, weight_host_bytes=stored_bytes)
    elif may_stream and chunk.resident and (holding.state_bytes or not stored_bytes):
        holding = holding._replace(weight_bytes=chunk.nbytes)
    if chunk.resident or not gains:
        return holding
    fetched_bytes = sum(unit.nbytes for unit in fetcher.units_of(chunk))
    if has_own_blocks(chunk):
        missing_bytes = shard.weights.nbytes * (not chunk.placement.resident)
        expanded_bytes = fetched_bytes * (not fetcher.is_read_in_pieces(chunk))
        return holding._replace(missing_bytes=missing_bytes, dequantized_bytes=expanded_bytes)
    return holding._replace(missing_bytes=fetched_bytes)


def has_own_blocks(chunk: Chunk) -> bool:
    """Is the chunk quantized and unsharded, so that its blocks can stay on the device as stored?"""
    return chunk.quantized and chunk.group.size == 1


def without_weights(chunk: Chunk) -> Placement:
    """Return the placement that streams a chunk. Its state is off the device, or about to be."""
    on_device = chunk.shard.tier is Tier.DEVICE
    return Placement(Tier.HOST, False) if on_device else replace(chunk.placement, resident=False)


def off_device(migrator: Migrator) -> tuple[Plan, dict[Chunk, Placement]]:
    """Return the moves that empty the device: to the host, and once that is full to disk."""
    tiers, request, chunks = migrator.tiers, migrator.request, migrator.chunks
    staging = staging_bytes(replace(request, staged=tiers.staging_bytes > 0))
    free_bytes = tiers.on_host.free_bytes + tiers.runtime.spare.nbytes
    if request.one_memory and tiers.device.meter:  # The host may use what the device gives up.
        free_bytes = max(free_bytes, tiers.device.meter.free_bytes())
    sizes = {chunk: chunk.shard.charges()[Tier.DEVICE] for chunk in chunks}
    left_bytes = free_bytes - staging * (sum(sizes.values()) > free_bytes)
    moves, disk_bytes = {}, 0
    for chunk, nbytes in sizes.items():
        if nbytes <= max(left_bytes, 0):
            moves[chunk], left_bytes = without_weights(chunk), left_bytes - nbytes
        else:
            moves[chunk] = Placement(Tier.DISK, False, all_on_disk=True)
            disk_bytes += nbytes + request.chunks[chunk.index].arrays * PAGE_BYTES
    if disk_bytes and not tiers.on_disk.fits(disk_bytes):
        raise DoesNotFit(
            f"Moving this model to the CPU takes {format_size(sum(sizes.values()))} more of "
            f"the host, and {format_size(max(free_bytes, 0))} is left. Nothing has moved. "
            "Raise host_memory, or set disk_dir."
        )
    plan = replace(
        migrator.plan,
        window_bytes=window_sizes(request)[0],
        scratch_bytes=0,
        device_bytes=0,
        disk_bytes=disk_bytes and disk_bytes + tiers.on_disk.used_bytes,
        staging_bytes=staging,
    )
    return plan, moves
