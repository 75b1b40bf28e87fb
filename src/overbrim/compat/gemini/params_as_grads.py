"""From backward until the step, a parameter reads as its gradient, as Gemini's did.

No memory changes hands: the parameter wears a class that stands its gradient in for it.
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
from overbrim.engine.engine import Engine
from overbrim.engine.grads.sharded_grad import ShardedGrad
from overbrim.engine.params import fetch_on_use, registry
from overbrim.platform.torch_private import internals

_NEEDS_NO_VALUES = fetch_on_use.NEEDS_NO_VALUES | fetch_on_use.accessors(["untyped_storage"])
_NEEDS_NO_VALUES |= {torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like}
_ALIASES = {Tensor.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

_views = weakref.WeakValueDictionary[int, "GradientView"]()


class _ReadsAsGradient(fetch_on_use.FetchOnUse):
    """A ``Guarded`` that is its own plain class, so the engine's dressing leaves it on."""

    usual: type[nn.Parameter]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _NEEDS_NO_VALUES:
            with internals.no_subclasses():
                return func(*args, **(kwargs or {}))
        # Collectives need memory, which the engine's handle of a gradient does not have.
        real = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        value_of = functools.partial(_value_of, real=real)
        values, named = internals.tree_map_only(_ReadsAsGradient, value_of, (args, kwargs or {}))
        if values and values[0] is not args[0]:
            if func in _ALIASES:
                return values[0]  # Itself, whose version then tells of an edit.
            if func == _SET_DATA:
                func = Tensor.copy_
        return func(*values, **named)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self.usual(self.clone(), self.requires_grad))

    def __copy__(self) -> nn.Parameter:
        return self.usual(self.clone(), self.requires_grad)


@functools.cache
def _reading_class(usual: type[nn.Parameter]) -> type[_ReadsAsGradient]:
    bases = (_ReadsAsGradient,) if usual is nn.Parameter else (_ReadsAsGradient, usual)
    kind: Any = type(usual.__name__, bases, {"usual": usual})
    kind.plain = kind
    return kind


def _value_of(param: nn.Parameter, *, real: bool) -> Tensor:
    slot = registry.slot_of(param)
    view = _views[id(param)]
    if internals.backward_id() >= 0:  # A plain backward has begun, and recomputes.
        view.close()
        return param
    return view.gradient(slot, real=real)


class GradientView:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._slots = engine, engine.trainable_slots()
        self._open = False
        self._copies: dict[Slot, tuple[Tensor, int]] = {}  # each with its version when made
        _views.update({id(slot.param): self for slot in self._slots})

    def open(self) -> None:
        self._open = True
        self._dress(True)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._dress(False)
            self.scatter(self._engine.chunks)

    def suspend(self, *_: object) -> None:
        if self._open:
            self._dress(False)

    def resume(self, *_: object) -> None:
        if self._open:
            self._dress(True)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.suspend()
        try:
            yield
        finally:
            self.resume()

    def _dress(self, reading: bool) -> None:
        for slot in self._slots:
            param, kind = slot.param, type(slot.param)
            if issubclass(kind, _ReadsAsGradient) and not reading:
                param.__class__ = kind.usual
                if self._engine.fetches_on_use(slot.chunk):
                    fetch_on_use.enable_fetch_on_use(param)
            elif reading and not issubclass(kind, _ReadsAsGradient):
                fetch_on_use.disable_fetch_on_use(param)
                param.__class__ = _reading_class(type(param))

    def gradient(self, slot: Slot, *, real: bool) -> Tensor:
        """Collective, unless the chunk was gathered."""
        grad = slot.param.grad
        if grad is None:
            return slot.param.new_zeros(slot.shape)
        if slot in self._copies:
            return self._copies[slot][0]
        return grad.clone() if real else grad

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
