"""One-pass kernels: Triton for tensors on a GPU, Numba for tensors on the host."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from overbrim.errors import Unsupported


def kernels_for(tensor: Tensor) -> Any:
    """Return the module whose ``adam`` and ``fingerprint`` work on this tensor's device."""
    # Imported late: each compiler takes a while to load, and Triton is absent on CPU builds.
    if not tensor.is_cuda:
        from overbrim.kernels import host

        return host
    try:
        from overbrim.kernels import gpu
    except ImportError as error:
        raise Unsupported("Training on a GPU needs Triton: pip install triton") from error
    return gpu
