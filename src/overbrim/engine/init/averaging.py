"""An ``AveragedModel`` that was made before ``prepare`` is in fp32, and takes no other dtype."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

_UPDATE = AveragedModel.update_parameters.__code__


class _Parameters:
    """Shadows ``model.parameters``, the one way in which the update reaches the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[Tensor]:
        model: Any = self._model()
        params = type(model).parameters(model, *args, **kwargs)
        if torch.compiler.is_compiling() or (caller := sys._getframe(1)).f_code is not _UPDATE:
            return params
        pairs = zip(params, caller.f_locals["self"].parameters(), strict=False)
        return (param.detach().to(average.device, average.dtype) for param, average in pairs)


def serve_averaged_models(model: nn.Module) -> None:
    vars(model)["parameters"] = _Parameters(model)
