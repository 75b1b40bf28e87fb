"""``recompute``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from overbrim.activations.recompute.call import Call
from overbrim.activations.recompute.call_arguments import Arguments
from overbrim.activations.recompute.module_state import State
from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform.torch_private import internals

_Result = TypeVar("_Result")


def recompute(
    fn: Callable[..., _Result], /, *args: Any, offload: bool = False, **kwargs: Any
) -> _Result:
    """Return ``fn(*args, **kwargs)``, and run it again in backward rather than keep activations.

    The second run has the first one's random streams, autocast settings and module state. With
    ``offload``, the tensor arguments wait in pinned host memory.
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
    arguments = Arguments(args, kwargs)
    roots = [*_modules_behind(fn), *arguments.modules, *arguments.generators]
    state = State(roots, with_variables=False)
    own = sorted(arguments.direct) if offload else arguments.flowing()
    call = Call(getattr(fn, "__qualname__", type(fn).__name__), arguments, state)
    result = call.run(fn, args, kwargs, again=fn, own=own, offload=offload)
    if call.can_replay():
        call.drop()
    else:
        call.move_to_host()
    return result


def _modules_behind(fn: Any) -> Iterator[nn.Module]:
    if isinstance(fn, functools.partial):
        yield from _modules_behind(fn.func)
        candidates = [*fn.args, *fn.keywords.values()]
    else:
        candidates = [fn, getattr(fn, "__self__", None)]
        for cell in getattr(fn, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                candidates.append(cell.cell_contents)
    yield from (each for each in candidates if isinstance(each, nn.Module))
