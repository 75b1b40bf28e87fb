"""From backward until the step, a parameter reads as its gradient, as Gemini's did.

No memory is overwritten: the parameter gets a subclass that passes its gradient to each operation.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.engine import NEEDS_NO_VALUES, Engine, ManagedParam, ShardedGrad, plain_class
from overbrim.errors import OverbrimError
from overbrim.platform.torch_private import absence, internals

_NEEDS_NO_VALUES = NEEDS_NO_VALUES | {Tensor.untyped_storage}
_NEEDS_NO_VALUES |= {torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like}
_ALIASES = {Tensor.detach, internals.GET_DATA}

_by_param = weakref.WeakValueDictionary[int, "ParamsAsGrads"]()


class _ReadsAsGradient(ManagedParam):
    """It is its own ``plain`` class, so the engine keeps it as fetch-on-use goes on and off."""

    original: type[nn.Parameter]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _NEEDS_NO_VALUES:
            with internals.no_subclasses(), absence.ignored():
                return func(*args, **(kwargs or {}))
        # Collectives need memory, which a ShardedGrad does not have.
        needs_memory = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        value_of = functools.partial(_value_of, needs_memory=needs_memory)
        values, named = internals.tree_map_only(_ReadsAsGradient, value_of, (args, kwargs or {}))
        if values and values[0] is not args[0]:
            if func in _ALIASES:
                return values[0]  # Itself, whose version then tells of an edit.
            if func == internals.SET_DATA:
                func = Tensor.copy_
        return func(*values, **named)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self.original(self.clone(), self.requires_grad))

    def __copy__(self) -> nn.Parameter:
        return self.original(self.clone(), self.requires_grad)


@functools.cache
def _reading_class(original: type[nn.Parameter]) -> type[_ReadsAsGradient]:
    bases = (_ReadsAsGradient,) if original is nn.Parameter else (_ReadsAsGradient, original)
    kind: Any = type(original.__name__, bases, {"original": original})
    kind.plain = kind
    return kind


def _value_of(param: nn.Parameter, *, needs_memory: bool) -> Tensor:
    if (owner := _by_param.get(id(param))) is None:
        raise OverbrimError(
            "This parameter's values went away with its prepared model. Keep the model alive, or "
            "take model.state_dict() before dropping it."
        )
    if internals.backward_id() >= 0:  # A plain backward has begun, and recomputes.
        owner.close()
        return param
    return owner.gradient(param, needs_memory=needs_memory)


class ParamsAsGrads:
    """Switches one model's trainable parameters between reading as weights and as gradients.

    The training thread calls it. Autograd's thread only closes it, during a plain backward that the
    training thread waits for. While it is open and not suspended, every trainable parameter has the
    subclass. Whole copies of gradients exist only while it is open.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._slots = engine, engine.trainable_slots()
        self._open = False
        self._copies: dict[Slot, tuple[Tensor, int]] = {}  # each with its version when made
        _by_param.update({id(slot.param): self for slot in self._slots})

    def open(self) -> None:
        self._open = True
        self._set_classes(True)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._set_classes(False)
            self.scatter(dict.fromkeys(slot.chunk for slot in self._engine.all_slots()))

    def suspend(self, *_: object) -> None:
        if self._open:
            self._set_classes(False)

    def resume(self, *_: object) -> None:
        if self._open:
            self._set_classes(True)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.suspend()
        try:
            yield
        finally:
            self.resume()

    def _set_classes(self, reading: bool) -> None:
        for slot in self._slots:
            param, kind = slot.param, type(slot.param)
            if issubclass(kind, _ReadsAsGradient) and not reading:
                param.__class__ = kind.original
                self._engine.param_fetcher.register(slot)
            elif reading and not issubclass(kind, _ReadsAsGradient):
                param.__class__ = _reading_class(plain_class(param))

    def gradient(self, param: nn.Parameter, *, needs_memory: bool) -> Tensor:
        """Return the gradient that ``param`` reads as. Collective, unless it was gathered."""
        if (grad := param.grad) is None:
            return param.new_zeros(param.shape)
        if (slot := self._engine.slot_of(param)) in self._copies:
            return self._copies[slot][0]
        return grad.clone() if needs_memory else grad

    def gather(self, chunks: Iterable[Chunk]) -> None:
        """Make whole copies of these gradients, which one rank can then read alone. Collective."""
        for slot in (slot for chunk in chunks for slot in chunk.slots if self._open):
            if slot not in self._copies and isinstance(slot.param.grad, ShardedGrad):
                whole = self._engine.read_grad(slot)
                self._copies[slot] = whole, internals.version(whole)

    def scatter(self, chunks: Iterable[Chunk]) -> None:
        """Drop the copies, and keep what the program wrote to them."""
        for slot in (slot for chunk in chunks for slot in chunk.slots if slot in self._copies):
            whole, version = self._copies.pop(slot)
            if internals.version(whole) != version and slot.param.grad is not None:
                self._engine.write_grad(slot, whole)
