"""What the planner is given, and the bytes that a placement costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from overbrim.placement import TERMS_IN_A_SUM, Placement, Tier, held_once


@dataclass(frozen=True)
class ChunkCost:
    """Bytes of one whole chunk, as its storage format and its optimizer give them."""

    weight_bytes: int
    grad_bytes: int
    state_bytes: int  # all but the weights, so with the gradient; 0 if frozen
    scale_bytes: int = 0  # of the state: the scales of 8-bit moments, which never go to disk
    update_bytes: int = 0  # on the device in the step, if the optimizer needs whole tensors there
    arrays: int = 5  # that it is stored as; on disk, each is padded to whole pages
    carry_bytes: int = 0  # on the host, once a step has more than ``TERMS_IN_A_SUM`` micro-batches
    # If it is quantized, the buffer that each use needs, even where ``weight_bytes`` are resident.
    dequantized_bytes: int = 0
    # Off the device, wherever the chunk is: what completes frozen weights that would be rounded.
    frozen_remainder_bytes: int = 0

    @property
    def window_bytes(self) -> int:
        return self.dequantized_bytes or self.weight_bytes


@dataclass(frozen=True, kw_only=True)
class Request:
    chunks: Sequence[ChunkCost]
    # The most weight bytes that one module and its ancestors need at the same time.
    together_bytes: int
    block_bytes: int = 0  # the most that a compiled block needs, all of it before it starts
    block_grad_bytes: int = 0  # the most that a compiled block gives, all of it as it ends
    device_bytes: int
    host_bytes: int
    disk_bytes: int | None = None  # None without a disk_dir
    staged: bool = False  # the disk has its host memory already, outside ``host_bytes``
    reserve_bytes: int = 0
    shards: int = 1
    ranks: int = 1
    state: str = "auto"
    weights: str = "auto"
    accumulates: bool = False  # a step has several micro-batches
    sums_on_device: bool = False  # see ``Plan``
    # For ``DoesNotFit``: a change of settings in words, and the fields that it would change.
    alternatives: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False)

    @property
    def room_bytes(self) -> int:
        """What the device would have left with all the state on it. It may be negative."""
        stored = sum(chunk.weight_bytes + chunk.state_bytes for chunk in self.chunks)
        return self.device_bytes - stored // self.shards

    def carry_bytes(self, micro_batches: int) -> int:
        """Return the host memory that a step of this many micro-batches needs for its sums."""
        needed = micro_batches > TERMS_IN_A_SUM
        return needed * sum(chunk.carry_bytes for chunk in self.chunks) // self.shards


class Bytes(NamedTuple):
    device: int
    host: int
    disk: int


def frozen_remainder_bytes(request: Request, chunk: ChunkCost, placement: Placement) -> int:
    return chunk.frozen_remainder_bytes // (1 if placement.resident else request.shards)


def stored_bytes(request: Request, chunk: ChunkCost, placement: Placement) -> Bytes:
    """Return a chunk's lasting bytes on one rank."""
    remainder = frozen_remainder_bytes(request, chunk, placement)
    stored = chunk.state_bytes + chunk.weight_bytes
    if held_once(placement, chunk.state_bytes > 0, request.ranks):
        stored -= chunk.weight_bytes
    stored //= request.shards
    whole = chunk.weight_bytes * placement.resident
    if placement.tier is Tier.DEVICE:
        return Bytes(whole + stored, remainder, 0)
    whole += chunk.grad_bytes * request.sums_on_device
    if placement.tier is Tier.HOST:
        return Bytes(whole, stored + remainder, 0)
    working = 0 if placement.all_on_disk else chunk.weight_bytes + chunk.grad_bytes
    hosted = (chunk.scale_bytes + working) // request.shards
    return Bytes(whole, hosted + remainder, stored - hosted)
