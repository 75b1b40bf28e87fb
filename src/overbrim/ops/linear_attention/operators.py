"""The recurrence and the short convolution as custom operators, opaque to ``torch.compile``.

Each saves only its inputs, which must be contiguous. See Note [The chunked recurrence] in
``kernels/recurrence_torch.py`` for the arguments.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from overbrim.kernels import recurrence_torch
from overbrim.ops.linear_attention.backends import convolution_backend, scan_backend
from overbrim.platform.torch_private.meta_ops import flop_formula

# These kernels wait on memory and on each other. So a forecast charges them the matmul FLOPs that
# would take as long on an H100: for each token and element of the states, or each input element.
_SCAN_FLOPS, _SCAN_BACKWARD_FLOPS = 70, 380
_CONVOLVE_FLOPS, _CONVOLVE_BACKWARD_FLOPS = 1400, 5400


def _without_autocast(x: Tensor) -> Any:
    return torch.autocast(x.device.type, enabled=False)


@torch.library.custom_op("overbrim::linear_scan", mutates_args=())
def scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor,
    scale: float, delta: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return what each token reads, and the last state. g and beta are at least fp32."""
    with _without_autocast(v):
        return scan_backend(k, v, delta).scan(q, k, v, g, beta, positions, scale, delta)


@torch.library.custom_op("overbrim::linear_scan_backward", mutates_args=())
def _scan_backward(
    d_out: Tensor, d_state: Tensor,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor,
    scale: float, delta: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = d_out, d_state, q, k, v, g, beta, positions, scale, delta
    with _without_autocast(v):
        return scan_backend(k, v, delta).scan_backward(*inputs)


@torch.library.custom_op("overbrim::short_convolution", mutates_args=())
def convolve(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """SiLU of a causal convolution. x is rows x tokens x channels, and weight channels x taps."""
    return convolution_backend(x, weight).convolve(x, weight, bias, positions)


@torch.library.custom_op("overbrim::short_convolution_backward", mutates_args=())
def _convolve_backward(
    d_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return convolution_backend(x, weight).convolve_backward(d_out, x, weight, bias, positions)


def _blanks(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in tensors)


@scan.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), g.new_empty(v.size(0), v.size(2), k.size(3), v.size(3))


_scan_backward.register_fake(lambda *inputs: _blanks(*inputs[2:7]))
convolve.register_fake(lambda x, *_: x.new_empty(x.shape))
_convolve_backward.register_fake(lambda *inputs: _blanks(*inputs[1:4]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)))
    ctx.options = [each for each in inputs if not isinstance(each, Tensor)]


def _scan_scratch_numel(k: Tensor, v: Tensor) -> int:
    """Count the 16-bit elements that backward's kernels allocate beside their results."""
    keys, values, chunk = k.size(3), v.size(3), recurrence_torch.CHUNK
    by_head = keys if k.size(2) < v.size(2) else 0
    in_fp32 = keys * values // chunk + values + chunk
    return 2 * math.prod(v.shape[:3]) * (2 * in_fp32 + by_head)


def _scan_gradients(ctx: Any, d_out: Tensor, d_state: Tensor) -> tuple[Tensor | None, ...]:
    _, k, v, *_ = saved = ctx.saved_tensors
    inputs: Any = d_out.contiguous(), d_state.contiguous(), *saved, *ctx.options
    if torch.is_grad_enabled():  # A second derivative follows.
        with _without_autocast(v):
            return *recurrence_torch.scan_backward(*inputs), None, None, None
    # A forecast sees no allocation inside an operator, so it gets this one in their place.
    _scratch = v.new_empty(_scan_scratch_numel(k, v)) if v.is_meta else None
    return *_scan_backward(*inputs), None, None, None


def _convolution_gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    backward = recurrence_torch.convolve_backward if torch.is_grad_enabled() else _convolve_backward
    return *backward(d_out.contiguous(), *ctx.saved_tensors), None


scan.register_autograd(_scan_gradients, setup_context=_save)
convolve.register_autograd(_convolution_gradients, setup_context=_save)


@flop_formula(torch.ops.overbrim.linear_scan)
def _(q: Any, k: Any, v: Any, *args: Any) -> int:
    return _SCAN_FLOPS * v.numel() * k.size(3)


@flop_formula(torch.ops.overbrim.linear_scan_backward)
def _(d_out: Any, d_state: Any, *args: Any) -> int:
    return _SCAN_BACKWARD_FLOPS * d_out.numel() * d_state.size(2)


@flop_formula(torch.ops.overbrim.short_convolution)
def _(x: Any, *args: Any) -> int:
    return _CONVOLVE_FLOPS * x.numel()


@flop_formula(torch.ops.overbrim.short_convolution_backward)
def _(d_out: Any, *args: Any) -> int:
    return _CONVOLVE_BACKWARD_FLOPS * d_out.numel()
