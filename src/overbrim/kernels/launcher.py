"""Launch a Triton kernel again without Triton's search for its compiled variant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a variant for pointers that are multiples of this.


class Launcher:
    """Launches a kernel whose parameters are tensors, then integers, and then constants.

    It remembers the compiled variant for each set of integers, so none of them may vary with the
    batch. Any thread may call it, on its current stream.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._variants: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __call__(
        self,
        grid: tuple[int, int, int],
        tensors: Sequence[Tensor],
        integers: Sequence[int],
        options: Mapping[str, Any],
    ) -> None:
        """``options`` has the kernel's constants, and Triton's own such as ``num_warps``."""
        index = tensors[0].get_device()
        kinds = [(tensor.dtype, tensor.data_ptr() % _ALIGNMENT) for tensor in tensors]
        key = index, *kinds, *integers, *options.values()
        with torch.cuda.device(index):
            compiled, constants = self._variants.get(key, (None, []))
            if compiled is not None:
                compiled[grid](*tensors, *integers, *constants)
            else:  # The first launch, or any under Triton's interpreter, which compiles nothing.
                names = self._kernel.arg_names[len(tensors) + len(integers) :]
                compiled = self._kernel[grid](*tensors, *integers, **options)
                self._variants[key] = compiled, [options[name] for name in names]
