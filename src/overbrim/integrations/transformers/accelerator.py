"""An ``Accelerator`` that leaves placement, reduction and the loss scale to the engine."""

from __future__ import annotations

from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.engine.init.prepare import is_prepared
from overbrim.engine.optimizer import PreparedOptimizer


def unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


class Accelerator(accelerate.Accelerator):
    """Autocast, ``torch.compile`` and any other model, such as a teacher, stay as they are.

    Only the training thread uses it. It holds the prepared optimizer until ``free_memory``.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.scaler = None
        self._prepared: PreparedOptimizer | None = None
        self._skipped_before = 0

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if is_prepared(model):
            # Here evaluation mode means only that there is no DDP wrapper.
            device_placement, evaluation_mode = False, True
        return super().prepare_model(model, device_placement, evaluation_mode)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if isinstance(inner := unwrapped(optimizer), PreparedOptimizer):
            # Placement would go through a whole copy of the state.
            self._prepared, device_placement = inner, False
        return super().prepare_optimizer(optimizer, device_placement)

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self._prepared is None:
            super().backward(loss, **options)
            return
        self._skipped_before = self._prepared.engine.skipped_steps
        self._prepared.backward(loss / self.gradient_accumulation_steps, **options)
        # The Trainer waits for the device before it clips, so measure while backward still runs.
        engine = self._prepared.engine
        if self.sync_gradients and engine.world_size == 1:
            engine.finish_reduction()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        if self._prepared is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        # One call for all gradients, unless plain tensors are among the sharded ones.
        at_once = not self._prepared.engine.local_params()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, foreach=at_once)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """``.grad`` always reads as unscaled."""

    @property
    def optimizer_step_was_skipped(self) -> bool:
        prepared = self._prepared
        return prepared is not None and prepared.engine.skipped_steps > self._skipped_before

    def free_memory(self, *objects: Any) -> Any:
        self._prepared = None
        return super().free_memory(*objects)
