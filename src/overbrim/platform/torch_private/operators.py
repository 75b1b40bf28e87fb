"""Call a custom operator's Python body without torch's dispatcher, where that changes nothing.

The dispatcher enters Python twice for each call, which takes as long as launching the kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from overbrim.platform.torch_private import compiler

_Operator = TypeVar("_Operator")
_PLAIN_TYPES = frozenset({Tensor, nn.Parameter, int, bool, float, type(None)})


class _DirectOverload(OpOverload):
    body: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        needs_dispatch = (
            torch.compiler.is_dynamo_compiling()
            or torch.is_grad_enabled()
            or kwargs
            or not _PLAIN_TYPES.issuperset(map(type, args))
            or args[0].is_meta
            or torch._C._is_torch_function_mode_enabled()
            or compiler.has_dispatch_mode()
            or compiler.is_transformed()
        )
        return self._op(*args, **kwargs) if needs_dispatch else self.body(*args)


def called_directly(operator: _Operator) -> _Operator:
    """Decorate a ``custom_op`` whose first argument is a tensor, and which has only one kernel.

    Calls on plain tensors with gradients off, as in compiled code, then skip the dispatcher.
    """
    definition: Any = operator
    definition._opoverload.__class__ = _DirectOverload
    definition._opoverload.body = definition._init_fn
    return operator
