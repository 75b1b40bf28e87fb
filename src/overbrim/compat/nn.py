"""``colossalai.nn``: three Adams, two warm-up schedules and ``CheckpointModule``.

The Adams are torch's, so that the engine gives them its own kernels. Each scheduled rate is a
function of the step alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT

from overbrim.blocks.recompute.api import recompute
from overbrim.compat.options import refuse_unless_neutral
from overbrim.errors import InvalidInput

_NEUTRAL = {"bias_correction": True, "nvme_offload_fraction": 0.0, "nvme_offload_dir": None}


class CPUAdam(torch.optim.Adam):
    """AdamW, or Adam with ``adamw_mode=False``. It runs wherever the parameters are.

    ``bias_correction=False`` and the NVMe options raise ``Unsupported``. The other arguments are
    ``torch.optim.Adam``'s.

        optimizer = CPUAdam(model.parameters(), lr=1e-3, weight_decay=0.01)
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        adamw_mode: bool = True,
        **options: Any,
    ) -> None:
        options["bias_correction"] = bias_correction
        refuse_unless_neutral(type(self).__name__, options, _NEUTRAL)
        super().__init__(
            model_params, lr, betas, eps, weight_decay, decoupled_weight_decay=adamw_mode
        )
        self.adamw_mode = adamw_mode


class HybridAdam(CPUAdam):
    """The same as ``CPUAdam``."""


class FusedAdam(torch.optim.Adam):
    """Like ``CPUAdam``, with ``amsgrad``. ``set_grad_none`` is the default of ``zero_grad``."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adamw_mode: bool = True,
        weight_decay: float = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_unless_neutral("FusedAdam", {"bias_correction": bias_correction}, _NEUTRAL)
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adamw_mode
        )
        self.adamw_mode, self.set_grad_none = adamw_mode, set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


def merged_group(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved parameter group, with this optimizer's settings where it has none.

    ColossalAI's Adams keep ``adamw_mode`` outside their groups. torch would fill that gap with
    coupled weight decay.
    """
    corrects = {"bias_correction": saved.get("bias_correction", True)}
    refuse_unless_neutral("The saved optimizer", corrects, _NEUTRAL)
    return {**own, **saved}


def with_tensor_step(state: Mapping[str, Any]) -> dict[str, Any]:
    """ColossalAI's Adams count steps in an int, and torch's in a tensor."""
    step = state.get("step")
    return {**state, "step": torch.tensor(float(step))} if type(step) is int else dict(state)


class _Warmup(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, last_epoch: int = -1
    ) -> None:
        if total_steps < 0 or warmup_steps < 0:
            raise InvalidInput(
                f"total_steps={total_steps} and warmup_steps={warmup_steps} must not be negative."
            )
        self.total_steps, self.warmup_steps = total_steps, warmup_steps
        super().__init__(optimizer, last_epoch)

    @property
    def _decay_steps(self) -> int:
        """A short trial run may be all warm-up, and its last ``step`` still asks for a rate."""
        return (self.total_steps - self.warmup_steps) or 1


class LinearWarmupLR(_Warmup):
    """At step t the factor is (t + 1) / (warmup + 1), and then (total - t) / (total - warmup).

    A negative number of steps raises ``InvalidInput``.

        scheduler = LinearWarmupLR(optimizer, total_steps=1000, warmup_steps=100)
    """

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch
        if step < self.warmup_steps:
            return [rate * (step + 1) / (self.warmup_steps + 1) for rate in self.base_lrs]
        return [rate * (self.total_steps - step) / self._decay_steps for rate in self.base_lrs]


class CosineAnnealingWarmupLR(_Warmup):
    """At step t the factor is (t + 1) / warmup; then a cosine leads to ``eta_min`` at the total.

    A negative number of steps raises ``InvalidInput``.

        scheduler = CosineAnnealingWarmupLR(optimizer, total_steps=1000, warmup_steps=100)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup_steps: int = 0,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.eta_min = eta_min
        super().__init__(optimizer, total_steps, warmup_steps, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        step, warmup = self.last_epoch, int(self.warmup_steps)
        if step < warmup:
            return [rate * (step + 1) / warmup for rate in self.base_lrs]
        factor = (1 + math.cos(math.pi * (step - warmup) / self._decay_steps)) / 2
        return [self.eta_min + (rate - self.eta_min) * factor for rate in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take its own state, or ColossalAI's, which counts the cosine's steps apart."""
        state = dict(state_dict)
        if "warmup_epochs" in state:
            if (cosine := state.pop("after_scheduler_dict", None)) is None:
                raise InvalidInput(
                    "This scheduler's state lacks after_scheduler_dict, so its step is unknown. "
                    "Call step() as often as the run had, in place of loading it."
                )
            state["warmup_steps"] = warmup = state.pop("warmup_epochs")
            state["total_steps"], state["eta_min"] = warmup + cosine["T_max"], cosine["eta_min"]
            state["last_epoch"] += cosine["last_epoch"] if state["finished"] else 0
        super().load_state_dict(state)


class CheckpointModule(nn.Module):
    """A subclass defines ``_forward``, which is recomputed in training if ``checkpoint`` is on.

    ``offload`` keeps its saved inputs on the host.

        class Block(CheckpointModule):
            def _forward(self, hidden): ...
    """

    def __init__(self, checkpoint: bool = True, offload: bool = False) -> None:
        super().__init__()
        self.checkpoint, self._offload = checkpoint, offload

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _forward.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.checkpoint and self.training:
            return recompute(self._forward, *args, offload=self._offload, **kwargs)
        return self._forward(*args, **kwargs)
