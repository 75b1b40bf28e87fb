"""Intercept the calls of a block's submodules, for the length of one call of the block."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn

from overbrim.blocks.recompute.first_pass import checkpoint_probe
from overbrim.hooks.forward_wrapper import ForwardWrapper, Handler


def has_intermediates(module: nn.Module) -> bool:
    """Is this more than one stock layer? Only then can tiling or compiling it save anything."""
    stock = type(module).__module__.startswith("torch.nn.") and type(module) is not nn.Sequential
    return not stock and next(module.parameters(), None) is not None


def run_with_parts(
    handler: Handler,
    parts: Iterable[nn.Module],
    forward: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Any:
    """Call a block's ``forward``, while ``handler`` takes the calls of these parts.

    A part that the block checkpoints is left alone, since ``handler`` is gone when it runs again.
    """
    is_in_checkpoint = checkpoint_probe()

    def handle(part: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if is_in_checkpoint():
            return forward(*args, **kwargs)
        return handler(part, forward, args, kwargs)

    with ExitStack() as wrappers:
        for part in filter(has_intermediates, parts):
            wrappers.callback(ForwardWrapper(part, "forward", handle).remove)
        return forward(*args, **kwargs)
