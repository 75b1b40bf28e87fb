"""The grouped matmuls of ``routed``, in Triton. See Note [Routed rows].

torch's grouped matmul cannot start at a row that only the GPU knows, as a piece of a stack must.
It also needs its input copied for each choice, and before Hopper it loops on the host.
"""

# Triton reads annotations as its own types, so kernels carry none but ``constexpr``.
# mypy: disable-error-code="no-untyped-def"

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from overbrim.kernels.launcher import Launcher
from overbrim.kernels.routed import Routing

# Hopper's tiles need this much shared memory.
_LARGE_SHARED_BYTES = 200 << 10
_THIN = 64  # An adapter's rank, or a bias, is at most this wide.


class Tile(NamedTuple):
    """One program's part of a result, and how it is computed."""

    height: int
    width: int
    depth: int  # of one step along the summed dimension
    warps: int
    stages: int
    per_processor: int = 1  # programs that share a multiprocessor


@functools.cache
def _processors(where: torch.device) -> tuple[int, int]:
    """Return how many multiprocessors a GPU has, and the shared memory of one program."""
    found: Any = torch.cuda.get_device_properties(where)
    return found.multi_processor_count, found.shared_memory_per_block_optin


@functools.cache
def _tile(where: torch.device, itemsize: int, width: int, *, is_outer: bool) -> Tile:
    """Choose by rule: autotuning would cost seconds, and make rounding vary between runs."""
    thin = max(16, triton.next_power_of_2(width))
    if itemsize > 2:
        return Tile(64, min(64, thin), 32, 4, 2, 4)
    if width <= _THIN:
        return Tile(128, thin, 64, 4, 3, 2) if is_outer else Tile(64, thin, 64, 4, 4, 4)
    if _processors(where)[1] < _LARGE_SHARED_BYTES:
        return Tile(128, 128, 32, 4, 3, 2)
    return Tile(128, 256, 64, 8, 4)


def _precision(x: Tensor) -> str:
    exact = x.itemsize > 2 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if exact else "tf32"


def _options(tile: Tile) -> dict[str, Any]:
    sizes = {"HEIGHT": tile.height, "WIDTH": tile.width, "DEPTH": tile.depth}
    return sizes | {"num_warps": tile.warps, "num_stages": tile.stages}


@triton.jit(do_not_specialize=["count"])
def _sort(chosen, order, offsets, count, STEP: tl.constexpr):
    # Each program reads all the choices twice: to find its expert's first row, and to fill them.
    expert, along = tl.program_id(0), tl.arange(0, STEP)
    earlier = tl.zeros([STEP], tl.int32)
    for start in range(0, count, STEP):
        at = start + along
        earlier += (tl.load(chosen + at, at < count, other=expert) < expert).to(tl.int32)
    row = tl.sum(earlier)
    tl.store(offsets + expert, row)
    for start in range(0, count, STEP):
        at = start + along
        mine = (at < count) & (tl.load(chosen + at, at < count) == expert)
        tl.store(order + row + tl.cumsum(mine.to(tl.int32)) - 1, at, mine)
        row += tl.sum(mine.to(tl.int32))


