"""diffusers' moving average, for a prepared model."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.chunks.storage_format import master_dtype
from overbrim.engine import is_in_chunk
from overbrim.errors import Unsupported

if find_spec("diffusers") is None:
    raise Unsupported("EMAModel needs diffusers: pip install 'overbrim[diffusers]'")

from diffusers import training_utils

__all__ = ["EMAModel"]


class EMAModel(training_utils.EMAModel):
    """``diffusers.EMAModel`` whose average is in fp32, on the host until ``to`` moves it.

    The stock class copies the dtype and device of the weights. After ``prepare`` that is a whole
    model on the GPU. This one takes lazy and prepared parameters, and reads one at a time, so
    streamed weights keep to their budget.

    Args:
        parameters: Those of a model. Before ``prepare``, the average takes their dtype.
        *args, **kwargs: Those of the stock class.

    Example::

        average = EMAModel(unet.parameters(), decay=0.999)
        optimizer.step()
        average.step(unet.parameters())
    """

    def __init__(self, parameters: Iterable[Tensor] | nn.Module, *args: Any, **kwargs: Any) -> None:
        if isinstance(parameters, nn.Module):  # The stock class warns, and changes the schedule.
            super().__init__(parameters, *args, **kwargs)
            self.shadow_params: list[Tensor] = [_first_value(p) for p in parameters.parameters()]
        else:
            super().__init__(map(_first_value, parameters), *args, **kwargs)
        self.foreach = False  # It would fetch every weight at once.

    @torch.no_grad()
    def step(self, parameters: Iterable[Tensor] | nn.Module) -> None:
        """Move the average towards the weights. Any rank may call this alone."""
        params = parameters.parameters() if isinstance(parameters, nn.Module) else parameters
        super().step([])  # It counts the step, and works out the decay.
        share = 1 - self.cur_decay_value
        for average, param in zip(self.shadow_params, params, strict=False):
            value = param.detach().to(average.device)
            if param.requires_grad:
                average.sub_(share * (average - value))
            else:
                average.copy_(value)


def _first_value(param: Tensor) -> Tensor:
    value = lazy.compute(param)
    where = "cpu" if lazy.is_lazy(param) or is_in_chunk(param) else value.device
    dtype = master_dtype(value.dtype) if is_in_chunk(param) else value.dtype
    return value.to(where, dtype, copy=True)
