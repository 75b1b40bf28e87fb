"""The Python state of modules that a graph bakes in: settings, adapters, hooks and addresses."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.ops.attention.observers import is_stock
from overbrim.platform.ownership import is_internal
from overbrim.platform.torch_private import compiler, module_fields

PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_TENSORS = (Tensor, nn.Parameter)
_WATCHED_TABLES = {*module_fields.FORWARD_HOOKS, *module_fields.MEMBER_TABLES}
_IGNORED = module_fields.HOOK_FIELDS - _WATCHED_TABLES


def runs_only_library_code(modules: Sequence[nn.Module]) -> bool:
    """Would a replay of the first module's ``forward`` skip nothing that the program wrote?"""
    functions = [F.softmax, F.dropout, *compiler.hooks_of(modules[1:])]
    for kind in {type(module) for module in modules}:
        functions += [kind.forward, kind.__call__]
    for module in modules[1:]:
        forward = vars(module).get("forward")
        while is_internal(forward):
            forward = forward.shadowed  # type: ignore[union-attr]
        functions += [] if forward is None else [forward]
    is_patched = not all(map(inspect.isbuiltin, (F.scaled_dot_product_attention, F.linear)))
    return not is_patched and all(is_internal(each) or is_stock(each) for each in functions)


def _settings(value: Any) -> Any:
    """Return a value's plain parts. An object such as a function counts by its class alone."""
    if type(value) in PLAIN or inspect.isbuiltin(value):
        return value
    if isinstance(value, dict):
        return tuple((key, _settings(each)) for key, each in value.items())
    if isinstance(value, list | tuple | set):
        return tuple(map(_settings, value))
    return (value.shape, value.dtype) if type(value) in _TENSORS else type(value)


class ModuleState:
    """A snapshot of some modules and their configs.

    Attributes:
        settings: Equal for two snapshots, even of different calls, if the same kernels would run.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._hooks = compiler.hooks_of([])
        fields = [*map(vars, modules), *map(vars, _configs(modules))]
        self._containers: list[Any] = list(fields)
        self._tensors: list[Tensor] = []
        settings: list[Hashable] = [tuple(type(module).forward for module in modules)]
        for each in fields:
            for name, value in each.items():
                if type(value) in PLAIN:
                    settings += name, value
                elif name in _WATCHED_TABLES:
                    self._containers.append(value)
                    self._tensors += (x for x in value.values() if type(x) in _TENSORS)
                elif name not in _IGNORED and not callable(value):
                    settings += name, _settings(value)
                    self._containers += [value] if isinstance(value, dict | list | set) else []
                    self._tensors += [value] if type(value) in _TENSORS else []
                elif inspect.isfunction(value) or inspect.isbuiltin(value):
                    settings += name, value
        self.settings = tuple(settings)
        self._copies = [dict.copy(x) if isinstance(x, dict) else x.copy() for x in self._containers]

    def addresses(self) -> tuple[int, ...]:
        """Return where the modules' buffers and plain parameters lie now."""
        return tuple(map(Tensor.data_ptr, self._tensors))

    def is_current(self) -> bool:
        """Is every attribute, hook and member still the same? It runs no Python for a module."""
        try:
            return self._containers == self._copies and compiler.hooks_of([]) == self._hooks
        except RuntimeError:  # A tensor was replaced, and has no single truth value.
            return False


def _configs(modules: Sequence[nn.Module]) -> Iterator[Any]:
    kind = sys.modules["transformers.configuration_utils"].PreTrainedConfig
    configs = (vars(module).get("config") for module in modules)
    return iter({id(each): each for each in configs if isinstance(each, kind)}.values())