def sort(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """As ``routed.sort``, in one launch, where torch's sort and search take several."""
    order = torch.empty_like(chosen, dtype=torch.int64)
    offsets = chosen.new_empty(experts + 1, dtype=torch.int32)
    with torch.cuda.device_of(chosen):
        _sort[(experts + 1,)](chosen, order, offsets, chosen.numel(), STEP=4096, num_warps=16)
    return order, offsets


@triton.jit
def _add_product(
    total, lines, columns, inside, depth, column_step,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add the product of contiguous ``lines`` and strided ``columns``, both given by pointers."""
    along = tl.arange(0, DEPTH)
    left = lines[:, None] + along[None, :]
    right = columns[None, :] + along[:, None] * column_step
    for start in range(0, depth, DEPTH):
        if EVEN:
            a, b = tl.load(left), tl.load(right, inside[None, :], other=0.0)
        else:
            within = along < depth - start
            a = tl.load(left, within[None, :], other=0.0)
            b = tl.load(right, within[:, None] & inside[None, :], other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        left += DEPTH
        right += DEPTH * column_step
    return total


# The flags are values at run time, so that few variants have to be compiled.
@Launcher
@triton.jit(
    do_not_specialize=["experts", "top_k", "by_token", "by_choice"],
    do_not_specialize_on_alignment=["offsets"],
)
def _matmul(
    x, weights, low, up, out, order, offsets, experts, top_k, by_token, by_choice,
    depth, width, rank, weights_e, weights_k, weights_n, up_e, up_r, up_n,
    EXPERTS: tl.constexpr, RANK_STEP: tl.constexpr, EVEN: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    # The host does not know how many tiles there are, so a fixed number of programs share them.
    each = tl.arange(0, EXPERTS)
    firsts = tl.load(offsets + each, each < experts, other=0)
    bands = tl.cdiv(tl.load(offsets + each + 1, each < experts, other=0) - firsts, HEIGHT)
    bands_until, across = tl.cumsum(bands), tl.cdiv(width, WIDTH)
    for tile in range(tl.program_id(0), tl.sum(bands) * across, tl.num_programs(0)):
        band = tile // across
        earlier = bands_until <= band
        expert = tl.sum(earlier.to(tl.int32))
        first = tl.load(offsets + expert) + (band - tl.sum(tl.where(earlier, bands, 0))) * HEIGHT
        end = tl.load(offsets + expert + 1)
        # Rows past the expert's last repeat it, and are not stored.
        rows = tl.minimum(first + tl.arange(0, HEIGHT), end - 1)
        choices = tl.load(order + rows).to(tl.int32)
        lines = tl.where(by_token != 0, choices // top_k, rows).to(tl.int64)
        columns = tile % across * WIDTH + tl.arange(0, WIDTH)
        inside = columns < width

        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        matrix = weights + expert.to(tl.int64) * weights_e + columns * weights_n
        total = _add_product(
            total, x + lines * depth, matrix, inside, depth, weights_k, DEPTH, EVEN, PRECISION
        )
        if RANK_STEP > 0:
            factor = up + expert.to(tl.int64) * up_e + columns * up_n
            thin = low + rows.to(tl.int64) * rank
            total = _add_product(
                total, thin, factor, inside, rank, up_r, RANK_STEP, False, PRECISION
            )
        targets = tl.where(by_choice != 0, choices, rows).to(tl.int64)
        stored = (first + tl.arange(0, HEIGHT) < end)[:, None] & inside[None, :]
        places = out + targets[:, None] * width + columns[None, :]
        tl.store(places, total.to(out.dtype.element_ty), stored)


def matmul(
    x: Tensor,
    weights: Tensor,
    adapter: tuple[Tensor, Tensor] | None,
    out: Tensor,
    routing: Routing,
    *,
    by_token: bool,
    by_choice: bool,
) -> None:
    """As ``routed.matmul``. ``x``, ``low`` and ``out`` are contiguous."""
    experts, depth, width = weights.shape
    low, up = adapter or (x, weights)
    rank = up.size(1) if adapter else 0
    grid, options = _matmul_launch(x.device, x.itemsize, experts, depth, width, rank)
    tensors = x, weights, low, up, out, routing.order, routing.offsets
    sizes = experts, routing.top_k, int(by_token), int(by_choice), depth, width, rank
    strides = *weights.stride(), *up.stride()
    _matmul(grid, tensors, sizes + strides, options | {"PRECISION": _precision(x)})


@functools.cache
def _matmul_launch(
    where: torch.device, itemsize: int, experts: int, depth: int, width: int, rank: int
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """Return the grid and the options of ``_matmul``."""
    tile = _tile(where, itemsize, width, is_outer=False)
    tile = tile._replace(depth=min(tile.depth, max(16, triton.next_power_of_2(depth))))
    return (_processors(where)[0] * tile.per_processor, 1, 1), _options(tile) | {
        "EXPERTS": max(128, triton.next_power_of_2(experts)),
        "RANK_STEP": rank and (16 if rank <= 16 else 32),
        "EVEN": depth % tile.depth == 0,
    }


@Launcher
@triton.jit(do_not_specialize=["top_k"])
def _outer(
    left, right, out, order, offsets, top_k, height, width, out_m, out_n,
    LEFT_BY_TOKEN: tl.constexpr, RIGHT_BY_TOKEN: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    expert, across = tl.program_id(1), tl.cdiv(width, WIDTH)
    down = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)
    along = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    end, total = tl.load(offsets + expert + 1), tl.zeros([HEIGHT, WIDTH], tl.float32)
    for first in range(tl.load(offsets + expert), end, DEPTH):
        rows = first + tl.arange(0, DEPTH)
        inside = rows < end
        left_lines, right_lines = rows, rows
        if LEFT_BY_TOKEN:
            left_lines = tl.load(order + rows, inside, other=0).to(tl.int32) // top_k
        if RIGHT_BY_TOKEN:
            right_lines = tl.load(order + rows, inside, other=0).to(tl.int32) // top_k
        a = left + left_lines.to(tl.int64)[:, None] * height + down[None, :]
        b = right + right_lines.to(tl.int64)[:, None] * width + along[None, :]
        a = tl.load(a, inside[:, None] & (down < height)[None, :], other=0.0)
        b = tl.load(b, inside[:, None] & (along < width)[None, :], other=0.0)
        total = tl.dot(tl.trans(a), b, total, input_precision=PRECISION)
    out += expert.to(tl.int64) * height * width + down[:, None] * out_m + along[None, :] * out_n
    tl.store(out, total, (down < height)[:, None] & (along < width)[None, :])


def outer(left: Tensor, right: Tensor, routing: Routing, *, by_token: tuple[bool, bool]) -> Tensor:
    """As ``routed.outer``. Both operands are contiguous."""
    sizes = left.size(1), right.size(1)
    if min(sizes) > _THIN and _has_grouped_mm(left) and _has_grouped_mm(right):
        # For a whole stack's gradient, torch's kernel is faster even after copying the tokens.
        tokens = routing.order // routing.top_k
        left, right = (
            x[tokens] if by else x for x, by in zip((left, right), by_token, strict=True)
        )
        return F.grouped_mm(left.T, right, offs=routing.offsets[1:].clone())
    out = result = left.new_empty(routing.offsets.size(0) - 1, *sizes)
    if sizes[0] <= _THIN < sizes[1]:  # Tensor cores take a thin right operand best.
        left, right, out, by_token = right, left, out.mT, (by_token[1], by_token[0])
    experts, height, width = out.shape
    tile = _tile(left.device, left.itemsize, width, is_outer=True)
    _outer(
        (math.ceil(height / tile.height) * math.ceil(width / tile.width), experts, 1),
        (left, right, out, routing.order, routing.offsets),
        (routing.top_k, height, width, *out.stride()[1:]),
        _options(tile)
        | {"LEFT_BY_TOKEN": by_token[0], "RIGHT_BY_TOKEN": by_token[1]}
        | {"PRECISION": _precision(left)},
    )
    return result


def _has_grouped_mm(x: Tensor) -> bool:
    """Is torch's grouped matmul one kernel for this tensor, and not a loop on the host?"""
    is_hopper = x.is_cuda and torch.cuda.get_device_capability(x.device)[0] == 9
    return is_hopper and x.dtype == torch.bfloat16 and x.data_ptr() % 16 == x.size(1) % 8 == 0
