"""Which optimizers run, and by which path."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from overbrim.errors import InvalidInput, Unsupported

_ELEMENTWISE = {
    *("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
}
_REFUSED = {"LBFGS": "it needs a closure", "SparseAdam": "it takes sparse gradients"}


def _stock_class(optimizer: Optimizer) -> type | None:
    """Return the torch.optim class whose ``step`` this optimizer runs, if there is one."""
    for kind in type(optimizer).__mro__:
        if getattr(torch.optim, kind.__name__, None) is kind and kind is not Optimizer:
            return kind if bare_step(type(optimizer)) is bare_step(kind) else None
    return None


def bare_step(kind: type[Optimizer]) -> Any:
    """Return ``step`` without the wrapper that runs the user's step hooks."""
    step: Any = kind.step
    while hasattr(step, "hooked") and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step


def _is_schedulers(patch: object, optimizer: Optimizer) -> bool:
    wraps_own = getattr(patch, "__wrapped__", None) is type(optimizer).step
    return wraps_own and hasattr(patch, "_wrapped_by_lr_sched")


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InvalidInput(
            f"prepare takes a torch.optim.Optimizer or a list of them, not a "
            f"{type(optimizer).__name__}. Pass a Config as config=."
        )
    name, stock = type(optimizer).__name__, _stock_class(optimizer)
    if stock is None:
        reason = "its step is not torch.optim's, and may need all parameters at once"
    elif (patch := vars(optimizer).get("step")) and not _is_schedulers(patch, optimizer):
        reason = "its step was replaced on the object, and the replacement would be lost"
    elif stock.__name__ in _REFUSED:
        reason = _REFUSED[stock.__name__]
    elif any(group.get("differentiable") for group in optimizer.param_groups):
        reason = "differentiable=True needs the update in the autograd graph"
    else:
        return
    raise Unsupported(
        f"The optimizer {name} is not supported: {reason}. Use a torch.optim class that takes "
        "dense gradients and needs no closure, such as AdamW."
    )


def is_elementwise(optimizer: Optimizer) -> bool:
    """A class that is new to us gets whole parameters, which suits any rule."""
    stock = _stock_class(optimizer)
    return stock is not None and stock.__name__ in _ELEMENTWISE


def has_fused_kernel(optimizer: Optimizer, dtype: torch.dtype) -> bool:
    return (
        isinstance(optimizer, torch.optim.Adam)
        and dtype in (torch.bfloat16, torch.float32)
        and not any(group["amsgrad"] for group in optimizer.param_groups)
    )
