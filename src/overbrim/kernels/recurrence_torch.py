"""Linear attention's recurrence and short convolution, in torch's own operators.

These run on the CPU, in fp32, and wherever the Triton kernels cannot. They compute in fp32 at
least, and are what those kernels are checked against.

Note [The chunked recurrence]
Each head has a state ``S``, keys x values. A token decays it by ``exp(g)``, adds ``k^T u`` to it,
and reads ``scale * q S``. In Mamba 2 the update is ``u = beta * v``. The delta rule first subtracts
what the decayed state already holds for that key: ``u = beta * (v - k S)``.

A chunk of tokens takes these steps at once, from the state ``S`` before it:

    u  = inverse @ (beta * (v - incoming * (k @ S)))     # Mamba 2: beta * v
    o  = scale * (incoming * (q @ S) + (decay * (q @ k^T)) @ u)
    S' = incoming[-1] * S + k^T @ (outgoing * u)

``decay[i, j]`` is the decay from token j to token i, ``incoming`` that from ``S`` to each token,
and ``outgoing`` that from each token to ``S'``. ``inverse`` inverts the identity plus the strict
lower triangle of ``beta * decay * (k @ k^T)``.

``positions`` counts the tokens before each one in its own sequence. A decay that would cross the
start of a sequence is 0, so packed sequences need no chunks of their own.

Shapes: q and k are rows x tokens x groups x keys, v is rows x tokens x heads x values, and g and
beta are rows x tokens x heads. Neighbouring heads share a group.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
# The Triton kernels hold all the keys of a head at once.
MOST_KEYS = 128


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _split(x: Tensor, heads: int) -> Tensor:
    """Turn rows x tokens x groups x size into chunks x rows x heads x tokens x size."""
    chunk, repeats = min(CHUNK, x.size(1)), heads // x.size(2)
    x = F.pad(_widened(x), (0, 0, 0, 0, 0, -x.size(1) % chunk)).unflatten(1, (-1, chunk))
    return x.permute(1, 0, 3, 2, 4).repeat_interleave(repeats, 2)


def _joined(x: Tensor, like: Tensor) -> Tensor:
    """Undo ``_split``, and sum the heads of each group."""
    x = x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : like.size(1)]
    return x.unflatten(2, (like.size(2), -1)).sum(3).view(like.shape).to(like.dtype).contiguous()


def _suffix_sums(x: Tensor) -> Tensor:
    return x.flip(-2).cumsum(-2).flip(-2)


class _Chunks:
    """The inputs and factors of each chunk, and its state. See Note [The chunked recurrence]."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor,
        delta: bool,
    ) -> None:  # fmt: skip
        inputs = q, k, v, g[..., None], beta[..., None]
        self.q, self.k, self.v, g, self.beta = (_split(x, v.size(2)) for x in inputs)
        chunk = g.size(3)
        places = torch.arange(chunk, device=v.device)[:, None]
        # Padding continues the last sequence, and leaves its state as it is.
        padding = positions[:, -1:] + 1 + places[: -v.size(1) % chunk, 0]
        positions = torch.cat([positions, padding], 1).unflatten(1, (-1, chunk))
        positions = positions.transpose(0, 1)[:, :, None, :, None]
        distance = places - places.mT
        # Sum each stretch by itself. A difference of running sums would lose the short ones.
        stretches = torch.where(distance > 0, g, 0).cumsum(-2)
        self.decay = torch.where((distance >= 0) & (distance <= positions), stretches.exp(), 0)
        self.incoming = torch.where(positions > places, g.cumsum(-2).exp(), 0)
        self.outgoing, self.carried = self.decay[..., -1:, :].mT, self.incoming[..., -1:, :]
        self.scores = self.decay * (self.q @ self.k.mT)
        if delta:
            self.overlaps = (self.decay * (self.k @ self.k.mT)).tril(-1)
            identity = (distance == 0).to(g.dtype)
            self.inverse = torch.linalg.solve_triangular(
                self.beta * self.overlaps, identity, upper=False, unitriangular=True
            )
        state = g.new_zeros(v.size(0), v.size(2), k.size(3), v.size(3))
        states, updates = [], []
        for n, (key, value, rate) in enumerate(zip(self.k, self.v, self.beta, strict=True)):
            states.append(state)
            if delta:
                updates.append(
                    self.inverse[n] @ (rate * (value - self.incoming[n] * (key @ state)))
                )
            else:
                updates.append(rate * value)
            state = self.carried[n] * state + key.mT @ (self.outgoing[n] * updates[-1])
        self.states, self.updates, self.last_state = (
            torch.stack(states),
            torch.stack(updates),
            state,
        )


def scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor,
    scale: float, delta: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return what each token reads, and the last state: rows x heads x keys x values."""
    c = _Chunks(q, k, v, g, beta, positions, delta)
    return _joined(scale * (c.incoming * (c.q @ c.states) + c.scores @ c.updates), v), c.last_state


def scan_backward(
    d_out: Tensor, d_state: Tensor,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor,
    scale: float, delta: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of q, k, v, g and beta."""
    c, d_out = _Chunks(q, k, v, g, beta, positions, delta), scale * _split(d_out, v.size(2))
    later, writes = [], []
    for n in reversed(range(len(d_out))):
        later.append(d_state)
        d_write = c.scores[n].mT @ d_out[n] + c.outgoing[n] * (c.k[n] @ d_state)
        d_state = c.carried[n] * d_state + c.q[n].mT @ (c.incoming[n] * d_out[n])
        if delta:
            d_write = c.inverse[n].mT @ d_write
            d_state = d_state - c.k[n].mT @ (c.incoming[n] * c.beta[n] * d_write)
        writes.append(d_write)
    # The gradients of the state after each chunk, and of the updates before ``inverse``.
    d_states, d_writes = torch.stack(later[::-1]), torch.stack(writes[::-1])

    def dots(x: Tensor, y: Tensor) -> Tensor:
        return (x * y).sum(-1, keepdim=True)

    d_scores = d_out @ c.updates.mT
    dq, dk = c.incoming * (d_out @ c.states.mT), c.outgoing * (c.updates @ d_states.mT)
    d_beta = dots(d_writes, c.v)
    # The gradients of the logarithms of the three decays.
    d_decay, d_incoming, d_outgoing = d_scores * c.scores, dots(dq, c.q), dots(dk, c.k)
    dq, dk = dq + (d_scores * c.decay) @ c.k, dk + (d_scores * c.decay).mT @ c.q
    if delta:
        recalled, d_system = c.incoming * (d_writes @ c.states.mT), -(d_writes @ c.updates.mT)
        d_products = (c.beta * d_system * c.decay).tril(-1)
        dk = dk - c.beta * recalled + (d_products + d_products.mT) @ c.k
        d_beta = d_beta - dots(recalled, c.k) + dots(d_system, c.overlaps)
        d_incoming = d_incoming - c.beta * dots(recalled, c.k)
        d_decay = d_decay + c.beta * d_system * c.overlaps
    # A token's g is in each decay that spans the token.
    dg = _suffix_sums(d_decay).tril(-1).sum(-1, keepdim=True) + _suffix_sums(d_incoming)
    dg = dg + F.pad(d_outgoing, (0, 0, 1, -1)).cumsum(-2)
    dg = dg + c.carried * (c.states * d_states).sum((-2, -1), keepdim=True)
    dv = _joined(c.beta * d_writes, v)
    return _joined(dq, q), _joined(dk, k), dv, _joined(dg, g), _joined(d_beta, beta)


def _taps(x: Tensor, positions: Tensor, width: int) -> list[Tensor]:
    """Return the token that each tap of the convolution reads, or 0 before its sequence."""
    x, lags = _widened(x), reversed(range(width))
    shifted = ((lag, F.pad(x, (0, 0, lag, 0))[:, : x.size(1)]) for lag in lags)
    return [torch.where(positions[..., None] >= lag, each, 0) for lag, each in shifted]


def _weighted(taps: list[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    return sum((tap * each for tap, each in zip(taps, weight.unbind(1), strict=True)), bias)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """SiLU of a causal convolution. x is rows x tokens x channels, and weight channels x taps."""
    return F.silu(_weighted(_taps(x, positions, weight.size(1)), weight, bias)).to(x.dtype)


def convolve_backward(
    d_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, weight and bias."""
    taps = _taps(x, positions, weight.size(1))
    total = _weighted(taps, weight, bias)
    d_total = d_out * total.sigmoid() * (1 + total * (-total).sigmoid())
    dx = torch.zeros_like(total)
    for lag, each in enumerate(reversed(weight.unbind(1))):
        reached = torch.where(positions[..., None] >= lag, d_total * each, 0)
        dx = dx + F.pad(reached, (0, 0, 0, lag))[:, lag:]
    d_weight = torch.stack([(d_total * tap).sum((0, 1)) for tap in taps], 1)
    return dx.to(x.dtype), d_weight.to(weight.dtype), d_total.sum((0, 1)).to(bias.dtype)
