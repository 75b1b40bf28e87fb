"""The private torch names that recomputation relies on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.modules import module as _module

_CHECKPOINT_FILE = torch.utils.checkpoint.__file__
# Calling a module runs the second of these attributes if it is set, and else the first.
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"


def cuda_generators(*, start: bool) -> tuple[torch.Generator, ...]:
    """They exist only once CUDA has started, which a forked process cannot do."""
    if start and not torch.cuda._is_in_bad_fork() and torch.cuda.is_available():
        torch.cuda.init()
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


def graph_is_kept() -> bool:
    """Will the saved tensors outlive the running backward? Also true outside any."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def inside_torch_checkpoint(below: CodeType | None = None) -> bool:
    """Was the caller reached through torch's checkpoint, since the last call of ``below``?"""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not below:
        if frame.f_code.co_filename == _CHECKPOINT_FILE:
            return True
        frame = frame.f_back
    return False


def is_checkpoint_hook(pack: Callable[..., Any]) -> bool:
    """Is this the saved-tensor hook of either pass of torch's non-reentrant checkpoint?"""
    return getattr(pack, "__module__", None) == torch.utils.checkpoint.__name__


def forward_hook_tables(modules: Iterable[nn.Module]) -> Iterator[dict[int, Callable[..., Any]]]:
    """Return every table of hooks that runs around these modules' forward."""
    yield from (_module._global_forward_pre_hooks, _module._global_forward_hooks)
    for module in modules:
        yield from (module._forward_pre_hooks, module._forward_hooks)


def child(parent: nn.Module, name: str) -> nn.Module | None:
    return parent._modules.get(name)
