"""``CheckpointModule``: a module that recomputes its own forward."""

from __future__ import annotations

from typing import Any

from torch import nn

from overbrim.blocks.recompute.api import recompute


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
