"""Let a layer that shares its keys and values with later ones, as Gemma 4's do, be one graph.

Such a layer stores them in a mapping that it is given. A graph that wrote there would be compiled
again for each set of names that the mapping holds, so the writes are made after the graph has run.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_ARGUMENT = "shared_kv_states"
_SLICED = ("position_embeddings", "per_layer_input")  # besides the positional arguments


class _StandIn:
    """Reads from the real mapping, and collects what is written."""

    def __init__(self, shared: Any, written: dict[Any, Any]) -> None:
        self._shared, self._written = shared, written

    def __getitem__(self, name: Any) -> Any:
        return self._shared[name]

    def __setitem__(self, name: Any, tensors: tuple[Tensor, ...]) -> None:
        # Store views: a graph may not output a tensor that it goes on to use.
        self._written[name] = tuple(each.view_as(each) for each in tensors)


def _shares(module: Any, kwargs: dict[str, Any]) -> bool:
    return kwargs.get(_ARGUMENT) is not None and type(module).__module__.startswith("transformers.")


def without_views(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the arguments with copies of the inputs that such a model slices for its layers.

    A dynamic graph guards on a view's base and offset. Each layer has another offset, and a
    recomputation's inputs have no base, so each would compile the layer again.
    """
    if not _shares(module, kwargs):
        return args, kwargs
    return _copied(args), {k: _copied(v) if k in _SLICED else v for k, v in kwargs.items()}


def _copied(value: Any) -> Any:
    if type(value) is Tensor:
        return value.clone(memory_format=torch.contiguous_format)
    return tuple(map(_copied, value)) if type(value) is tuple else value


def with_stand_in(module: Any, kwargs: dict[str, Any], updates: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments for compiled code, whose writes will go into ``updates``."""
    if not _shares(module, kwargs):
        return kwargs
    updates[_ARGUMENT] = {}
    return {**kwargs, _ARGUMENT: _StandIn(kwargs[_ARGUMENT], updates[_ARGUMENT])}


def replay(updates: dict[str, Any], kwargs: dict[str, Any]) -> None:
    """Give the real mapping copies of the views that its stand-in collected."""
    for name, tensors in updates.get(_ARGUMENT, {}).items():
        kwargs[_ARGUMENT][name] = tuple(each.clone() for each in tensors)
