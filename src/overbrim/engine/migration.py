"""Change a running engine over to another plan. Where a shard lives is each rank's own affair."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from overbrim.chunks.chunk import Chunk
from overbrim.placement import Placement, Plan, Tier, held_once

if TYPE_CHECKING:
    from overbrim.engine.engine import Engine


def migrate(engine: Engine, placements: Mapping[Chunk, Placement], plan: Plan) -> bool:
    """Move chunks and resize the buffers. Return False, changing nothing, if it is not safe now."""
    param_fetcher = engine.param_fetcher
    moves = {chunk: new for chunk, new in placements.items() if new != chunk.placement}
    if any(c.resident and not new.resident and c.in_a_graph() for c, new in moves.items()):
        return False
    if engine.mesh.size == 1 and any(chunk.edited is not None for chunk in moves):
        return False
    engine.tiers.open_disk(plan)
    engine.grad_reducer.flush()
    engine.grad_reducer.retire_all()
    engine.grad_reducer.gpu_assist.close()
    param_fetcher.finish_arrivals()
    # First without the lock: a collective of the user's may wait for a rank that needs us.
    engine.device.synchronize()
    with engine.transfers.lock:
        param_fetcher.collect_edits(moves)
        engine.device.synchronize()
        param_fetcher.window_bytes, engine.grad_reducer.transit_bytes = (
            plan.window_bytes,
            plan.transit_bytes,
        )
        while param_fetcher.evict_one():
            pass
        for chunk, new in sorted(moves.items(), key=lambda move: _turn(*move)):
            _move(engine, chunk, new)
        engine.transfers.ensure_scratch(plan.scratch_bytes)
        engine.device.synchronize()
        engine.transfers.fence = engine.device.record_event()
    return True


def _turn(chunk: Chunk, new: Placement) -> int:
    """What leaves a tier goes first, to make room for what comes."""
    old = chunk.placement
    if new.tier is Tier.DISK and not old.all_on_disk:
        return 0
    if new.tier is Tier.DEVICE:
        return 2
    return 3 if old.tier is Tier.DISK else 1


def _move(engine: Engine, chunk: Chunk, new: Placement) -> None:
    shard, param_fetcher = chunk.shard, engine.param_fetcher
    shard.move(new, spare_weights=chunk.held_once)
    if chunk.resident and not new.resident:
        param_fetcher.start_streaming(chunk)
    elif new.resident and not chunk.resident:
        param_fetcher.stop_streaming(chunk)
    if engine.mesh.size == 1 and held_once(new, shard.trainable, ranks=1):
        param_fetcher.hold_once(chunk)
    elif chunk.resident:
        param_fetcher.keep_watching(chunk)
