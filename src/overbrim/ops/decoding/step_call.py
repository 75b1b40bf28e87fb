"""The arguments of one decode step, as a graph has to see them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from overbrim.ops.decoding import cache_buffers
from overbrim.ops.decoding.module_state import PLAIN
from overbrim.ops.decoding.step import Step
from overbrim.platform.torch_private import compiler, internals

_MASK = "attention_mask"


class StepCall:
    """A cache, a mask, other tensors and constants."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        caches = [name for name, value in kwargs.items() if hasattr(value, "get_seq_length")]
        self.cache_name = caches[0] if len(caches) == 1 else None
        self.cache, self.mask = kwargs.get(self.cache_name or ""), kwargs.get(_MASK)
        self.layers = cache_buffers.growing_layers(self.cache) or []
        self._count = len(args)
        others = (each for each in kwargs.items() if each[0] not in (self.cache_name, _MASK))
        self._given: dict[Any, Any] = dict((*enumerate(args), *others))
        self.tensors = {name: x for name, x in self._given.items() if type(x) is Tensor}

    def is_replayable(self, where: torch.device) -> bool:
        if not self.layers or self._count > 1 or torch.is_grad_enabled():
            return False
        shape = self.layers[0].keys.size(0), self.layers[0].get_seq_length() + 1
        return (
            (self.mask is None or (type(self.mask) is Tensor and self.mask.shape == shape))
            and all(layer.get_seq_length() == shape[1] - 1 for layer in self.layers)
            and all(x.device == where for x in (self.layers[0].keys, *self.tensors.values()))
            and all(type(x) in PLAIN or type(x) is Tensor for x in self._given.values())
            and not compiler.is_observed_by_a_mode()
        )

    def describe(self, kind: str) -> tuple[Any, ...]:
        """Return all that a graph assumes of the arguments, and of torch's global state."""
        given = (
            (name, x.shape, x.dtype) if name in self.tensors else (name, x)
            for name, x in self._given.items()
        )
        matmul = torch.backends.cuda.matmul
        return (
            cache_buffers.describe(self.layers),
            *given,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            matmul.fp32_precision,
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_fp16_reduced_precision_reduction,
        )

    def run(self, forward: Callable[..., Any], table: Tensor, inputs: Sequence[Tensor]) -> Any:
        """Run the decoder's code on stand-ins, and on ``inputs`` in place of the tensors."""
        step = Step(self.cache, self.layers, table)
        given = self._given | dict(zip(self.tensors, inputs, strict=True))
        args = [given.pop(position) for position in range(self._count)]
        output = forward(*args, **given, **{_MASK: step, str(self.cache_name): step.cache})
        step.check(internals.tree_leaves(output))
        return output
