"""Decide whether an optimizer is supported, and which updater runs it.

Only a class whose update is known gets a faster path than the generic one.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform.torch_private import internals


class UpdatePath(enum.Enum):
    ELEMENTWISE = enum.auto()  # each rank steps its own pieces, where they are stored
    WHOLE = enum.auto()  # one whole parameter at a time, on the device
    GENERIC = enum.auto()  # the optimizer's own code runs on all parameters, which are paged


_ELEMENTWISE = {
    *("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
}
_WHOLE = {"Adafactor", "Muon"}
_REFUSED = {"LBFGS": "it needs a closure", "SparseAdam": "it takes sparse gradients"}
_LION = "lion_pytorch.lion_pytorch"


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _stock_class(optimizer: Optimizer) -> type | None:
    """Return the torch.optim class whose update this optimizer runs unchanged, if there is one."""
    own = type(optimizer)
    for kind in own.__mro__:
        if getattr(torch.optim, kind.__name__, None) is kind and kind is not Optimizer:
            gathers = (getattr(each, internals.GATHERS_GROUP, None) for each in (own, kind))
            return kind if bare_step(own) is bare_step(kind) and len(set(gathers)) == 1 else None
    return None


def bare_step(kind: type[Optimizer]) -> Any:
    """Return ``step`` without the wrapper that runs the user's step hooks."""
    step: Any = kind.step
    while hasattr(step, "hooked") and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step


def _is_schedulers(patch: object, optimizer: Optimizer) -> bool:
    """Return whether a ``step`` set on the instance is only an LR scheduler's wrapper."""
    wraps_own = getattr(patch, "__wrapped__", None) is type(optimizer).step
    return wraps_own and hasattr(patch, "_wrapped_by_lr_sched")


def check_optimizer(optimizer: object) -> None:
    """Raise unless this is an optimizer that some updater can run."""
    if not isinstance(optimizer, Optimizer):
        raise InvalidInput(
            f"prepare takes a torch.optim.Optimizer or a list of them, not a "
            f"{type(optimizer).__name__}. Pass a Config as config=."
        )
    refused = [name for name in _REFUSED if isinstance(optimizer, getattr(torch.optim, name))]
    if (patch := vars(optimizer).get("step")) and not _is_schedulers(patch, optimizer):
        reason = "its step was replaced on the object, and not in a subclass"
    elif refused:
        reason = _REFUSED[refused[0]]
    elif any(group.get("differentiable") for group in optimizer.param_groups):
        reason = "differentiable=True needs the update in the autograd graph"
    else:
        return
    raise Unsupported(
        f"The optimizer {type(optimizer).__name__} is not supported: {reason}. Use a class that "
        "takes dense gradients and needs no closure, such as AdamW."
    )


def update_path(optimizer: Optimizer) -> UpdatePath:
    """Return how an optimizer's update runs, judged by its class."""
    name = getattr(_stock_class(optimizer), "__name__", None)
    if name in _ELEMENTWISE or _is_plain_lion(optimizer):
        return UpdatePath.ELEMENTWISE
    return UpdatePath.WHOLE if name in _WHOLE else UpdatePath.GENERIC


def is_elementwise(optimizer: Optimizer) -> bool:
    return update_path(optimizer) is UpdatePath.ELEMENTWISE


def _is_plain_lion(optimizer: Optimizer) -> bool:
    """Return whether this is lion-pytorch's Lion without its Triton kernel, which needs a GPU."""
    update = vars(optimizer).get("update_fn")
    return type(optimizer).__module__ == _LION == getattr(update, "__module__", None)


def has_fused_kernel(optimizer: Optimizer, dtype: torch.dtype) -> bool:
    """Return whether our Adam kernel can step this optimizer's parameters of this working dtype."""
    return (
        isinstance(optimizer, torch.optim.Adam)
        and _stock_class(optimizer) is not None
        and dtype in (torch.bfloat16, torch.float32)
        and not any(group["amsgrad"] for group in optimizer.param_groups)
    )


def check_one_kind(optimizer: Optimizer, ignored: Container[int], *, local: bool | None) -> None:
    """Raise if an optimizer holds both sharded parameters and the ``ignored`` ids.

    With ``local`` True they must all be ignored, and with False all sharded. This limit is for
    generic optimizers on several ranks.
    """
    params = [param for param in params_of(optimizer) if param.numel()]
    if len({id(param) in ignored for param in params} | ({local} - {None})) > 1:
        raise Unsupported(
            f"{type(optimizer).__name__} holds both sharded parameters and those of Config.ignore, "
            "which differ by rank. Its step may mix them, and every rank must compute the same. "
            "Give the ignored ones an optimizer of their own."
        )


def _foreach_is_a_kernel(optimizer: Optimizer) -> bool:
    """Return whether ``foreach`` is known to choose only a kernel in this optimizer's package."""
    owners = {kind.__module__ for kind in type(optimizer).__mro__} - {Optimizer.__module__}
    return any(name.startswith(("torch.optim.", "schedulefree.")) for name in owners)


@contextmanager
def one_tensor_at_a_time(optimizer: Optimizer) -> Iterator[None]:
    """Turn ``foreach`` off for the block, in the groups where it only chooses a kernel.

    With it, each operator would page the whole model in, and keep a temporary of that size.
    """
    inner = (each for each in vars(optimizer).values() if isinstance(each, Optimizer))
    groups = [
        group
        for each in filter(_foreach_is_a_kernel, (optimizer, *inner))
        for group in each.param_groups
        if group.get("foreach", False) is not False
    ]
    settings = [group["foreach"] for group in groups]
    try:
        for group in groups:
            group["foreach"] = False
        yield
    finally:
        for group, setting in zip(groups, settings, strict=True):
            group["foreach"] = setting
