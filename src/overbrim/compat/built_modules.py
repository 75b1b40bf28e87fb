"""Finds the modules that are built inside a context."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registration


class Built:
    """``seen(module, name, tensor)`` is called for each parameter and buffer as it is assigned."""

    def __init__(self, seen: Callable[[nn.Module, str, Tensor], None]) -> None:
        self._seen = seen
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def note(module: nn.Module, name: str, value: Any) -> None:
            if threading.get_ident() == thread:
                self._modules[id(module)] = module
                if isinstance(value, Tensor):
                    self._seen(module, name, value)

        with ExitStack() as hooks:
            hooks.enter_context(registration.register_module_parameter_registration_hook(note))
            hooks.enter_context(registration.register_module_buffer_registration_hook(note))
            hooks.enter_context(registration.register_module_module_registration_hook(note))
            yield

    def together(self) -> nn.Module:
        """Return one module that holds them all. A deep copy is found through its parent."""
        return nn.ModuleList(list(self._modules.values()))
