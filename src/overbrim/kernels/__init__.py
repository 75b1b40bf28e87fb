"""One-pass kernels: Triton for tensors on a GPU, Numba for tensors on the host."""

from __future__ import annotations

import functools
import os
import shutil
import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from overbrim.kernels import fallback

# Update threads may be the first to ask, several at once.
_choosing = threading.Lock()


def kernels_for(tensor: Tensor) -> Any:
    """Return the module whose kernels, such as ``adam``, work on this tensor's device."""
    # Imported late: each compiler takes a while to load, and Triton is absent on CPU builds.
    if not tensor.is_cuda:
        from overbrim.kernels import host

        return host
    with _choosing:
        return _gpu_kernels(tensor.device)


@functools.cache
def _gpu_kernels(where: torch.device) -> Any:
    if (problem := triton_problem(where)) is None:
        from overbrim.kernels import gpu

        return gpu
    warnings.warn(
        f"Updates on {where} use torch's own operators, which are slower than Overbrim's Triton "
        f"kernels. {problem}",
        stacklevel=1,
    )
    return fallback


def triton_problem(where: torch.device) -> str | None:
    """Return why Triton cannot run kernels on this GPU, and the fix. None if it can."""
    try:
        from overbrim.kernels import gpu
    except ImportError as error:
        return f"Triton cannot be imported ({error}): pip install triton"
    # A trial would not show this if Triton's cache has that kernel, though it may lack the next.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return (
            f"Triton needs a C compiler, and there is no {' or '.join(map(repr, compilers))}. "
            "Install one, or name it in CC."
        )
    try:
        gpu.fingerprint(torch.zeros(16, dtype=torch.int32, device=where))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The compiler's, the driver's and Triton's own share no base.
        return (
            "Triton cannot run a kernel here. It needs a working C compiler, Python's headers, "
            f"libcuda and a writable TRITON_CACHE_DIR. Cause: {type(error).__name__}: {error}"
        )
    return None


def cross_entropy_kernel(hidden: Tensor) -> Any:
    """Return ``gpu.cross_entropy`` if Triton works on this tensor's device, else None."""
    if hidden.is_meta:  # A forecast: the kernel passes over the logits, and allocates nothing.
        return lambda logits, *_: logits.mul_(1).new_empty((), dtype=torch.float32)
    if hidden.is_cuda and (kernels := kernels_for(hidden)) is not fallback:
        return kernels.cross_entropy
    return None


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    entry: Tensor,
    window: int,
    scale: float,
) -> Tensor:
    """Append a token to the cache that ``entry``, a line of ``table``, describes, and attend.

    The tensors are contiguous, and rows x heads x 1 x size; the result is rows x 1 x heads x size.
    The cache has the dtypes of ``key`` and ``value``, and is rounded to that of ``query`` for use.
    A ``window`` of 0 is none. It needs Triton.
    """
    from overbrim.kernels import decode_gpu

    return decode_gpu.attend(query, key, value, sinks, table, entry, window, scale)
