"""The Python state of modules that a graph bakes in: settings, adapters, hooks and addresses."""

from __future__ import annotations

import enum
import inspect
import numbers
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.ops.attention.observers import is_stock, replaced_forward
from overbrim.platform.ownership import is_internal
from overbrim.platform.torch_private import compiler, module_fields

PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_VALUES = (numbers.Number, str, enum.Enum, np.generic, torch.dtype, torch.device, type(None))
# Besides the standard library, the files of a model import functions from these.
_PACKAGES = {"torch", "transformers", "peft", "kernels", "huggingface_hub", "overbrim"}
_PACKAGES |= {"typing_extensions", "accelerate", "safetensors", *sys.stdlib_module_names}
_TENSORS = (Tensor, nn.Parameter)
_WATCHED_TABLES = {*module_fields.FORWARD_HOOKS, *module_fields.MEMBER_TABLES}
_IGNORED = module_fields.HOOK_FIELDS - _WATCHED_TABLES


def runs_only_library_code(modules: Sequence[nn.Module]) -> bool:
    """Would a replay of the first module's ``forward`` skip nothing that the program wrote?"""
    functions = [F.softmax, F.dropout, *compiler.hooks_of(modules[1:])]
    for kind in {type(module) for module in modules}:
        functions += [kind.forward, kind.__call__]
    functions += [each for each in map(replaced_forward, modules[1:]) if each is not None]
    is_patched = not all(map(inspect.isbuiltin, (F.scaled_dot_product_attention, F.linear)))
    homes = {each.__globals__.get("__name__", "").split(".")[0] for each in _helpers(modules)}
    is_patched |= not homes <= _PACKAGES
    return not is_patched and all(is_internal(each) or is_stock(each) for each in functions)


def _helpers(modules: Sequence[nn.Module]) -> list[Any]:
    """Return the functions in the files that define these modules, which programs may patch."""
    forwards = (inspect.unwrap(kind.forward) for kind in dict.fromkeys(map(type, modules)))  # type: ignore[attr-defined]
    files = {id(names): names for each in forwards if (names := getattr(each, "__globals__", {}))}
    return [each for names in files.values() for each in names.values() if inspect.isfunction(each)]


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
        settings: list[Hashable] = [*(type(each).forward for each in modules), *_helpers(modules)]
        for each in fields:
            for name, value in each.items():
                if type(value) in PLAIN:
                    settings += name, value
                elif name in _WATCHED_TABLES:
                    self._containers.append(value)
                    self._tensors += (x for x in value.values() if type(x) in _TENSORS)
                elif name not in _IGNORED and not callable(value):
                    settings += name, self._settings(value)
                    self._containers += [value] if isinstance(value, dict | list | set) else []
                elif inspect.isfunction(value) or inspect.isbuiltin(value):
                    settings += name, value
        self.settings = tuple(settings)
        # A kernel takes the value of such a tensor as an argument.
        self._numbers = [x for x in self._tensors if x.is_cpu and not x.dim()]
        self._copies = [dict.copy(x) if isinstance(x, dict) else x.copy() for x in self._containers]

    def _settings(self, value: Any) -> Any:
        """Return a value's plain parts, and note its tensors. Other objects count by class."""
        if isinstance(value, _VALUES) or inspect.isbuiltin(value):
            return value
        if isinstance(value, dict):
            return tuple((key, self._settings(each)) for key, each in value.items())
        if isinstance(value, list | tuple | set):
            return tuple(map(self._settings, value))
        if type(value) not in _TENSORS:
            return type(value)
        self._tensors.append(value)
        return value.shape, value.dtype

    def addresses(self) -> tuple[Any, ...]:
        """Return where the modules' plain tensors lie now, and the numbers that some hold."""
        return *map(Tensor.data_ptr, self._tensors), *map(Tensor.item, self._numbers)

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
