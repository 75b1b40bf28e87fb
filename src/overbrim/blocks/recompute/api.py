"""``overbrim.recompute``: activation checkpointing of one call, with optional offloading."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from overbrim.blocks.recompute.call import RecomputedCall
from overbrim.blocks.recompute.call_arguments import CallArguments
from overbrim.blocks.recompute.module_state import ModuleState
from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform.torch_private import internals

_Result = TypeVar("_Result")


def recompute(
    fn: Callable[..., _Result], /, *args: Any, offload: bool = False, **kwargs: Any
) -> _Result:
    """Call ``fn``, and run it again in backward rather than keep its activations.

    The second run has the first one's random streams, autocast settings and module state. If ``fn``
    cannot be repeated, as when it edits an input, its activations are offloaded instead.

    Args:
        fn: A function or a module.
        *args: Its arguments, nested in any way. None of them has to need a gradient.
        offload: Also keep the tensor arguments, other than weights, on the host until backward.
        **kwargs: Its keyword arguments.

    Returns:
        ``fn(*args, **kwargs)``.

    Raises:
        InvalidInput: ``fn`` is not callable, or ``offload`` is not a bool.
        Unsupported: Under ``torch.func.grad`` and its kin. In backward, if the weights were edited
            since forward, or the second run saves tensors of other shapes.

    Example:
        >>> hidden = overbrim.recompute(layer, hidden, mask=mask, offload=True)
    """
    if not callable(fn):
        raise InvalidInput(f"recompute takes a function or module first, not {type(fn).__name__}.")
    if not isinstance(offload, bool):
        raise InvalidInput(f"offload is True or False, not {offload!r}.")
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_recompute)(fn, args, kwargs, offload)
    return _recompute(fn, args, kwargs, offload)


def _recompute(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], offload: bool
) -> Any:
    if not internals.saved_tensor_hooks_allowed():
        raise Unsupported("recompute cannot run under a torch.func transform. Call fn directly.")
    arguments = CallArguments(args, kwargs)
    roots = [*_modules_behind(fn), *arguments.stateful]
    state = ModuleState(roots, with_variables=False)
    own = sorted(arguments.direct) if offload else arguments.owned_indices()
    call = RecomputedCall(getattr(fn, "__qualname__", type(fn).__name__), arguments, state)
    result = call.run(fn, args, kwargs, again=fn, own=own, offload=offload)
    if call.can_recompute():
        call.drop()
    else:
        call.move_to_host()
    return result


def _modules_behind(fn: Any) -> Iterator[nn.Module]:
    """Yield the modules that ``fn`` is, is a method of, or has in its closure or arguments."""
    if isinstance(fn, functools.partial):
        yield from _modules_behind(fn.func)
        candidates = [*fn.args, *fn.keywords.values()]
    else:
        candidates = [fn, getattr(fn, "__self__", None)]
        for cell in getattr(fn, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                candidates.append(cell.cell_contents)
    yield from (each for each in candidates if isinstance(each, nn.Module))
