"""Decide how one call of a repeated block runs. Training and the forecast apply the same rule."""

from __future__ import annotations

from dataclasses import dataclass

from overbrim.config import Config
from overbrim.planner.activation_profile import Mode

# The fewest tokens in a tile. Fewer would not fill a GPU.
TILE_ROWS = 4096
# A block is tiled if it would save more than this share of a GPU, or this many bytes on a CPU.
TILED_SHARE, CPU_BYTES = 0.3, 1 << 30
# Below this many parameters, or tokens times parameters, compiling gains less than it costs: such
# a block takes under a millisecond on a large GPU.
LEAST_NUMEL, LEAST_WORK = 1 << 23, 1 << 36
WHOLE = ""


def is_long(rows: int) -> bool:
    """Are these enough tokens for two tiles?"""
    return rows >= 2 * TILE_ROWS


@dataclass(frozen=True, kw_only=True)
class BlockPolicy:
    """What ``Config`` and the device allow the blocks of one model to do."""

    forced_mode: Mode | None = None  # the mode that the user named, if any
    compile: str | bool = False  # True, False or "auto"
    may_tile: bool = False
    fp8: bool = False
    selective: bool = False


def block_policy(config: Config, *, on_gpu: bool, overflows: bool = False) -> BlockPolicy:
    """``overflows``: some model state is off the device, so activation memory has another use."""
    forced = None if config.activations == "auto" else Mode(config.activations)
    return BlockPolicy(
        forced_mode=forced,
        compile=config.compile if on_gpu else config.compile is True,
        # fp8 has one scale for a whole tensor, so a tile's result would depend on the tiling.
        may_tile=not config.fp8 and (on_gpu if forced is None else forced is not Mode.KEEP),
        fp8=config.fp8,
        # Without it, fp8 would keep a rounded copy of every weight until backward.
        selective=config.fp8 or (overflows and forced is not Mode.KEEP),
    )


@dataclass(frozen=True)
class BlockPlan:
    """How one call of a block runs."""

    mode: Mode = Mode.KEEP
    tiled: bool = False  # its token-wise parts run on one tile of the tokens at a time
    # The names of the children that may be compiled, and ``WHOLE`` if the block may be one graph.
    compiled: tuple[str, ...] = ()
    fp8: bool = False
    selective: bool = False  # compiled code saves only the results of matmuls and attention


def plan_block(
    policy: BlockPolicy,
    mode: Mode,
    *,
    rows: int,
    numel: int,
    too_large: bool,
    compilable: tuple[str, ...],
) -> BlockPlan:
    """Plan a call on ``rows`` tokens of a block with ``numel`` parameters.

    ``too_large``: untiled, the block would save more than its share of the device.
    ``compilable``: what could be compiled with no hook or mode of the program's noticing.
    """
    tiled = policy.may_tile and is_long(rows) and too_large
    compiled = compilable if not tiled and is_worth_compiling(policy, rows, numel) else ()
    return BlockPlan(mode, tiled, compiled, policy.fp8, policy.selective)


def is_worth_compiling(policy: BlockPolicy, rows: float, numel: int) -> bool:
    if policy.compile == "auto":
        return numel >= LEAST_NUMEL and rows * numel >= LEAST_WORK
    return bool(policy.compile)
