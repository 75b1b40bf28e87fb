"""``BaseParamHookMgr``."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from overbrim import hooks
from overbrim.hooks.gradients import GradientHook


class BaseParamHookMgr:
    """Gradient hooks on ``params``, which ``remove_hooks`` detaches together.

    Example::

        manager = BaseParamHookMgr(model.parameters())
        manager.register_backward_hooks(lambda param, grad: grad.clamp(-1, 1))
    """

    def __init__(self, params: Iterable[nn.Parameter]) -> None:
        self._params = list(params)
        self._handles: list[hooks.Handle] = []

    def register_backward_hooks(self, fn: GradientHook) -> None:
        """Call ``fn(param, grad)`` once a backward for each trainable parameter.

        ``grad`` is the sum over all its uses. A returned tensor replaces it.
        """
        self._handles.append(hooks.on_gradient(self._params, fn))

    def remove_hooks(self) -> None:
        """Detach every hook that was registered here."""
        while self._handles:
            self._handles.pop().remove()
