"""Parameters that stay outside the chunks: whole on their rank, with a real ``.grad``."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from overbrim.chunks.storage_format import master_dtype


@dataclass(eq=False, repr=False)
class LocalParam:
    name: str
    param: nn.Parameter
    original_dtype: torch.dtype
    _master: Tensor | None = None

    def master(self) -> Tensor:
        """Return the master, after taking in any edit of the working weight."""
        weights = self.param.detach()
        if self._master is None:
            return weights
        unedited = self._master.to(weights.dtype) == weights
        return torch.where(unedited, self._master, weights, out=self._master)

    def write_master(self, values: Tensor) -> None:
        dtype = master_dtype(self.param.dtype)
        if dtype != self.param.dtype:
            self._master = values.to(self.param.device, dtype, copy=True)
        self.param.detach().copy_(values if self._master is None else self._master)
