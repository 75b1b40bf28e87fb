"""The model, optimizer and criterion that ``boost`` returns, for every plugin but Gemini's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.compat.devices import get_current_device
from overbrim.compat.distributed.coordinator import launched_group
from overbrim.compat.distributed.user_group import UserGroup
from overbrim.compat.loss_scale import DynamicScale
from overbrim.compat.scaled_optimizer import ScaledOptimizer
from overbrim.compat.wrappers import ModelWrapper, cast_floats
from overbrim.engine import engine_of


class Autocast(nn.Module):
    """Calls a criterion under autocast."""

    def __init__(self, module: Callable[..., Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self._dtype = module, dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(get_current_device().type, self._dtype):
            return self.module(*args, **kwargs)


class BoostedModel(ModelWrapper):
    """A prepared ``module``. Its inputs are cast to ``cast_to``, or it runs under ``autocast``."""

    def __init__(
        self, module: nn.Module, cast_to: torch.dtype | None, autocast: torch.dtype | None
    ) -> None:
        super().__init__(module)
        self.engine, self._cast_to, self._autocast = engine_of(module, "boost"), cast_to, autocast

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._cast_to is not None:
            args, kwargs = cast_floats((args, kwargs), self._cast_to)
        if self._autocast is None:
            return self.module(*args, **kwargs)
        with torch.autocast(get_current_device().type, self._autocast):
            return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Keep gradients on this rank, as far as the budget allows, until a later backward."""
        return self.engine.no_sync()

    def update_master_params(self) -> None:
        """Programs call it after they edit weights. The engine finds such edits itself."""

    def broadcast_buffers(self) -> None:
        """Give every rank the buffers of rank 0. Collective."""
        by_dtype: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        for buffer in self.module.buffers():
            # An expanded buffer cannot be written to, and so has not changed.
            if buffer.layout == torch.strided and buffer.numel() and 0 not in buffer.stride():
                by_dtype[buffer.dtype].append(buffer.data)
        for buffers in by_dtype.values():
            UserGroup(None).broadcast(flat := torch.cat([each.flatten() for each in buffers]))
            for buffer, first in zip(
                buffers, flat.split([b.numel() for b in buffers]), strict=True
            ):
                buffer.copy_(first.view(buffer.shape))


class BoostedOptimizer(ScaledOptimizer):
    """The prepared optimizer of ``model``. Every step notes the gradients' norm.

    With the plugin's ``uses_up_grads`` a step also clears them, as those of ColossalAI's ZeRO do.
    With its ``broadcast_buffers`` a step ends by giving all ranks the buffers of rank 0.
    """

    def __init__(
        self, optim: Optimizer, model: BoostedModel, scale: DynamicScale, plugin: Any
    ) -> None:
        super().__init__(optim, model.engine, scale, plugin.max_norm, plugin.norm_type)
        self.model, self._uses_up_grads = model, plugin.uses_up_grads
        self._broadcast_buffers = plugin.broadcast_buffers and launched_group().size > 1
        self._clipped = False

    def clip_grad_by_norm(self, max_norm: float, norm_type: float = 2.0, **options: Any) -> Tensor:
        """Call ``clip_grad_norm_`` on all groups, and return the norm from before."""
        self._clipped = True
        return super().clip_grad_by_norm(max_norm, norm_type, **options)

    def _update(self) -> None:
        if not (self.max_norm or self._clipped):
            grads = [param.grad for param in self.parameters if param.grad is not None]
            self._grad_norm = nn.utils.get_total_norm(grads)
        super()._update()
        self._clipped = False
        if self._uses_up_grads:
            self.zero_grad()
        if self._broadcast_buffers:
            self.model.broadcast_buffers()
