"""Run a function of a whole state dict on a few tensors at a time.

A trial on meta tensors shows which inputs each output needs, so no rule of the function's is
repeated here.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from overbrim.checkpoints.tensorfile import TensorEntry, meta_like
from overbrim.platform.torch_private import internals

Convert = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class TracedOutput(NamedTuple):
    meta: Tensor
    sources: tuple[str, ...]
    unchanged: bool


class _DependencyTracker(TorchFunctionMode):
    """Union-find over meta tensors: the inputs and outputs of a call join one component."""

    def __init__(self) -> None:
        super().__init__()
        self._parents: dict[int, int] = {}
        self._alive: list[Tensor] = []  # Or their ids could be used again.

    def component(self, tensor: Tensor) -> int:
        key = id(tensor)
        while key in self._parents:
            key = self._parents[key]
        return key

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            args = args[0], _on_host(args[1])
        result = func(*args, **(kwargs or {}))
        leaves = internals.tree_leaves((args, kwargs, result))
        involved = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_meta]
        self._alive += involved
        for tensor in involved[1:]:
            if (component := self.component(tensor)) != (first := self.component(involved[0])):
                self._parents[component] = first
        return result


def _on_host(index: Any) -> Any:
    """A list of flags would become a meta tensor, whose true elements cannot be counted."""
    if isinstance(index, tuple):
        return tuple(map(_on_host, index))
    flags = isinstance(index, list) and index and all(isinstance(each, bool) for each in index)
    return torch.tensor(index, device="cpu") if flags else index


def meta_tensors(entries: Sequence[TensorEntry]) -> dict[str, Tensor]:
    return {entry.key: meta_like(entry) for entry in entries}


def trace_conversion(convert: Convert, inputs: Mapping[str, Tensor]) -> dict[str, TracedOutput]:
    """Run ``convert`` on meta tensors, and return the inputs that each output depends on."""
    with _DependencyTracker() as tracker:
        results = convert(dict(inputs))
    components: dict[int, list[str]] = {}
    for key, tensor in inputs.items():
        components.setdefault(tracker.component(tensor), []).append(key)
    keys = {id(tensor): key for key, tensor in inputs.items()}
    outputs = {}
    for key, result in results.items():
        unchanged = id(result) in keys
        sources = [keys[id(result)]] if unchanged else components.get(tracker.component(result), [])
        outputs[key] = TracedOutput(result, tuple(sources), unchanged)
    return outputs


def _convert_part(
    convert: Convert, entries: Sequence[TensorEntry], sources: Sequence[str]
) -> Mapping[str, Tensor]:
    real = {entry.key: entry.whole() for entry in entries if entry.key in sources}
    try:
        return convert(dict(real))
    except ValueError:  # A rule may insist on tensors that these results do not depend on.
        return convert(meta_tensors(entries) | real)


def converted(convert: Convert, entries: Sequence[TensorEntry]) -> list[TensorEntry]:
    """Return the entries of ``convert``'s result. One that is only renamed is never held whole."""
    by_key = {entry.key: entry for entry in entries}
    latest: dict[tuple[str, ...], dict[str, Tensor]] = {}

    def read(key: str, sources: tuple[str, ...], part: slice) -> Tensor:
        if sources not in latest:
            latest.clear()
            latest[sources] = dict(_convert_part(convert, entries, sources))
        results = latest[sources]
        results[key] = results[key].reshape(-1)
        return results[key][part]

    components: dict[tuple[str, ...], list[TensorEntry]] = {}
    for key, (like, sources, unchanged) in trace_conversion(convert, meta_tensors(entries)).items():
        if unchanged:
            entry = dataclasses.replace(by_key[sources[0]], key=key)
        else:
            read_result = functools.partial(read, key, sources)
            entry = TensorEntry(key, like.dtype, tuple(like.shape), read_result)
        components.setdefault(sources, []).append(entry)
    return [entry for component in components.values() for entry in component]
