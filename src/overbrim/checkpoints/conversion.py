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

from overbrim.checkpoints.tensorfile import Entry
from overbrim.platform.torch_private import internals

Convert = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class Output(NamedTuple):
    stand_in: Tensor
    sources: tuple[str, ...]
    unchanged: bool


class _Kinship(TorchFunctionMode):
    """Joins into one family all the meta tensors that meet in a call."""

    def __init__(self) -> None:
        super().__init__()
        self._parents: dict[int, int] = {}
        self._alive: list[Tensor] = []  # Or their ids could be used again.

    def family(self, tensor: Tensor) -> int:
        key = id(tensor)
        while key in self._parents:
            key = self._parents[key]
        return key

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        leaves = internals.tree_leaves((args, kwargs, result))
        met = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_meta]
        self._alive += met
        for tensor in met[1:]:
            if (family := self.family(tensor)) != (first := self.family(met[0])):
                self._parents[family] = first
        return result


def stand_ins(entries: Sequence[Entry]) -> dict[str, Tensor]:
    return {e.key: torch.empty(e.shape, dtype=e.dtype, device="meta") for e in entries}


def try_out(convert: Convert, entries: Sequence[Entry]) -> dict[str, Output]:
    inputs = stand_ins(entries)
    with _Kinship() as kinship:
        results = convert(dict(inputs))
    families: dict[int, list[str]] = {}
    for key, tensor in inputs.items():
        families.setdefault(kinship.family(tensor), []).append(key)
    keys = {id(tensor): key for key, tensor in inputs.items()}
    return {
        key: Output(result, (keys[id(result)],), unchanged=True)
        if id(result) in keys
        else Output(result, tuple(families.get(kinship.family(result), ())), unchanged=False)
        for key, result in results.items()
    }


def converted(convert: Convert, entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries of ``convert``'s result. What it only renames stays a stream."""
    by_key = {entry.key: entry for entry in entries}
    latest: dict[tuple[str, ...], dict[str, Tensor]] = {}

    def read(key: str, sources: tuple[str, ...], part: slice) -> Tensor:
        if sources not in latest:
            latest.clear()
            latest[sources] = dict(convert({name: by_key[name].whole() for name in sources}))
        results = latest[sources]
        results[key] = results[key].reshape(-1)
        return results[key][part]

    families: dict[tuple[str, ...], list[Entry]] = {}
    for key, (like, sources, unchanged) in try_out(convert, entries).items():
        if unchanged:
            entry = dataclasses.replace(by_key[sources[0]], key=key)
        else:
            entry = Entry(key, like.dtype, tuple(like.shape), functools.partial(read, key, sources))
        families.setdefault(sources, []).append(entry)
    return [entry for family in families.values() for entry in family]
