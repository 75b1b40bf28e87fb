"""``ZeroOptimizer``: the engine's step, with the old loss scale and clipping."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from overbrim.compat.gemini.model import ZeroDDP
from overbrim.compat.options import later_keywords, refuse_unless_neutral
from overbrim.compat.wrappers import DynamicScale, ScaledOptimizer
from overbrim.errors import InvalidInput

_NEUTRAL = {"tp_group": None, "params_info": None}


class ZeroOptimizer(ScaledOptimizer):
    """Make ``optim`` the one optimizer of ``module``; a second raises ``InvalidInput``.

    The arguments from ``initial_scale`` to ``max_scale`` set fp16's dynamic loss scale.
    ``clipping_norm``, or ``max_norm``, clips before each step. ``gpu_margin_mem_ratio`` changes
    nothing: the policy ``auto`` gives all spare device memory to state.

        optimizer = ZeroOptimizer(HybridAdam(model.parameters()), model)
        optimizer.backward(loss)
        optimizer.step()
    """

    @later_keywords("verbose")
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
        self.module = module
        rules = min_scale, growth_factor, backoff_factor, growth_interval, hysteresis, max_scale
        scale = DynamicScale(initial_scale, *rules)
        super().__init__(optim, module.engine, scale, clipping_norm or max_norm, norm_type)
        module.attach(optim)

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run backward under the loss scale. ``options`` are ``Tensor.backward``'s."""
        self.module.scaled_backward(loss, self.loss_scale, **options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def _update(self) -> None:
        """It uses the gradients up, so old loops that never call ``zero_grad`` are right."""
        self.module.end_reading()
        super()._update()
        self.zero_grad()

    def state_dict(self, only_rank_0: bool = False) -> dict[str, Any]:
        """Return the whole state, on the CPU. Collective."""
        with self.module.as_grads.suspended():
            state = super().state_dict()
        return state | {"state": {}} if only_rank_0 and self.engine.rank else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what ``state_dict`` returned, with the loss scale. Collective."""
        with self.module.as_grads.suspended():
            super().load_state_dict(state_dict)


class GeminiOptimizer(ZeroOptimizer):
    """The later name of ``ZeroOptimizer``."""
