"""Values for the few meta tensors that a model reads: masks, positions and routing.

Whatever follows from the example inputs is worked out exactly, on the CPU. Whatever follows from
weights is guessed at random, which spreads tokens evenly over experts.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from overbrim.errors import Unsupported
from overbrim.platform.torch_private import meta_ops

_CPU = torch.device("cpu")
_MOST_BYTES, _MOST_FLOATS = 64 << 20, 1 << 16


class _Known(NamedTuple):
    memory: UntypedStorage
    guessed: bool


def _view_like(memory: UntypedStorage, like: Tensor) -> Tensor:
    blank = torch.empty(0, dtype=like.dtype, device=_CPU)
    return blank.set_(memory, like.storage_offset(), like.shape, like.stride())


def _is_small(tensor: Tensor) -> bool:
    return max(tensor.nbytes, tensor.untyped_storage().nbytes()) <= _MOST_BYTES


def _is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


class MetaValues:
    """CPU values of meta tensors. Kept by storage, so views and writes need no special rules."""

    def __init__(self) -> None:
        self._known = weakref.WeakKeyDictionary[UntypedStorage, _Known]()
        self._generator = torch.Generator(_CPU).manual_seed(0)
        self.read_a_guess = False

    def remember(self, meta: Tensor, value: Tensor, *, guessed: bool = False) -> None:
        """Store the real values of a meta tensor, unless it is large."""
        if _is_small(meta):
            memory = torch.zeros(meta.untyped_storage().nbytes(), dtype=torch.uint8, device=_CPU)
            _view_like(memory.untyped_storage(), meta).copy_(value)
            self._known[meta.untyped_storage()] = _Known(memory.untyped_storage(), guessed)

    def _is_exact(self, tensor: Tensor) -> bool:
        if not tensor.is_meta:
            return True
        known = self._known.get(tensor.untyped_storage())
        return known is not None and not known.guessed

    def _value(self, tensor: Tensor) -> Tensor:
        """Return a tensor's known values on the CPU, or else made-up ones."""
        if not tensor.is_meta:
            return tensor.cpu()
        if known := self._known.get(tensor.untyped_storage()):
            return _view_like(known.memory, tensor)
        if _is_discrete(tensor):
            return torch.ones(tensor.shape, dtype=tensor.dtype, device=_CPU)
        return torch.rand(tensor.shape, generator=self._generator, device=_CPU).to(tensor.dtype)

    def _run(self, op: meta_ops.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on the CPU, on the values of its meta arguments."""
        args, kwargs = meta_ops.tree_map_only(Tensor, self._value, (args, kwargs))
        return op(*args, **(kwargs | {"device": _CPU} if "device" in kwargs else kwargs))

    def read(
        self, op: meta_ops.OpOverload, args: Any, kwargs: dict[str, Any], inputs: Sequence[Tensor]
    ) -> tuple[Any, bool]:
        """Return the real result of an operator that needs values, and whether it is a guess."""
        for tensor in inputs:
            if tensor.nbytes > _MOST_BYTES:
                raise Unsupported(
                    f"The model reads the values of a tensor of shape {list(tensor.shape)} (in "
                    f"{meta_ops.traits(op).name}), which is too large to work out without running "
                    "it. Plan a smaller batch, or leave example_inputs out to plan the state alone."
                )
        guessed = not all(map(self._is_exact, inputs))
        self.read_a_guess |= guessed
        return self._run(op, args, kwargs), guessed

    def follow(
        self,
        op: meta_ops.OpOverload,
        args: Any,
        kwargs: dict[str, Any],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """Repeat a meta operator on the CPU, if it is cheap and the model may branch on it."""
        traits = meta_ops.traits(op)
        discrete = any(map(_is_discrete, outputs))
        exact = all(map(self._is_exact, inputs))
        # A router may count its tokens in floats, from indices that are themselves a guess.
        at_hand = all(not x.is_meta or x.untyped_storage() in self._known for x in inputs)
        wanted = discrete or (at_hand and all(each.numel() <= _MOST_FLOATS for each in outputs))
        results = None
        if wanted and not traits.random and all(map(_is_small, (*inputs, *outputs))):
            try:
                results = meta_ops.tree_leaves(self._run(op, args, kwargs))
            except (RuntimeError, IndexError):
                results = None  # The CPU lacks the kernel, or a guess is out of range.
        if results is not None and not traits.writes:
            real = (each for each in results if isinstance(each, Tensor))
            for meta, value in zip(outputs, real, strict=True):
                self.remember(meta, value, guessed=not exact)
        elif traits.writes:
            for storage in (meta.untyped_storage() for meta in outputs):
                known = self._known.pop(storage, None)
                if known and results is not None:
                    self._known[storage] = known._replace(guessed=not exact)
