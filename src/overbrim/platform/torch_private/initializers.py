"""The one initializer of torch's that draws until it likes what it drew."""

from __future__ import annotations

import sys
from types import FrameType

from torch import nn

_TRUNCATED_NORMAL = nn.init._no_grad_trunc_normal_.__code__


def running_rejection_sampler() -> FrameType | None:
    """Return the call of ``trunc_normal_`` that this thread is inside, if any."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _TRUNCATED_NORMAL:
        frame = frame.f_back
    return frame
