"""The engine's backward and step, with ColossalAI's loss scale and clipping."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim.compat.loss_scale import DynamicScale
from overbrim.compat.wrappers import OptimizerWrapper
from overbrim.engine import Engine
from overbrim.errors import InvalidInput


def scaled_backward(engine: Engine, loss: Tensor, scale: float, **options: Any) -> None:
    """Run backward from ``loss * scale``. ``options`` are ``Tensor.backward``'s."""
    engine.set_loss_scale(scale)
    with engine.scaled_backward():
        (loss if scale == 1 else loss.float() * scale).backward(**options)


def check_max_norm(max_norm: float | None) -> float:
    """Return the norm to clip at, where 0 means no clipping."""
    if max_norm is not None and max_norm < 0:
        raise InvalidInput(f"The clipping norm {max_norm} must not be negative.")
    return max_norm or 0.0


class ScaledOptimizer(OptimizerWrapper):
    """The optimizer of the model behind ``engine``. ``scale`` counts only in fp16."""

    def __init__(
        self,
        optim: Optimizer,
        engine: Engine,
        scale: DynamicScale,
        max_norm: float,
        norm_type: float,
    ) -> None:
        super().__init__(optim, None if engine.loss_scale_state() is None else scale)
        self.engine, self.max_norm, self.norm_type = engine, check_max_norm(max_norm), norm_type

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run backward under the loss scale. ``options`` are ``Tensor.backward``'s."""
        scaled_backward(self.engine, loss, self.loss_scale, **options)

    def no_sync(self) -> AbstractContextManager[None]:
        """Keep gradients on this rank, as far as the budget allows, until a later backward."""
        return self.engine.no_sync()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip and update, or skip the update after an overflow. Collective."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    def _update(self) -> None:
        if self.max_norm:
            self.clip_grad_by_norm(self.max_norm, self.norm_type)
        skipped = self.engine.skipped_steps
        with warnings.catch_warnings():
            if self._scale is not None:  # The first scale is meant to overflow.
                warnings.filterwarnings("ignore", "The gradient of .* is not finite")
            self.optim.step()
        if self._scale is not None:
            self._scale.update(overflowed=self.engine.skipped_steps > skipped)
