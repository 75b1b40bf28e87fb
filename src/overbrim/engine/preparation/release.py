"""Undo a provisional preparation, so that the model is an ordinary lazy one again.

Note [provisional models]: a model that is called before anything has prepared it may be frozen for
good, or be about to train. It is prepared frozen on this rank alone, in its own dtypes, and it
counts as unprepared everywhere but in the budgets. Whatever would change how it is stored releases
it first: a real ``prepare``, an optimizer's step, a cast, a move, a resize, or a merge into a
quantized weight. Its parameter objects stay, and the unedited ones read their files again.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.chunks.chunk import Slot
from overbrim.engine.edits.edit_tracker import fingerprint
from overbrim.engine.edits.state_dict import deferred_master
from overbrim.engine.engine import Engine
from overbrim.engine.prepared_models import engines
from overbrim.engine.weights import registry
from overbrim.engine.weights.managed import MixedIn, plain_class, set_class
from overbrim.engine.weights.module_methods import added_fields, make_plain, override
from overbrim.errors import Unsupported
from overbrim.hooks.forward_wrapper import ForwardWrapper
from overbrim.memory.arrays import blocks
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import dispatch, internals, module_fields


class Listeners(NamedTuple):
    """What is called with a model once it is lazy again."""

    on_release: Callable[[nn.Module], object]
    before_step: Callable[[nn.Module], object]  # in its place, if an optimizer is about to step


_live = weakref.WeakSet["Provisional"]()


class _Watched(nn.Parameter):
    """Mixed into a provisional model's parameters, to notice ``p.data = x`` before it happens."""

    unwatched: type[nn.Parameter]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A copy, or a replacement made by ``type(param)(values)``, is an ordinary parameter."""
        return cls.unwatched(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        if _may_be_merged_into(self, sys._getframe(1)):
            release_holders([self])
        return Tensor.data.__get__(self) if isinstance(self, _Watched) else self.data  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        is_alike = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
        if not is_alike or _may_be_merged_into(self, sys._getframe(1)):
            release_holders([self])
        if isinstance(self, _Watched):
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        else:  # It is lazy now.
            self.data = value


def _may_be_merged_into(param: Tensor, caller: FrameType) -> bool:
    """Return whether peft wants ``.data`` of a quantized weight, which only a lazy model can edit.

    Its layers may have been added after the model was prepared, so their methods have no hooks.
    """
    slot, package = registry.by_param.get(id(param)), caller.f_globals.get("__package__") or ""
    if slot is None or not (slot.chunk.quantized and package.startswith("peft.")):
        return False
    return not registry.fetcher_of(slot).call_stack.is_running()


@functools.cache
def _watched_class(kind: type[nn.Parameter]) -> type[_Watched]:
    return type(kind.__name__, (_Watched, kind), {"unwatched": kind})


def _watch(param: Tensor) -> None:
    """Mix ``_Watched`` in beneath the engine's own class, which comes and goes."""
    kind = type(param)
    param.__class__ = _watched_class(plain_class(param))
    set_class(param, kind.__bases__[0] if issubclass(kind, MixedIn) else None)


def _wrappers_in(model: nn.Module) -> Iterator[ForwardWrapper]:
    for value in [value for module in model.modules() for value in vars(module).values()]:
        while isinstance(value, ForwardWrapper):
            yield value
            value = value.shadowed


def _refuse_backward(*_: Any) -> NoReturn:
    raise Unsupported(
        "A model that was given to no Accelerator or Trainer was cast, moved, resized, prepared or "
        "stepped between its forward and this backward, so its weights have left the graph. Do "
        "that before the forward, or after the backward."
    )


class _GraphGuard:
    """A pre-hook of the autograd nodes that a model returned. It keeps no engine alive."""

    is_released = awaits_backward = False

    def __call__(self, *_: Any) -> None:
        self.awaits_backward = False
        if self.is_released:
            _refuse_backward()


