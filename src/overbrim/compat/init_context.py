"""``ColoInitContext``, and its base, which finds the modules that are built inside a context."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registration

from overbrim.compat.devices import DeviceLike, resolve
from overbrim.compat.options import refuse_unless_neutral
from overbrim.engine import is_in_chunk


class InitContext(ABC):
    """Converts, as it ends, the modules that the entering thread built. They are held weakly."""

    def __enter__(self) -> Self:
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()
        thread = threading.get_ident()

        def record(module: nn.Module, name: str, value: Any) -> None:
            if threading.get_ident() == thread:
                self._modules[id(module)] = module
                if isinstance(value, Tensor):
                    self._on_tensor(module, name, value)

        self._stack = stack = ExitStack()
        stack.enter_context(self._construction())
        stack.enter_context(registration.register_module_parameter_registration_hook(record))
        stack.enter_context(registration.register_module_buffer_registration_hook(record))
        stack.enter_context(registration.register_module_module_registration_hook(record))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stack.close()
        if error_type is None:  # A deep copy is found through its parent.
            self.convert(nn.ModuleList(list(self._modules.values())))

    def _construction(self) -> AbstractContextManager[object]:
        """Return a further context in which the modules are built."""
        return nullcontext()

    @abstractmethod
    def _on_tensor(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        """Note a parameter or a buffer as it is assigned."""

    @abstractmethod
    def convert(self, model: nn.Module) -> None:
        """Convert the tensors of ``model``, which holds all modules that were built."""


_NEUTRAL = {"default_pg": None, "default_dist_spec": None, "lazy_memory_allocate": False}


class ColoInitContext(InitContext):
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
        return super().__enter__()

    def _on_tensor(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        self._as_built[id(module), name] = tensor.device, tensor.dtype

    def convert(self, model: nn.Module) -> None:
        for module in model.modules():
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
