"""``ColoInitContext``, and its base, which finds the modules that are built inside a context."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registration

from overbrim.compat.devices import DeviceLike, resolve
from overbrim.compat.options import refuse_unless_neutral
from overbrim.engine import is_in_chunk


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


_NEUTRAL = {"default_pg": None, "default_dist_spec": None, "lazy_memory_allocate": False}


class ColoInitContext:
    """Move the parameters and buffers built inside to ``device``, and cast floats to ``dtype``.

    They move as the context ends, so a seed gives the values that it gives without it. An option
    for tensor parallelism raises ``Unsupported``.

        with ColoInitContext(device=get_current_device()):
            model = Net()
    """

    def __init__(
        self, device: DeviceLike = "cpu", dtype: torch.dtype = torch.float32, **options: Any
    ) -> None:
        refuse_unless_neutral("ColoInitContext", options, _NEUTRAL)
        self._device, self._dtype = resolve(device), dtype

    def __enter__(self) -> Self:
        self._as_built: dict[tuple[int, str], tuple[torch.device, torch.dtype]] = {}
        self._built, self._stack = BuiltModules(self._record), ExitStack()
        self._stack.enter_context(self._built.collecting())
        return self

    def _record(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        self._as_built[id(module), name] = tensor.device, tensor.dtype

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stack.close()
        if error_type is not None:
            return
        for module in self._built.as_one_module().modules():
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, tensor in own:
                if not is_in_chunk(tensor) and not nn.parameter.is_lazy(tensor):
                    self._move(tensor, self._as_built.get((id(module), name)))

    def _move(self, tensor: Tensor, as_built: tuple[torch.device, torch.dtype] | None) -> None:
        """In place, which keeps ties. A later ``.cuda()`` or ``.half()`` inside is kept."""
        device, dtype = as_built or (tensor.device, tensor.dtype)
        cast = tensor.dtype == dtype and tensor.is_floating_point()
        tensor.data = tensor.data.to(
            self._device if tensor.device == device else tensor.device,
            self._dtype if cast else tensor.dtype,
        )
