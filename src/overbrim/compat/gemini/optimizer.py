"""``ZeroOptimizer``: the engine's step, with the old loss scale and clipping."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim.compat.gemini.zero_ddp import ZeroDDP
from overbrim.compat.loss_scale import DynamicScale
from overbrim.compat.options import refuse_unless_neutral
from overbrim.compat.wrappers import OptimizerWrapper
from overbrim.errors import InvalidInput

_NEUTRAL = {"verbose": False, "tp_group": None, "params_info": None}


class ZeroOptimizer(OptimizerWrapper):
    """Make ``optim`` the one optimizer of ``module``; a second raises ``InvalidInput``.

    The arguments from ``initial_scale`` to ``max_scale`` set fp16's dynamic loss scale.
    ``clipping_norm``, or ``max_norm``, clips before each step. ``gpu_margin_mem_ratio`` changes
    nothing: the policy ``auto`` gives all spare device memory to state.

        optimizer = ZeroOptimizer(HybridAdam(model.parameters()), model)
        optimizer.backward(loss)
        optimizer.step()
    """

    def __init__(
        self,
        optim: Optimizer,
        module: ZeroDDP,
        gpu_margin_mem_ratio: float = 0.0,
        initial_scale: float = 2**32,
        min_scale: float = 1,
        growth_factor: float = 2,
        backoff_factor: float = 0.5,
        growth_interval: int = 1000,
        hysteresis: int = 1,
        max_scale: float = 2**32,
        clipping_norm: float = 0.0,
        norm_type: float = 2.0,
        *,
        max_norm: float = 0.0,
        **options: Any,
    ) -> None:
        refuse_unless_neutral(type(self).__name__, options, _NEUTRAL)
        if not isinstance(module, ZeroDDP):
            raise InvalidInput(f"{type(self).__name__} takes an optimizer, then a ZeroDDP.")
        if not 0 <= gpu_margin_mem_ratio <= 1:
            raise InvalidInput(f"gpu_margin_mem_ratio={gpu_margin_mem_ratio} must be from 0 to 1.")
        self.module, self.max_norm, self.norm_type = module, clipping_norm or max_norm, norm_type
        if self.max_norm < 0:
            raise InvalidInput(f"The clipping norm {self.max_norm} must not be negative.")
        rules = min_scale, growth_factor, backoff_factor, growth_interval, hysteresis, max_scale
        scale = DynamicScale(initial_scale, *rules)
        self._engine = module.engine
        super().__init__(optim, None if self._engine.loss_scale_state() is None else scale)
        module.attach(optim)

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run backward under the loss scale. ``options`` are ``Tensor.backward``'s."""
        self.module.scaled_backward(loss, self.loss_scale, **options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """It uses the gradients up, so old loops that never call ``zero_grad`` are right."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.module.end_reading()
        if self.max_norm:
            params = [param for group in self.param_groups for param in group["params"]]
            torch.nn.utils.clip_grad_norm_(params, self.max_norm, self.norm_type)
        skipped = self._engine.skipped_steps
        with warnings.catch_warnings():
            if self._scale is not None:  # The first scale is meant to overflow.
                warnings.filterwarnings("ignore", "The gradient of .* is not finite")
            self.optim.step()
        if self._scale is not None:
            self._scale.update(overflowed=self._engine.skipped_steps > skipped)
        self.zero_grad()
        return loss

    def state_dict(self, only_rank_0: bool = False) -> dict[str, Any]:
        """Return the whole state, on the CPU. Collective."""
        with self.module.as_grads.suspended():
            state = super().state_dict()
        return state | {"state": {}} if only_rank_0 and self._engine.rank else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what ``state_dict`` returned, with the loss scale. Collective."""
        with self.module.as_grads.suspended():
            super().load_state_dict(state_dict)


class GeminiOptimizer(ZeroOptimizer):
    """The later name of ``ZeroOptimizer``."""
