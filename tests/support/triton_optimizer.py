"""An optimizer whose kernel writes through pointers, where torch sees no operator."""

import torch
import triton
import triton.language as tl

from tests.support.optimizers import Base


@triton.jit
def _update(weights, grad, momentum, lr, numel, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    inside = at < numel
    velocity = 0.5 * tl.load(momentum + at, mask=inside) + tl.load(grad + at, mask=inside)
    tl.store(momentum + at, velocity, mask=inside)
    tl.store(weights + at, tl.load(weights + at, mask=inside) - lr * velocity, mask=inside)


class TritonMomentum(Base):
    def update(self, p, state, lr):
        momentum = state.setdefault("momentum", torch.zeros_like(p))
        _update[(1,)](p, p.grad, momentum, lr, p.numel(), BLOCK=256)
