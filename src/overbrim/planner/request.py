"""What the planner is given, and the bytes that a chunk's placement costs in each tier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from overbrim.placement import TERMS_IN_A_SUM, Placement, Tier, held_once


@dataclass(frozen=True)
class ChunkCost:
    """What one unsharded chunk costs, given its storage format and its optimizer."""

    weight_bytes: int
    grad_bytes: int
    state_bytes: int  # the gradient, the rest of the master and optimizer state; 0 if frozen
    scale_bytes: int = 0  # the part of those that scales 8-bit moments, and never goes to disk
    # Its optimizer runs Overbrim's Adam kernel, which passes over the state once.
    fused: bool = True
    # If its optimizer works on whole tensors: their bytes on the device, and its matmuls' FLOPs.
    update_bytes: int = 0
    update_flops: int = 0
    arrays: int = 5  # how many arrays store it; on disk, each is padded to whole pages
    # The host memory of fp32 gradient sums, for steps of over ``TERMS_IN_A_SUM`` micro-batches.
    carry_bytes: int = 0
    # If it is quantized, the buffer that each use needs, even where ``weight_bytes`` are resident.
    dequantized_bytes: int = 0
    # The low bits of frozen weights that the working dtype rounds. They are never on the device.
    frozen_remainder_bytes: int = 0
    # If it is a frozen stack that is read in pieces: a piece's experts, its stored bytes, and the
    # buffer that it is dequantized into, which all pieces share.
    piece_experts: int = 0
    piece_bytes: int = 0
    expanded_bytes: int = 0

    @property
    def window_bytes(self) -> int:
        """The device memory that its weights take while they are fetched for a use."""
        return self.piece_bytes or self.dequantized_bytes or self.weight_bytes


@dataclass(frozen=True, kw_only=True)
class Request:
    """A model's chunks, one rank's budgets, and the user's choices."""

    chunks: Sequence[ChunkCost]
    # The most weight bytes that one module and its ancestors need at the same time.
    together_bytes: int
    # A compiled block's weights, which are all fetched before it starts. It includes the pieces of
    # its experts, which backward uses again right after a recomputation.
    block_bytes: int = 0
    block_grad_bytes: int = 0  # a compiled block's gradients, which all arrive as it ends
    # What Python's time in a step grows with: the modules in a compiled block, and the gradients.
    block_modules: int = 0
    gradient_count: int = 0
    device_bytes: int
    host_bytes: int
    disk_bytes: int | None = None  # None without a disk_dir
    # The GPU and the host share a memory, and ``device_bytes`` is all that the host leaves of it.
    one_memory: bool = False
    staged: bool = False  # the disk's staging buffers exist already, outside ``host_bytes``
    reserve_bytes: int = 0  # of ``device_bytes``, for activations
    shards: int = 1  # the ranks that one copy of the state is sharded over
    ranks: int = 1
    state: str = "auto"
    weights: str = "auto"
    accumulates: bool = False  # a step has several micro-batches
    sums_on_device: bool = False  # see ``Plan``
    # For ``DoesNotFit``: a change of settings in words, and the fields that it would change.
    alternatives: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False)

    @property
    def expanded_bytes(self) -> int:
        """The part of the window in which a piece is dequantized."""
        return max((chunk.expanded_bytes for chunk in self.chunks), default=0)

    @property
    def room_bytes(self) -> int:
        """What the device would have left with all the state on it. It may be negative."""
        stored = sum(chunk.weight_bytes + chunk.state_bytes for chunk in self.chunks)
        return self.device_bytes - stored // self.shards

    def carry_bytes(self, micro_batches: int) -> int:
        """Return the host memory of fp32 gradient sums, in a step of this many micro-batches."""
        needed = micro_batches > TERMS_IN_A_SUM
        return needed * sum(chunk.carry_bytes for chunk in self.chunks) // self.shards

    def device_carry_bytes(self, micro_batches: int) -> int:
        """Return the part of those sums that is planned on the device: all, in one memory."""
        return self.carry_bytes(micro_batches) * self.one_memory


class Bytes(NamedTuple):
    device: int
    host: int
    disk: int


def frozen_remainder_bytes(request: Request, chunk: ChunkCost, placement: Placement) -> int:
    """Return one rank's part of those bytes: a resident frozen chunk is not sharded."""
    return chunk.frozen_remainder_bytes // (1 if placement.resident else request.shards)


def stored_bytes(request: Request, chunk: ChunkCost, placement: Placement) -> Bytes:
    """Return the bytes that a chunk holds between steps, on one rank."""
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
