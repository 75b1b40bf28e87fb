"""Find out whether the user's code could see the attention mask that Transformers is building.

Overbrim replaces a mask by sequence boundaries only if every function that receives the mask is
stock library code. The checks keep no state, so an interrupted forward leaves nothing to undo.
"""

from __future__ import annotations

import inspect
from collections.abc import Container, Iterator
from types import CodeType, FrameType
from typing import Any

import torch.nn.functional as F
from torch import nn

from overbrim.platform.ownership import is_internal
from overbrim.platform.torch_private import compiler

# Wrappers from torch, peft and Hugging Face's ``kernels`` pass their arguments on unread.
_LIBRARIES = ("transformers.", "torch.", "peft.", "kernels._internals.", "kernels.layer.")
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
EAGER = "eager_attention_forward"


def forward_variables(frame: FrameType | None) -> dict[str, Any]:
    """Return the variables of the stock ``forward`` that is the nearest at or above ``frame``.

    A mask function is given only a config, which several models may share, so the call stack is
    what identifies the model. There are none if code outside Transformers would get the mask first.
    """
    while frame is not None and frame.f_globals.get("__name__", "").startswith("transformers."):
        if frame.f_code.co_name == "forward":
            return frame.f_locals
        frame = frame.f_back
    return {}


def mask_receivers(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the submodules that may be called with a mask that ``parent`` has."""
    for child in parent.children():
        code = _forward_code(child)
        names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        named = any("mask" in name for name in names)
        variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        # An attention module gives its mask to the attention function, not to its projections.
        passes_on = (named or variadic) and _REGISTRY not in code.co_names
        below = list(mask_receivers(child)) if passes_on else []
        # The user's own forward may take the mask as any argument after the first.
        if named or below or ((variadic or len(names) > 1) and not is_stock(type(child).forward)):
            yield from (child, *below)


def attention_function(module: nn.Module) -> Any:
    """Return the function that an attention module calls, or None for any other module."""
    if _REGISTRY not in _forward_code(module).co_names:
        return None
    names = inspect.unwrap(type(module).forward).__globals__
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    return names.get(_REGISTRY, {}).get(name, names.get(EAGER))


def are_unobserved(receivers: list[Any], ours: Container[Any]) -> bool:
    """Return whether a mask would reach one of ``ours`` through stock code alone."""
    functions = [F.softmax, F.dropout, *compiler.hooks_of(receivers)]
    functions += [mode.__torch_function__ for mode in compiler.function_modes()]
    for module in receivers:
        functions += [replaced_forward(module) or type(module).forward, type(module).__call__]
        if _REGISTRY in _forward_code(module).co_names and attention_function(module) not in ours:
            return False
    sdpa_is_stock = inspect.isbuiltin(F.scaled_dot_product_attention)
    return sdpa_is_stock and all(is_internal(each) or is_stock(each) for each in functions)


def replaced_forward(module: nn.Module) -> Any:
    """Return the ``forward`` that is set on the module behind Overbrim's wrappers, or None."""
    forward = vars(module).get("forward")
    while is_internal(forward):
        forward = getattr(forward, "shadowed", None)
    return forward


def _forward_code(module: nn.Module) -> CodeType:
    """Return the code of the class's undecorated forward, or variadic code if it is not Python."""
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    return getattr(forward, "__code__", nn.Module.forward.__code__)


def is_stock(function: Any) -> bool:
    """Return whether a library defines the function and every function that it decorates."""
    # Not ``__module__``, which ``functools.wraps`` copies to the user's wrapper.
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)
