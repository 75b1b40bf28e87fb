"""Hard inputs for the 8-bit kernels, and a run of them through either."""

import torch

from overbrim.kernels import codes
from overbrim.kernels.coefficients import adam_coefficients
from overbrim.kernels.split import join, split

GROUP = torch.optim.AdamW([torch.zeros(1)], lr=1e-2).param_groups[0]
NUMEL, STEPS = 2301, 5


def gradients():
    """Sizes far beyond one block's range, zeros, and a square that overflows."""
    generator = torch.Generator().manual_seed(0)
    grads = torch.randn(STEPS, NUMEL, generator=generator)
    grads[:, :600] *= torch.logspace(-24, 3, 600)[torch.randperm(600, generator=generator)]
    grads[:, 700:1100] = 0
    grads[1, 1200], grads[2, 1500] = 1e30, float("nan")
    return grads


def run(adam, dtype, lead, where="cpu", coded=True):
    """Return the bits of the master, and then of all else that is stored."""
    master = torch.randn(NUMEL, generator=torch.Generator().manual_seed(1)).to(where)
    weights, rest = split(master) if dtype == torch.bfloat16 else (master, None)
    moments = torch.zeros(2, NUMEL, dtype=torch.uint8 if coded else torch.float32, device=where)
    # One row more than is needed, which must stay as it is.
    bases = torch.zeros(codes.count_blocks(lead, NUMEL) + 1, 2, dtype=torch.int16, device=where)
    bases[-1] = -7
    for step, grad in enumerate(gradients().to(where, dtype), 1):
        blocks = codes.Blocks(bases, lead, 2**33 + 5, step) if coded else None
        adam(weights, rest, grad, *moments, adam_coefficients(GROUP, step, 0.3), blocks)
    if coded:  # A NaN's sign is the processor's choice.
        moments[0, 1500] &= codes.FIRST_TOP
    master = weights if rest is None else join(weights, rest)
    return [each.cpu() for each in (master, moments, bases)]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
