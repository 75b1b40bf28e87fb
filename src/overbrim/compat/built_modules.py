"""Finds the modules that are built inside a context."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registration


class BuiltModules:
    """The modules that the thread inside ``collecting`` builds. They are held weakly.

    ``on_tensor(module, name, tensor)`` is called for each parameter and buffer as it is assigned.
    """

    def __init__(self, on_tensor: Callable[[nn.Module, str, Tensor], None]) -> None:
        self._on_tensor = on_tensor
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        thread = threading.get_ident()

        def record(module: nn.Module, name: str, value: Any) -> None:
            if threading.get_ident() == thread:
                self._modules[id(module)] = module
                if isinstance(value, Tensor):
                    self._on_tensor(module, name, value)

        with ExitStack() as hooks:
            hooks.enter_context(registration.register_module_parameter_registration_hook(record))
            hooks.enter_context(registration.register_module_buffer_registration_hook(record))
            hooks.enter_context(registration.register_module_module_registration_hook(record))
            yield

    def as_one_module(self) -> nn.Module:
        """Return one module that holds them all. A deep copy is found through its parent."""
        return nn.ModuleList(list(self._modules.values()))
