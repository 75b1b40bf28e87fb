"""Large linear layers with fp8 matmuls. Each tensor is scaled by its own largest value.

Weights, gradients and results stay in their working dtype: only the operands of the three matmuls
are rounded, again for each call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.errors import Unsupported
from overbrim.platform.torch_private import compiler

# Narrower matmuls gain less than their casts cost.
_LEAST_WIDTH, _ALIGNMENT = 1024, 16
_FIRST_CAPABILITY = (8, 9)
_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def check_device(where: torch.device) -> None:
    """Raise unless the device has fp8 matmuls."""
    if where.type != "cuda" or torch.cuda.get_device_capability(where) < _FIRST_CAPABILITY:
        name = torch.cuda.get_device_name(where) if where.type == "cuda" else "a CPU"
        raise Unsupported(
            f"fp8=True needs a GPU with fp8 matmuls (RTX 40, L4, L40S, H100 or later), and this "
            f"is {name}. Leave fp8 at False."
        )


def is_large(module: nn.Module) -> bool:
    """Is this a plain linear layer whose dimensions suit the fp8 kernel?"""
    if type(module) is not nn.Linear:
        return False
    dimensions = module.in_features, module.out_features
    return all(size >= _LEAST_WIDTH and size % _ALIGNMENT == 0 for size in dimensions)


def _scale_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the scale that maps the tensor's largest magnitude to the largest of ``dtype``."""
    return tensor.abs().amax().float().clamp(min=1e-20) / torch.finfo(dtype).max


def _cast(tensor: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (tensor.float() / scale).clamp(-limit, limit).to(dtype)


def _matmul(
    a: Tensor, b: Tensor, scales: Sequence[Tensor], dtype: torch.dtype, fast: bool
) -> Tensor:
    """Return ``a @ b.T``. The kernel wants both with their rows contiguous."""
    a, b = a.contiguous(), b.contiguous().T
    return compiler.scaled_mm(a, b, scales[0], scales[1], out_dtype=dtype, use_fast_accum=fast)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        scales = _scale_of(rows, _VALUES), _scale_of(weight, _VALUES)
        rounded = _cast(rows, scales[0], _VALUES)
        ctx.save_for_backward(rounded, weight, *scales)
        return _matmul(rounded, _cast(weight, scales[1], _VALUES), scales, rows.dtype, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight, rows_scale, weight_scale = ctx.saved_tensors
        scale, dtype = _scale_of(grad, _GRADIENTS), grad.dtype
        grad, for_rows, for_weight = _cast(grad, scale, _GRADIENTS), None, None
        if ctx.needs_input_grad[0]:
            rounded = _cast(weight, weight_scale, _VALUES)
            for_rows = _matmul(grad, rounded.T, (scale, weight_scale), dtype, False)
        if ctx.needs_input_grad[1]:
            for_weight = _matmul(grad.T, rows.T, (scale, rows_scale), dtype, False)
        return for_rows, for_weight


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.dtype.itemsize != 2 or not input.numel():
            return super().forward(input)
        rows = input.reshape(-1, self.in_features)
        count = len(rows)
        if count % _ALIGNMENT:
            rows = F.pad(rows, (0, 0, 0, -count % _ALIGNMENT))
        output = _Matmul.apply(rows, self.weight)[:count].view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


@contextmanager
def matmuls(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Inside the ``with``, the large linear layers among these modules multiply in fp8."""
    large = list(filter(is_large, modules))
    try:
        for module in large:
            module.__class__ = _Linear
        yield
    finally:
        for module in large:
            module.__class__ = nn.Linear
