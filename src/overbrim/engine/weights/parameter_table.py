"""Replace a module's ``_parameters``, so that forward and backward get the working weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from overbrim.engine.weights import registry
from overbrim.engine.weights.call_stack import CallStack
from overbrim.platform.torch_private import internals


class ParameterTable(dict[str, Any]):
    """``module.weight`` looks its name up here. ``parameters()`` iterates, and bypasses that."""

    def __init__(self, module: nn.Module, call_stack: CallStack) -> None:
        super().__init__(internals.parameter_table(module).items())
        self._call_stack = call_stack
        slots = {name: registry.by_param.get(id(param)) for name, param in self.items()}
        # Working dtypes, to cast a tensor that ``functional_call`` puts in a parameter's place.
        self._dtypes = {name: s.chunk.dtype for name, s in slots.items() if s and s.is_split}
        # Between ``show`` and ``stop_showing``: the module's ``__dict__``, and the names put there.
        self._fields: dict[str, Any] = {}
        self._shown: Collection[str] = ()

    def show(self, module: nn.Module, weights: dict[str, Any]) -> None:
        """Let ``module.weight`` find these tensors at once. See Note [Unhooked modules]."""
        weights = weights | {name: None for name, param in self.items() if param is None}
        self._fields, self._shown = vars(module), weights.keys()
        self._fields.update(weights)

    def stop_showing(self) -> None:
        for name in self._shown:
            self._fields.pop(name, None)
        self._fields, self._shown = {}, ()

    def __delitem__(self, name: str) -> None:
        self.stop_showing()
        super().__delitem__(name)

    def __getitem__(self, name: str) -> Any:
        """Return the fetched working weight inside forward and backward, and else the parameter."""
        param = super().__getitem__(name)
        if param is None or torch.compiler.is_compiling():
            return param
        slot, calls = registry.by_param.get(id(param)), self._call_stack
        if not (calls.uses_working_weights() if slot and slot.is_split else calls.is_running()):
            return param
        if slot is None:
            # ``torch.func.functional_call`` has put a tensor in a parameter's place.
            return param.to(self._dtypes[name]) if name in self._dtypes else param
        fetcher = registry.fetcher_of(slot)
        fetcher.edits.store_master(slot)
        fetcher.acquire_for_lookup(slot.chunk)
        return slot.working

    def __setitem__(self, name: str, param: Any) -> None:
        """Store the parameter itself, even if its working weight is assigned."""
        self.stop_showing()
        slot = registry.by_param.get(id(param))
        super().__setitem__(name, param if slot is None else slot.param)


@contextmanager
def holding_working_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put working weights in the modules' tables for the block, for compiled code to read."""
    swapped = [
        (table, name, slot)
        for table in map(internals.parameter_table, modules)
        for name, param in table.items()
        if (slot := registry.by_param.get(id(param))) and param is not slot.working
    ]
    try:
        for table, name, slot in swapped:
            dict.__setitem__(table, name, slot.working)
        yield
    finally:
        for table, name, slot in swapped:
            if dict.get(table, name) is slot.working:
                dict.__setitem__(table, name, slot.param)
