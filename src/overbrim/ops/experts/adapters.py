"""Read the low-rank factors of peft's LoRA on a stack of experts.

peft wraps the experts' module once for each adapted stack. Its own forward adds the product of the
factors to a copy of the whole stack.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def is_wrapper(module: nn.Module) -> bool:
    """Is this peft's LoRA wrapper of one parameter, and not a subclass of it?"""
    kind = type(module)
    return kind.__name__ == "ParamWrapper" and kind.__module__.startswith("peft.tuners.lora")


def has_known_factors(wrapper: Any) -> bool:
    """Does ``factors`` give all that the wrapper's forward would add?"""
    # A disabled wrapper that is still merged unmerges itself in its forward.
    unmerges = wrapper.disable_adapters and wrapper.merged
    if unmerges or wrapper.lora_variant or wrapper.num_experts == 1:
        return False
    kind: Any = type(wrapper)
    return _has_known_layout(kind, _is_swapped(wrapper))


def applied_adapters(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _is_swapped(wrapper: Any) -> bool:
    """Does ``lora_B`` belong to the stack's middle dimension? Before peft 0.19 it never does."""
    return getattr(wrapper, "_did_swap_in_out_features", False)


def factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor, float, bool]:
    """Return what ``left_and_right`` takes for one adapter."""
    weights = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    return *weights, wrapper.scaling[name], _is_swapped(wrapper)


def left_and_right(
    experts: int, a: Tensor, b: Tensor, scale: float, swapped: bool
) -> tuple[Tensor, Tensor]:
    """Return two stacks whose product is the adapter's change, in the layout of the base stack."""
    a = a.unflatten(0, (experts, -1))
    b = (b.unflatten(1, (-1, experts)).permute(2, 0, 1) * scale).contiguous()
    return (b, a) if swapped else (a.mT, b.mT)


@functools.cache
def _has_known_layout(kind: Any, swapped: bool) -> bool:
    """Compare ``left_and_right`` with this release of peft, on a tiny adapter."""
    a, b = (torch.arange(count * 6.0, device="cpu") % 7 for count in (4, 5))
    a, b = a.view(6, 4), b.view(5, 6)
    stand_in = SimpleNamespace(
        num_experts=3,
        lora_A={"": SimpleNamespace(weight=a)},
        lora_B={"": SimpleNamespace(weight=b)},
        scaling={"": 2.0},
        _did_swap_in_out_features=swapped,
        get_param=lambda: a,
        get_base_layer=lambda: None,  # peft 0.18 calls it.
    )
    try:
        with torch.autocast("cpu", enabled=False):
            ours = torch.bmm(*left_and_right(3, a, b, 2.0, swapped))
            return torch.equal(kind.get_delta_weight(stand_in, ""), ours)
    except (AttributeError, TypeError, RuntimeError):
        return False
