"""The kernels in torch's own operators, for a GPU on which Triton cannot run.

Each operator rounds once, in the order of the twins in ``host``, so the results are theirs. That
rules out ``lerp``, ``addcmul`` and ``alpha=``, which may fuse a product with a sum.
"""

from __future__ import annotations

import torch
from torch import Tensor

from overbrim.kernels import codes
from overbrim.kernels.coefficients import AdamCoefficients
from overbrim.kernels.split import join, split

# No plan counts the temporaries, so they are kept to a few dozen MiB. It is whole blocks.
_SLICE_NUMEL = 1 << 20


def adam(
    weights: Tensor,
    remainder: Tensor | None,
    grads: Tensor,
    first: Tensor,
    second: Tensor,
    coefficients: AdamCoefficients,
    blocks: codes.Blocks | None = None,
) -> None:
    """Step flat fp32 weights, or bf16 weights with their remainder, in place."""
    numel = len(weights) + (0 if blocks is None else blocks.lead)
    for start in range(0, numel, _SLICE_NUMEL):
        part = slice(start, min(start + _SLICE_NUMEL, numel))
        if blocks is None:
            moments = [first[part], second[part]]
        else:
            part, here = blocks.within(part)
            moments = [
                codes.decode(stored[part], here.bases[:, column], here.lead, signed=column == 0)
                for column, stored in enumerate((first, second))
            ]
        master = weights[part] if remainder is None else join(weights[part], remainder[part])
        _step(master, grads[part], moments, coefficients)
        if remainder is not None:
            weights[part], remainder[part] = split(master)
        if blocks is not None:
            _store_codes(moments, [first[part], second[part]], here)


def _step(master: Tensor, grads: Tensor, moments: list[Tensor], scalars: AdamCoefficients) -> None:
    first, second = moments
    grad = grads.float() * scalars.grad_scale
    if scalars.l2:
        grad += master * scalars.l2
    first += (grad - first).mul_(scalars.mix1)
    second.mul_(scalars.beta2).add_((grad * scalars.mix2).mul_(grad))
    # Not every build rounds an fp32 root correctly.
    denominator = second.double().sqrt_().float().mul_(scalars.unbias2).add_(scalars.eps)
    master.mul_(scalars.shrink).sub_((first * scalars.step_size).div_(denominator))


def _store_codes(moments: list[Tensor], stored: list[Tensor], blocks: codes.Blocks) -> None:
    """Round at random: with the noise added and the low bits dropped, ``encode`` is exact."""
    end = blocks.lead + len(moments[0])
    places = torch.arange(blocks.lead, end, device=moments[0].device)
    noise = places.mul_(codes.STRIDE).add_(blocks.seed()).int()
    for column, (values, into) in enumerate(zip(moments, stored, strict=True)):
        bits = values.view(torch.int32)
        size = (bits & 0x7FFFFFFF).clamp_(max=codes.INFINITY)
        size += (noise >> 16 * column & 0xFFFF) << codes.DROPPED_BITS - 16
        rounded = (size & -(1 << codes.DROPPED_BITS) | bits & -(1 << 31)).view(torch.float32)
        into[:], blocks.bases[:, column] = codes.encode(rounded, blocks.lead, signed=column == 0)


def fingerprint(buffer: Tensor, start: int = 0) -> Tensor:
    """Equals ``host.fingerprint``, without a host sync."""
    words = buffer.view(torch.int32)
    total = torch.zeros((), dtype=torch.int64, device=buffer.device)
    for at in range(0, len(words), _SLICE_NUMEL):
        mixed = words[at : at + _SLICE_NUMEL].long() & 0xFFFFFFFF
        mixed += torch.arange(start + at, start + at + len(mixed), device=buffer.device) << 32
        mixed *= 0x2545F4914F6CDD1D
        mixed ^= mixed >> 32 & 0xFFFFFFFF
        total += mixed.mul_(0x5851F42D4C957F2D).sum()
    return total


def fill_nan_if(values: Tensor, flag: Tensor) -> None:
    values.masked_fill_(flag, torch.nan)
