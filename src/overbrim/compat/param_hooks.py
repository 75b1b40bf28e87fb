"""``BaseParamHookMgr``."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from overbrim import hooks
from overbrim.hooks.gradients import GradientHook


class BaseParamHookMgr:
    def __init__(self, params: Iterable[nn.Parameter]) -> None:
        self._params = list(params)
        self._handles: list[hooks.Handle] = []

    def register_backward_hooks(self, fn: GradientHook) -> None:
        self._handles.append(hooks.on_gradient(self._params, fn))

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()
