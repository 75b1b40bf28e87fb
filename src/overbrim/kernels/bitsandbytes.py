"""Round a matrix to the values that bitsandbytes would give it, in ``Codec``'s blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from overbrim.kernels.quantized import Codec, nearest

_NESTED_NUMEL = 256  # scales that share a scale of their own
_GRID_STEPS = 65535  # between -1 and 1


def with_nested_scales(codec: Codec, parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield a matrix's 4-bit blocks on the host, with their scales rounded to 8 bits.

    This is QLoRA's double quantization. It needs the mean of all the scales, so the blocks wait on
    the host until the last part is in. The rounded scales are stored in fp32, like any others.
    """
    waiting, scales = [], []
    for part in parts:
        rows = part.view(-1, codec.block_words)
        scales.append(rows.view(torch.float32)[:, 0].clone())
        waiting.append(rows.cpu())
    rounded = _round_scales(torch.cat(scales)).cpu().split([len(rows) for rows in waiting])
    for rows, new_scales in zip(waiting, rounded, strict=True):
        rows.view(torch.float32)[:, 0] = new_scales
        yield rows.view(-1)


def _round_scales(scales: Tensor) -> Tensor:
    mean = scales.mean(dtype=torch.float64).float()  # In fp32, the order of the sum would matter.
    groups = nn.functional.pad(scales - mean, (0, -len(scales) % _NESTED_NUMEL))
    groups = groups.view(-1, _NESTED_NUMEL)
    largest, levels = groups.abs().amax(1, keepdim=True), _dynamic_levels().to(scales.device)
    scaled = groups * largest.masked_fill(largest == 0, 1).reciprocal()
    # bitsandbytes' CPU kernel rounds to 16 bits first. Doing so on any device keeps one digest.
    steps = ((scaled + 1) * (_GRID_STEPS / 2) + 0.5).floor()
    codes = nearest(steps * (2 / _GRID_STEPS) - 1, levels)
    return (levels[codes] * largest + mean).view(-1)[: len(scales)]


def _dynamic_levels() -> Tensor:
    """Return the 256 levels of Dettmers' dynamic 8-bit type, in order.

    The decade below 1 is cut into 64 equal steps, and each lower decade into half as many. The
    levels are the steps' middles with either sign, and 0 and 1.
    """
    levels = [torch.tensor([0.0, 1.0], dtype=torch.float32, device="cpu")]
    for decade in range(7):
        edges = torch.linspace(0.1, 1, (64 >> decade) + 1, dtype=torch.float32, device="cpu")
        middles = (edges[1:] + edges[:-1]) * 0.5 * 10.0**-decade
        levels += [middles, -middles]
    return torch.cat(levels).sort().values


def int8_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return LLM.int8's codes for whole rows, and a column with each row's scale."""
    rows = rows.half().float()  # It rounds every dtype to fp16 first.
    largest = rows.abs().amax(1, keepdim=True)
    codes = (rows * (127 / largest.masked_fill(largest == 0, 1))).round_()
    return codes.to(torch.int8), largest * (1 / 127)
