"""Choose between the Triton kernels and torch's operators.

A kernel is used only once it has given torch's results on a small sample, on this GPU and for these
sizes: some releases of Triton miscompile chained matmuls, and a small GPU may lack shared memory.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from overbrim.kernels import fallback, kernels_for, recurrence_torch

# The sample's row. Its sequences start inside chunks, and one spans a whole chunk.
_LENGTHS = (7, 150, 50)
# The relative error that is allowed. Rounding to bf16 causes about half of it.
_TOLERANCE = 0.01


def are_close(found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float) -> bool:
    pairs = ((x.float(), y.float()) for x, y in zip(found, expected, strict=True))
    return all(x.shape == y.shape and (x - y).norm() <= tolerance * y.norm() for x, y in pairs)


def sampler(where: torch.device) -> Callable[..., Tensor]:
    """Return a function from a shape to fp32 noise, which leaves torch's generators alone."""
    generator = torch.Generator("cpu").manual_seed(0)
    options: dict[str, Any] = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
    return lambda *shape: torch.randn(shape, **options).to(where)


def _has_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.itemsize == 2 and kernels_for(x) is not fallback


def scan_backend(k: Tensor, v: Tensor, delta: bool) -> Any:
    """Return the module whose ``scan`` and ``scan_backward`` take these tensors."""
    keys, values = k.size(3), v.size(3)
    if not _has_kernels(v) or keys > recurrence_torch.MOST_KEYS or keys % 8 or values % 8:
        return recurrence_torch
    return _checked_scan(v.device, v.dtype, keys, values, delta)


def convolution_backend(x: Tensor, weight: Tensor) -> Any:
    """Return the module whose ``convolve`` and ``convolve_backward`` take these tensors."""
    if not _has_kernels(x):
        return recurrence_torch
    return _checked_convolution(x.device, x.dtype, weight.dtype, *weight.shape)


def _positions(where: torch.device) -> Tensor:
    return torch.cat([torch.arange(n, dtype=torch.int32, device=where) for n in _LENGTHS])[None]


@functools.cache
def _checked_scan(
    where: torch.device, dtype: torch.dtype, keys: int, values: int, delta: bool
) -> Any:
    from overbrim.kernels import recurrence

    noise, row = sampler(where), (1, sum(_LENGTHS))
    q, k = F.normalize(noise(2, *row, 1, keys) + 0.5, dim=-1).to(dtype).unbind()
    v, d_out = (noise(*row, 2, values).to(dtype) for _ in range(2))
    g, beta = -0.02 * noise(*row, 2).abs(), noise(*row, 2).sigmoid()
    inputs = q.clone(), k.clone(), v, g, beta, _positions(where), 0.5, delta
    gradients = d_out, noise(1, 2, keys, values)
    return _checked(recurrence, lambda m: (*m.scan(*inputs), *m.scan_backward(*gradients, *inputs)))


@functools.cache
def _checked_convolution(
    where: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype, channels: int, taps: int
) -> Any:
    from overbrim.kernels import short_convolution

    noise = sampler(where)
    x, d_out = (noise(1, sum(_LENGTHS), channels).to(dtype) for _ in range(2))
    weight, bias = noise(channels, taps).to(weight_dtype), noise(channels).to(weight_dtype)
    inputs = x, weight, bias, _positions(where)
    return _checked(
        short_convolution, lambda m: (m.convolve(*inputs), *m.convolve_backward(d_out, *inputs))
    )


def _checked(kernels: Any, results: Callable[[Any], Sequence[Tensor]]) -> Any:
    try:
        found = results(kernels)
        repeats = are_close(results(kernels), found, 0)  # A race may stay within the tolerance.
        if repeats and are_close(found, results(recurrence_torch), _TOLERANCE):
            return kernels
        problem = "they give other results than torch does"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The compiler's, the driver's and Triton's own share no base.
        problem = f"{type(error).__name__}: {error}"
    warnings.warn(
        "Linear attention uses torch's own operators, which are slower, since its Triton kernels "
        f"fail on this GPU. A newer Triton may help. Cause: {problem}",
        stacklevel=1,
    )
    return recurrence_torch
