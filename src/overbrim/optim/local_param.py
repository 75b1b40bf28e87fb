"""Parameters that stay outside the chunks: whole on their rank, with a real ``.grad``."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from overbrim.chunks.storage_format import master_dtype


@dataclass(eq=False, repr=False)
class LocalParam:
    """A parameter in no chunk. It keeps its dtype, and in half precision has an fp32 master."""

    name: str
    param: nn.Parameter
    _master: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.param.dtype

    def master(self) -> Tensor:
        """Return the master, after copying in the elements that the user has edited."""
        weights = self.param.detach()
        if master_dtype(self.dtype) == self.dtype:
            self._master = None  # The parameter may have been cast from half precision.
            return weights
        if self._master is None:
            self._master = weights.to(master_dtype(self.dtype))
        unedited = self._master.to(weights.dtype) == weights
        return torch.where(unedited, self._master, weights, out=self._master)

    def follow(self) -> None:
        """Move the master to the device that the parameter is on now."""
        if self._master is not None:
            self._master = self._master.to(self.param.device)

    def write_master(self, values: Tensor) -> None:
        """Set the master to ``values``, and the parameter to their rounding."""
        if (dtype := master_dtype(self.dtype)) != self.dtype:
            values = self._master = values.to(self.param.device, dtype, copy=True)
        self.param.detach().copy_(values)
