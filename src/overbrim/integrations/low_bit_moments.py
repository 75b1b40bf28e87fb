"""The Adam state of bitsandbytes and torchao in torch's form. Neither package is needed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from overbrim import lazy

# bitsandbytes' AdamW carries these settings of its AdEMAMix, and never reads them.
UNUSED_SETTINGS = ("alpha", "t_alpha", "t_beta3")
_BNB_NESTED = "__bnb_optimizer_quant_state__"
_BNB_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
_BNB_BLOCK_NUMEL = 256
_TORCHAO_PACKAGES = ("torchao.optim", "torchao.prototype.low_bit_optim")


class OptimState8bit(Tensor):
    """Unpickled in place of torchao's class of this name, only to hold its attributes."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def reading_torchao() -> AbstractContextManager[Any]:
    """Inside the block, ``weights_only`` loading admits torchao's 8-bit moments."""
    names = (f"{package}.subclass_8bit.OptimState8bit" for package in _TORCHAO_PACKAGES)
    return torch.serialization.safe_globals([(OptimState8bit, name) for name in names])


def as_torch_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return one parameter's state. 8-bit moments become lazy fp32 tensors.

    State of another form keeps its keys or its dtype, for the caller to refuse.
    """
    state = dict(saved)
    state |= state.pop(_BNB_NESTED, {})
    for number, key in _BNB_MOMENTS.items():
        if (moment := state.pop(f"state{number}", None)) is None:
            continue
        # Small parameters and embeddings have fp32 moments, even in an 8-bit optimizer.
        scales, table = state.pop(f"absmax{number}", None), state.pop(f"qmap{number}", None)
        blocks = -(-moment.numel() // _BNB_BLOCK_NUMEL)
        if moment.dtype == torch.uint8 and scales is not None and scales.shape == (blocks,):
            moment = _deferred(moment, table, scales, _BNB_BLOCK_NUMEL)
        state[key] = moment
    for key, value in state.items():
        if type(value).__name__ == OptimState8bit.__name__:
            block_numel = value.codes.numel() // value.scale.numel()
            state[key] = _deferred(value.codes, value.qmap, value.scale, block_numel)
    if isinstance(state.get("step"), int):
        state["step"] = torch.tensor(state["step"], dtype=torch.float32)
    return state


def _deferred(codes: Tensor, table: Tensor, scales: Tensor, block_numel: int) -> Tensor:
    """Return a lazy moment. A code picks an entry of the table, times its block's scale."""

    def dequantize() -> Tensor:
        values = lazy.compute(table).cpu().float()[lazy.compute(codes).cpu().flatten().int()]
        values *= lazy.compute(scales).cpu().float().repeat_interleave(block_numel)[: len(values)]
        return values.view(codes.shape)

    return lazy.deferred(dequantize, codes.shape, torch.float32)
