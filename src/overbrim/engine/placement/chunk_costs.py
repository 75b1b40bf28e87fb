"""Describe a chunk to the planner: the bytes of its storage format and its optimizer's state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch.optim import Optimizer

from overbrim.chunks.storage_format import StorageFormat
from overbrim.optim.moments import scale_numel
from overbrim.optim.state_size import StateSize
from overbrim.planner.packing import PieceLimits
from overbrim.planner.request import ChunkCost


def format_cost(format: StorageFormat, numel: int, *, inexact: bool = False) -> ChunkCost:
    """Return a chunk's cost with no optimizer. ``inexact``: its dtype rounds frozen weights."""
    return ChunkCost(
        weight_bytes=format.stored_bytes(numel),
        grad_bytes=format.grad_bytes(numel),
        state_bytes=format.grad_bytes(numel) + format.remainder_bytes(numel),
        arrays=format.array_count,
        carry_bytes=format.carry_bytes(numel),
        frozen_remainder_bytes=format.with_remainder().remainder_bytes(numel) * inexact,
        dequantized_bytes=format.buffer_bytes(numel) if format.codec else 0,
    )


def with_pieces(
    cost: ChunkCost, format: StorageFormat, shape: torch.Size, limits: PieceLimits, shards: int
) -> ChunkCost:
    """Cut a chunk that is one frozen stack into the fewest pieces that keep near the limits.

    It stays whole unless each rank's shard is whole experts, and each expert is whole blocks.
    """
    experts, numel = shape[0], shape[1:].numel()
    if experts % shards or (format.codec is not None and numel % format.codec.block_numel):
        return cost
    whole_bytes = format.working_bytes(shape.numel())
    pieces = max(
        -(-cost.weight_bytes // limits.stored_bytes), -(-whole_bytes // limits.working_bytes)
    )
    count = -(-experts // shards // pieces) * shards
    return replace(
        cost,
        piece_experts=count,
        piece_bytes=format.stored_bytes(count * numel),
        expanded_bytes=format.working_bytes(count * numel) if format.codec else 0,
    )


def with_optimizer_state(
    cost: ChunkCost, size: StateSize, moments: str, numel: int, params: Sequence[int], shards: int
) -> ChunkCost:
    """Add one optimizer's state to a chunk of ``numel`` elements. ``params`` has their sizes."""
    scales = shards * scale_numel(moments, numel // shards, len(params)) if size.fused else 0
    scale_bytes = scales * torch.int16.itemsize
    return replace(
        cost,
        state_bytes=cost.state_bytes + numel * size.itemsize + scale_bytes,
        scale_bytes=cost.scale_bytes + scale_bytes,
        arrays=cost.arrays + size.arrays * (1 if size.fused else len(params)),
        update_bytes=max(cost.update_bytes, max(params) * size.update_itemsize),
        fused=cost.fused and size.fused,
    )


def update_flops(optimizer: Optimizer, shapes: Iterable[torch.Size]) -> int:
    """Count the matmuls in an update of these parameters: those of Muon's Newton-Schulz steps."""
    if not isinstance(optimizer, torch.optim.Muon):
        return 0
    each_step = sum(2 * min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes)
    return optimizer.defaults["ns_steps"] * each_step
