"""``overbrim::attention``: causal attention within sequences and windows, with or without sinks.

It runs torch's flash kernel, or else ``tiles``. The tensors are rows x tokens x heads x size.

Note [Sinks]
A sink is one more score in each softmax, and has no value. So it adds its exponential to the
softmax's denominator, and the output shrinks by the ratio of the two denominators. Backward
computes each weight as ``exp(score - lse)``, so it needs no change if it is given the shrunk output
and the log-sum-exp that includes the sink.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from overbrim.ops.attention import tiles
from overbrim.platform.torch_private import flash
from overbrim.platform.torch_private.meta_ops import flop_formula

# For forecasts, fitted on an H200. Flash attention reaches this share of a matmul's speed, and a
# query also costs as much as this many further keys.
_FLASH_EFFICIENCY, _OVERHEAD_KEYS = 0.36, 630
# Tiles are bound by memory: each score's traffic takes as long as this many FLOPs of its dtype.
_HALF_TILE_FLOPS, _SINGLE_TILE_FLOPS = 12_000, 700
_FLASH_BACKWARD_RATIO, _TILE_BACKWARD_RATIO = 2.5, 1.7


@torch.library.custom_op("overbrim::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    starts: Tensor,
    window: Tensor,
    longest: int,
    scale: float,
    use_flash: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp as heads x rows x tokens. See Note [Sinks].

    ``starts`` and ``longest`` are as in ``Sequences``, and ``window`` is its ``window_value``.
    """
    if use_flash:
        flat = (x.flatten(0, 1) for x in (query, key, value))
        out, lse = flash.forward(*flat, starts, longest, _number(window), scale)
        out, lse = out.unflatten(0, query.shape[:2]), lse.unflatten(1, query.shape[:2])
    else:
        with torch.autocast(query.device.type, enabled=False):
            tiling = tiles.Tiling(query, key, starts, longest, _number(window))
            out, lse = tiles.forward(tiling, query, key, value, scale)
    if sinks is not None:
        without, lse = lse, torch.logaddexp(lse, sinks[:, None, None])
        out.mul_((without - lse).exp_().permute(1, 2, 0).contiguous()[..., None])
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("overbrim::attention_backward", mutates_args=())
def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad: Tensor,
    starts: Tensor,
    window: Tensor,
    longest: int,
    scale: float,
    use_flash: bool,
    out: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = grad, query, key, value, out
    if not use_flash:
        with torch.autocast(query.device.type, enabled=False):
            tiling = tiles.Tiling(query, key, starts, longest, _number(window))
            return tiles.backward(tiling, *tensors, lse, scale)
    flat: Any = (*(x.flatten(0, 1) for x in tensors), lse.flatten(1))
    grads: Any = flash.backward(*flat, starts, longest, _number(window), scale)
    return tuple(x.unflatten(0, query.shape[:2]).contiguous() for x in grads)  # type: ignore[return-value]


def _number(window: Tensor) -> int | None:
    return int(window) or None


@attention.register_fake
def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _size = query.shape
    lse = query.new_empty(heads, batch, length, dtype=tiles.wide(query.dtype))
    return query.new_empty(batch, length, heads, value.size(3)), lse


@_attention_backward.register_fake
def _fake_backward(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (query, key, value))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, starts, window, out, lse = ctx.saved_tensors
    unused = [None] * (2 + len(ctx.settings))
    if torch.is_grad_enabled():  # As under ``create_graph=True``.
        layout = starts, _number(window), ctx.settings[1]
        return *_dense_backward(grad, query, key, value, sinks, *layout), *unused
    grads = _attention_backward(query, key, value, grad, starts, window, *ctx.settings, out, lse)
    grad_sinks = None
    if sinks is not None and ctx.needs_input_grad[3]:
        weights = (sinks[:, None, None] - lse).exp().permute(1, 2, 0)
        grad_sinks = -(weights * (grad.to(lse.dtype) * out).sum(3)).sum((0, 1))
    return *grads, grad_sinks, *unused


def _dense_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    starts: Tensor,
    window: int | None,
    scale: float,
) -> tuple[Tensor | None, ...]:
    """Return gradients that autograd can differentiate, as it can eager attention's."""
    (batch, length, heads, _), dtype = query.shape, tiles.wide(query.dtype)
    places = torch.arange(length, device=query.device)
    first = tiles.first_keys(starts, batch, length, window)
    hidden = (places > places[:, None]) | (places < first[:, None, :, None])

    def dense(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> Tensor:
        key, value = (x.repeat_interleave(heads // x.size(2), 2) for x in (key, value))
        scores = torch.einsum("bqhd,bkhd->bhqk", query.to(dtype), key.to(dtype)) * scale
        sinks = sinks[:, None, None].expand(batch, -1, length, 1)
        weights = torch.cat([scores.masked_fill(hidden, -math.inf), sinks], 3).softmax(3)
        return torch.einsum("bhqk,bkhd->bqhd", weights[..., :-1], value.to(dtype)).to(grad.dtype)

    given = query.new_full((heads,), -math.inf, dtype=dtype) if sinks is None else sinks
    # Each input gets an alias, so that a tensor that is both key and value gets each part once.
    inputs = [x.view_as(x) if x.requires_grad else x.detach() for x in (query, key, value, given)]
    output = dense(*(x.requires_grad_() for x in inputs))
    *grads, grad_sinks = torch.autograd.grad(output, inputs, grad, create_graph=True)
    return *grads, None if sinks is None else grad_sinks


attention.register_autograd(_backward, setup_context=_save)


@flop_formula(torch.ops.overbrim.attention)
def _forward_flops(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> int:
    """Return the FLOPs of a matmul that takes as long."""
    (batch, length, heads, size), (longest, _scale, use_flash) = query.shape, rest[3:6]
    keys = longest - longest * longest // (2 * length) + _OVERHEAD_KEYS
    flops = 2 * (size + value.size(3))
    traffic = _HALF_TILE_FLOPS if query.itemsize == 2 else _SINGLE_TILE_FLOPS
    per_score = flops / _FLASH_EFFICIENCY if use_flash else flops + traffic
    return torch.sym_int(batch * length * heads * keys * per_score)


@flop_formula(torch.ops.overbrim.attention_backward)
def _backward_flops(*args: Any) -> int:
    ratio = _FLASH_BACKWARD_RATIO if args[8] else _TILE_BACKWARD_RATIO
    return torch.sym_int(ratio * _forward_flops(*args))