@internal
class Provisional:
    """What it takes to release one model. The model's methods keep it alive."""

    def __init__(self, model: nn.Module, listeners: Listeners) -> None:
        """Record the model as it is before ``prepare``."""
        self._model, self._listeners = weakref.ref(model), listeners
        self._fields = weakref.WeakKeyDictionary({m: added_fields(m) for m in model.modules()})
        params = list(model.parameters())
        self._unread = {id(p): p.detach() for p in params if lazy.has_no_memory(p)}
        self._requiring_grad = {id(param) for param in params if param.requires_grad}
        self._has_made_a_graph, self._graph_guard = False, _GraphGuard()
        self._earlier_wrappers = weakref.WeakSet(_wrappers_in(model))

    def take_over(self, model: nn.Module, engine: Engine) -> None:
        """Start to watch the model, which has just been prepared."""
        self._engine = engine
        self._wrappers = weakref.WeakSet(_wrappers_in(model)) - self._earlier_wrappers
        self._marks = {slot: _mark(slot, engine.where) for slot in engine.all_slots()}
        for key, slot in engine.slots.items():
            _watch(slot.param)
            # ``prepare`` froze it, but the program may yet choose by this flag what to train.
            if key in self._requiring_grad and not slot.chunk.quantized:
                slot.param.requires_grad_(True)
        for module in model.modules():
            override(module, module_fields.APPLY_METHOD, self._apply)
            override(module, module_fields.LOAD_METHOD, self._load)
        for module in (model, *model.children()):
            module.register_forward_hook(self._note_graph)
        _live.add(self)

    def _note_graph(self, module: nn.Module, args: Any, output: Any) -> None:
        for leaf in internals.tree_leaves(output) if torch.is_grad_enabled() else ():
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                self._has_made_a_graph = True
                if not torch.compiler.is_compiling() and type(leaf) is Tensor and leaf.grad_fn:
                    leaf.grad_fn.register_prehook(self._graph_guard)
                    self._graph_guard.awaits_backward = True

    def _apply(self, module: nn.Module, fn: Callable[..., Tensor], *args: Any, **kw: Any) -> Any:
        """Release the model if ``to`` or the like would change a parameter, and then apply it."""
        slots = filter(None, map(self._engine.slot_of, module.parameters()))
        kinds = {(slot.dtype, len(slot.shape)) for slot in slots}
        where = self._engine.where
        samples = (torch.empty([2] * dims, dtype=dtype, device=where) for dtype, dims in kinds)
        if any(fn(x) is not x or (x.is_cpu and x.is_shared()) for x in samples):
            self.release()
            return getattr(module, module_fields.APPLY_METHOD)(fn, *args, **kw)

        def for_the_rest(tensor: Tensor) -> Tensor:
            return tensor if self._engine.slot_of(tensor) else fn(tensor)

        return getattr(type(module), module_fields.APPLY_METHOD)(module, for_the_rest, *args, **kw)

    def _load(self, module: nn.Module, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        """Release the model before ``load_state_dict(assign=True)`` replaces its parameters."""
        if metadata.get("assign_to_params_buffers"):
            self.release()
        getattr(type(module), module_fields.LOAD_METHOD)(module, state, prefix, metadata, *args)

    def holds_any(self, ids: set[int]) -> bool:
        return not ids.isdisjoint(self._engine.slots)

    def is_idle(self) -> bool:
        """Return whether the program could not tell a release.

        It could in a call, before a backward, and while it holds a view of a weight or a
        ``state_dict()`` value.
        """
        engine = self._engine
        if self._has_made_a_graph or engine.param_fetcher.call_stack:
            return False
        return not self._is_viewed()

    def _is_viewed(self) -> bool:
        engine = self._engine
        engine.settle_edits()  # It forgets the values that the program has dropped.
        has_views = any(engine.loans) or any(chunk.has_aliases() for chunk in engine.chunks)
        return has_views or engine.state_values.is_any_held()

    def release(self, *, for_step: bool = False) -> None:
        """Take the engine off the model. Its memory is freed once no graph refers to it."""
        engine = self._engine
        # A graph holds views too, and its own backward explains what is wrong.
        if for_step and not self._graph_guard.awaits_backward and self._is_viewed():
            raise Unsupported(
                "An optimizer is stepping a model that was given to no Accelerator or Trainer, "
                "while the program holds a view of a weight or a state_dict() value, which would "
                "stop following it. Take that after the first step, or hold a clone."
            )
        engine.param_fetcher.call_stack.unwind(0)  # The model's own forward may cast it.
        with torch.inference_mode(False), torch.no_grad():
            with engine.at_rest("a cast, move or preparation"):
                pass  # The barrier stores the program's edits.
            values = {slot: self._value_of(slot) for slot in engine.all_slots()}
            for module, fields in self._fields.items():
                make_plain(module, fields)
            for wrapper in self._wrappers:  # One that the program has wrapped in turn stays.
                wrapper.close()
            _hand_back(engine, values)
        self._graph_guard.is_released = True
        _live.discard(self)
        if (model := self._model()) is not None:
            del engines[model]
        for each in self._surviving_parts() if model is None else [model]:
            (self._listeners.before_step if for_step else self._listeners.on_release)(each)

    def _surviving_parts(self) -> list[nn.Module]:
        """Return the outermost modules that the program has kept of a model that it dropped."""
        inner = {child for module in self._fields for child in module.children()}
        return [module for module in self._fields if module not in inner]

    def _value_of(self, slot: Slot) -> Tensor:
        """Return a lazy tensor with a parameter's values. Only edited ones take memory."""
        where = self._engine.where
        if id(slot.param) in self._unread and _mark(slot, where) == self._marks[slot]:
            return self._unread[id(slot.param)]
        master = lazy.compute(deferred_master(self._engine, slot, slot.dtype))
        return lazy.deferred(master.clone, slot.shape, slot.dtype).to(where)


def _mark(slot: Slot, where: torch.device) -> list[int]:
    """Return what changes with a parameter's values. A resident weight's edit bumps no revision."""
    if slot.chunk.quantized:
        return []  # It cannot be edited.
    # Always on one device, since each has a hash of its own, and the chunk may move.
    read = slot.chunk.shard.read_master
    return [fingerprint(read(block).to(where)) for block in blocks(slot.piece)]


def _hand_back(engine: Engine, values: Mapping[Slot, Tensor]) -> None:
    """Make the parameter objects lazy, and leave the engine stand-ins that it may free later."""
    for slot, value in values.items():
        param, kind = slot.param, plain_class(slot.param).unwatched  # type: ignore[attr-defined]
        with internals.no_subclasses():
            grad, param.grad = param.grad, None
            source = lazy.make_lazy_subclass(kind, value, param.requires_grad)
        registry.by_param.pop(id(param), None)
        dispatch.replace_impl(param, source, type(source))
        dispatch.mark_parameter(param, True)
        param.grad = grad
        if source.requires_grad:  # A graph that exists would give its gradient to the stand-in.
            source.register_hook(_refuse_backward)
        slot.param = slot.working = source  # type: ignore[assignment]
    engine.slots.clear()


def release_holders(params: Iterable[Tensor], *, for_step: bool = False) -> None:
    """Release each provisional model that holds any of these parameters."""
    ids = set(map(id, params)) if _live else set()
    for each in [each for each in _live if each.holds_any(ids)]:
        each.release(for_step=for_step)


def release_idle() -> None:
    """Let a trained model be planned first. The others get what it leaves, at their next calls."""
    for each in [each for each in _live if each.is_idle()]:
        each.release()
