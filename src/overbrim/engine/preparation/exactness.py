"""Find the frozen weights that the working dtype would round."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.chunks.shard import is_exact_in
from overbrim.engine.preparation.prequantized import COPY_OPS, JOIN_OPS
from overbrim.engine.weights.managed import ManagedParam
from overbrim.lazy.history import Operand, Version
from overbrim.lazy.storage import lazy_storage_of
from overbrim.platform.torch_private import dispatch

# A lazy tensor of at most this size is computed to see whether it is exact.
SMALL_NUMEL = 1 << 16


def find_inexact(
    model: nn.Module, precision: torch.dtype, *, trains: bool, may_read: bool = True
) -> set[str]:
    """Return the names of the frozen parameters that a cast to ``precision`` would change.

    With ``trains=False`` all parameters count as frozen. A large lazy parameter is taken to change,
    unless it was cast from ``precision``. Without ``may_read``, small lazy ones are not computed,
    and are taken to be exact.
    """
    return {
        name
        for name, param in model.named_parameters()
        if not (trains and param.requires_grad) and not _is_exact(param, precision, may_read)
    }


def _is_exact(param: Tensor, precision: torch.dtype, may_read: bool) -> bool:
    """Return whether ``precision`` holds a parameter's values, by the rules of ``find_inexact``."""
    if precision.itemsize > 2 or param.dtype == precision or not param.is_floating_point():
        return True
    if not lazy.is_lazy(param):
        # Meta, sparse, uninitialized and managed parameters have no plain values to check.
        dense = type(param).__torch_dispatch__ is Tensor.__torch_dispatch__ and not param.is_meta
        special = nn.parameter.is_lazy(param) or isinstance(param, ManagedParam)
        if special or not dense or param.is_sparse:
            return True
    elif lazy.is_uninitialized(param) or _was_widened(lazy_storage_of(param).version, precision):
        return True
    elif param.numel() > SMALL_NUMEL:
        return False
    elif not may_read:
        return True
    return is_exact_in(lazy.compute(param).reshape(-1), precision)


def _was_widened(version: Version | None, precision: torch.dtype) -> bool:
    """Return whether a lazy tensor was made only by casting or joining tensors in ``precision``."""
    if version is None or str(version.recorded.function) not in COPY_OPS | JOIN_OPS:
        return False
    leaves = dispatch.tree_leaves(version.recorded.arguments)
    return all(
        isinstance(x, Operand)
        and (x.geometry.dtype == precision or _was_widened(x.version, precision))
        for x in leaves
        if isinstance(x, Operand | Tensor)
    )
