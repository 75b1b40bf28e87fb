"""What the kernels are told of one Adam step. Its scalars are worked out in float64."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple


class AdamPass(enum.Enum):
    """What a pass of the host's kernel stores. ``MASTERS`` and then ``MOMENTS`` equal ``ALL``."""

    ALL = enum.auto()
    MASTERS = enum.auto()
    MOMENTS = enum.auto()  # It reads no master, so it cannot apply coupled weight decay.


class AdamCoefficients(NamedTuple):
    grad_scale: float
    l2: float  # coupled weight decay
    shrink: float  # decoupled weight decay
    mix1: float
    beta2: float
    mix2: float
    unbias2: float
    eps: float
    step_size: float


def adam_coefficients(group: Mapping[str, Any], step: int, grad_scale: float) -> AdamCoefficients:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    decoupled = group["decoupled_weight_decay"]
    return AdamCoefficients(
        grad_scale=-grad_scale if group["maximize"] else grad_scale,
        l2=0.0 if decoupled else decay,
        shrink=1.0 - lr * decay if decoupled else 1.0,
        mix1=1.0 - beta1,
        beta2=beta2,
        mix2=1.0 - beta2,
        unbias2=(1.0 - beta2**step) ** -0.5,
        eps=float(group["eps"]),
        step_size=lr / (1.0 - beta1**step),
    )
