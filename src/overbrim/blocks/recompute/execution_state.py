"""What a computation depends on beside its arguments: generators, autocast, kernel choices."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.backends import cuda

from overbrim.blocks import rng_state
from overbrim.ops.experts import stack_watch
from overbrim.platform.torch_private import compiler

_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (rng_state.capture, rng_state.rewind),
    (random.getstate, random.setstate),
    (lambda: np.random.get_state(legacy=False), np.random.set_state),
    (torch.get_default_dtype, torch.set_default_dtype),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
]


def generator_states() -> list[Any]:
    """Return the states of torch's, Python's and NumPy's generators, in a form that compares."""
    numpy_state: Any = np.random.get_state()
    return [rng_state.as_bytes(), random.getstate(), numpy_state[1].tobytes(), *numpy_state[2:]]


class ExecutionState:
    """A snapshot of those settings, taken before the first pass and restored for the second.

    Generators and kernel choices belong to the process, so other threads see the restored ones.
    """

    def __init__(self) -> None:
        self._settings = [read() for read, _ in _SETTINGS]
        self._time = stack_watch.forward_time()
        self._default_device = torch.get_default_device()
        self._casting_modes = compiler.engine_modes()
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for (read, write), value in zip(_SETTINGS, self._settings, strict=True):
                stack.callback(write, read())
                write(value)
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, self._caches_casts))
            if self._default_device != torch.get_default_device():
                stack.enter_context(self._default_device)
            for mode in () if compiler.engine_modes() else self._casting_modes:
                stack.enter_context(mode)
            stack.enter_context(stack_watch.repeating(self._time))
            stack.enter_context(torch.enable_grad())
            yield
