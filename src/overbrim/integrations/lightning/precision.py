"""Lightning's precision, with the casts of weights and the loss scale left to the engine."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from overbrim.engine import engine_of
from overbrim.errors import Unsupported

_NAMES = {
    "32-true": None,  # Also Lightning's default, so it asks for nothing.
    "bf16-mixed": "bf16",
    "bf16-true": "bf16",
    "16-mixed": "fp16",
    "16-true": "fp16",
}
_BACKWARD_ARGUMENTS = ("gradient", "retain_graph", "create_graph", "inputs")


class EnginePrecision(Precision):
    """Replaces a stock plugin, and keeps its autocast, default dtype and casts of batches."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        if type(stock) not in (Precision, HalfPrecision, MixedPrecision):
            raise Unsupported(
                f"OverbrimStrategy does not support precision={stock.precision!r} by "
                f"{type(stock).__name__}. Choose one of: {', '.join(_NAMES)}."
            )
        self._stock, self.precision = stock, stock.precision
        self.requested = _NAMES[stock.precision]
        self.module_dtype = None
        if isinstance(stock, HalfPrecision):
            self.module_dtype = torch.bfloat16 if self.requested == "bf16" else torch.float16

    def convert_input(self, data: Any) -> Any:
        return self._stock.convert_input(data)

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._stock.forward_context()

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.tensor_init_context()

    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        if engine_of(model, "backward").loss_scale_state() is None:
            super().backward(tensor, model, optimizer, *args, **kwargs)
            return
        if is_overridden("backward", model):
            raise Unsupported(
                f"{type(model).__name__}.backward cannot be used with fp16, whose loss Overbrim "
                "must scale. Remove the override, or use bf16."
            )
        # Manual optimization names no optimizer, and they all share the scale.
        options = dict(zip(_BACKWARD_ARGUMENTS, args, strict=False)) | kwargs
        model.trainer.optimizers[0].backward(tensor, **options)
