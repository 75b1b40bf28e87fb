"""``LowLevelZeroPlugin`` and ``HybridParallelPlugin``: whole weights, and sharded state."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from overbrim.compat.booster.plugin import SCALE_RULES, DPPluginBase, take
from overbrim.compat.loss_scale import DynamicScale
from overbrim.compat.scaled_optimizer import check_max_norm
from overbrim.errors import InvalidInput


class _ZeroPlugin(DPPluginBase):
    def _set_zero(self, initial_scale: float, max_norm: float, offload: bool, rules: Any) -> None:
        """Set the loss scale and the clipping, and keep whole weights beside sharded state."""
        self._scale = DynamicScale(initial_scale, **{"hysteresis": 2} | rules)
        self.max_norm, self.cpu_offload = check_max_norm(max_norm), offload
        self._settings |= {"weights": "resident", "state": "host" if offload else "auto"}


class LowLevelZeroPlugin(_ZeroPlugin):
    """ZeRO-1 or ZeRO-2, which are one plan here. ``cpu_offload`` keeps the state on the host.

    ``precision`` is "fp16", "bf16" or "fp32", and with ``cast_inputs`` the inputs are cast to it.
    The loss scale's arguments are ``GeminiOptimizer``'s, and ``max_norm`` clips before each step. A
    wrong value raises ``InvalidInput``, and an option that cannot be honoured ``Unsupported``.

        booster = Booster(plugin=LowLevelZeroPlugin(stage=2, precision="bf16", max_norm=1.0))
    """

    def __init__(
        self,
        stage: int = 1,
        precision: str = "fp16",
        initial_scale: float = 2**32,
        *,
        max_norm: float = 0.0,
        norm_type: float = 2.0,
        cpu_offload: bool = False,
        cast_inputs: bool = True,
        communication_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        rules = take(options, *SCALE_RULES)
        super().__init__(**options)
        if stage not in (1, 2):
            raise InvalidInput(f"stage is 1 or 2, not {stage!r}. For ZeRO-3, use GeminiPlugin.")
        self._set_precision(precision)
        self._set_reduce_dtype(communication_dtype)
        self._set_zero(initial_scale, max_norm, cpu_offload, rules)
        self.stage, self.norm_type = stage, norm_type
        self.cast_inputs, self.uses_up_grads = cast_inputs, True


class HybridParallelPlugin(_ZeroPlugin):
    """Data parallel with ``zero_stage=0``, and else like ``LowLevelZeroPlugin``.

    A ``tp_size``, ``pp_size`` or ``sp_size`` other than 1 raises ``Unsupported``.

        booster = Booster(plugin=HybridParallelPlugin(1, 1, precision="bf16", zero_stage=1))
    """

    tp_size = pp_size = sp_size = 1
    stage_manager = None
    enable_pipeline_parallelism = False

    def __init__(
        self,
        tp_size: int,
        pp_size: int,
        precision: str = "fp16",
        zero_stage: int = 0,
        *,
        initial_scale: float = 2**16,
        cpu_offload: bool = False,
        max_norm: float = 0.0,
        broadcast_buffers: bool = True,
        communication_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        rules = take(options, *SCALE_RULES)
        super().__init__(tp_size=tp_size, pp_size=pp_size, **options)
        if zero_stage not in (0, 1, 2):
            raise InvalidInput(
                f"zero_stage is 0, 1 or 2, not {zero_stage!r}. For ZeRO-3, use GeminiPlugin."
            )
        self._set_precision(precision)
        self._set_reduce_dtype(communication_dtype)
        self._set_zero(initial_scale, max_norm, cpu_offload, rules)
        self.zero_stage, self.cast_inputs = zero_stage, True
        self._replicated = zero_stage == 0
        self.broadcast_buffers = broadcast_buffers and self._replicated
        self.uses_up_grads = zero_stage > 0 or precision != "fp32"

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD
