"""Module hooks: the fast path that fetches a module's weights and holds them while it runs."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.hooks import RemovableHandle

from overbrim.chunks.chunk import Presence, Slot
from overbrim.engine.engine import Engine
from overbrim.engine.inference.needs import Needs
from overbrim.engine.phase import Phase
from overbrim.engine.prepared_models import model_of
from overbrim.engine.timeline import labelled
from overbrim.engine.weights.call_guard import CallGuard, guard_calls
from overbrim.engine.weights.call_stack import CallStack
from overbrim.engine.weights.parameter_table import ParameterTable, holding_working_weights
from overbrim.engine.weights.saved_weights import needs_saver, saving_weights
from overbrim.engine.weights.working_weights import WatchedWeight, link
from overbrim.errors import Unsupported
from overbrim.ops.experts.stacks import reader_of
from overbrim.platform import signals
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals

_OUTSIDE_COMPILED = "Edit it in the training loop, or do not compile that module."


def _managed_slots(
    engine: Engine, params: Iterable[nn.Parameter], *, split: bool = True
) -> list[Slot]:
    """Return the slots of those parameters that may need a fetch, or with ``split``, a swap."""
    slots = filter(None, map(engine.slot_of, params))
    return [s for s in slots if engine.replanner or not s.chunk.held_once or (split and s.is_split)]


@internal
class _FetchHook:
    """One module's pair of hooks: pin its weights on the device before its call, unpin after."""

    def __init__(self, engine: Engine, module: nn.Module, *, compiled: bool) -> None:
        self._engine, self._compiled = engine, compiled
        own = _managed_slots(engine, module.parameters(recurse=False), split=False)
        self._own = list(dict.fromkeys(slot.chunk for slot in own))
        # A stack with a reader is fetched whole only if some operation uses it whole.
        self._pinned = [chunk for chunk in self._own if not reader_of(chunk.slots[0].param)]
        self._all = _managed_slots(engine, module.parameters())
        self._module = weakref.ref(module)
        self._split = [slot for slot in self._all if slot.is_split]
        self.is_root = False

    def needed(self) -> bool:
        """Does the module have a weight to fetch, or a split one below it that its code may use?"""
        return bool(self._own or self._split)

    def enter(self, module: nn.Module | None, args: tuple[Any, ...]) -> None:
        """The pre-hook: open the call, and count its work for the trace."""
        # Reached while compiling only if the compiled code was not found beforehand.
        if torch.compiler.is_compiling():
            if self._all:
                torch.compiler.disable(self._enter)(True)
        elif not self._adds_nothing():
            with signals.deferred:
                self._enter(self._compiled)
            replanner, module, whole = self._engine.replanner, self._module(), self._compiled
            if replanner is not None and module is not None:
                replanner.count_work(module, args, whole=whole, compiled=whole)

    def _adds_nothing(self) -> bool:
        """Is this call nested, with nothing to fetch? Then it needs no entry on the call stack."""
        fetcher = self._engine.param_fetcher
        calls = fetcher.call_stack
        if self._own or self._compiled or self.is_root or not calls or calls.is_innermost(self):
            return False
        # In a checkpoint, the call must save weights as it will when recomputed with no caller.
        if needs_saver(fetcher.has_streamed_chunks):
            return False
        return calls[-1].with_grad == torch.is_grad_enabled()

    def leave(self, *_: Any) -> None:
        """The forward hook: close the call, which unpins its chunks."""
        if torch.compiler.is_compiling():
            if self._all:
                torch.compiler.disable(self._leave)()
        elif self.is_root or self._engine.param_fetcher.call_stack.is_innermost(self):
            self._leave()

    def _enter(self, compiled: bool) -> None:
        """Push the call, pin its chunks, and make autograd save references to streamed weights."""
        param_fetcher = self._engine.param_fetcher
        if not (self.is_root or param_fetcher.call_stack) and internals.backward_id() < 0:
            self._engine.room.before_a_part(with_grad=torch.is_grad_enabled())
        held = param_fetcher.call_stack.open(self).held
        if self.is_root:
            held.enter_context(self._engine.phases.during(Phase.FORWARD, "forward"))
        param_fetcher.forget_pointers()
        if internals.backward_id() < 0:
            self._engine.timeline.passed("forward")
        if self.is_root:
            held.enter_context(labelled("forward"))
        if compiled:  # Compiled code runs no hook, so it needs all its weights at once.
            param_fetcher.pin_plain(self._all, held, WatchedWeight)
        else:
            for chunk in self._pinned:
                param_fetcher.pin(chunk)
                held.callback(param_fetcher.unpin, chunk)
        if compiled and self._split and (module := self._module()) is not None:
            held.enter_context(holding_working_weights(module.modules()))
            held.enter_context(refusing_edits(self._split, "Compiled code", _OUTSIDE_COMPILED))
        held.enter_context(saving_weights(param_fetcher.has_streamed_chunks))

    def _leave(self) -> None:
        self._engine.param_fetcher.call_stack.close(self)
        if self.is_root and sys.exception() is not None:
            self._engine.barrier.communicator.expect_retry()

    def install(self, module: nn.Module) -> list[RemovableHandle]:
        guard_calls(module, self._engine.param_fetcher.call_stack)
        return [
            internals.add_first_pre_hook(module, self.enter),
            module.register_forward_hook(self.leave, always_call=True),
        ]


@contextmanager
def refusing_edits(slots: list[Slot], editor: str, fix: str) -> Iterator[None]:
    """Raise if the block edited a plain working weight: the edit would never reach the master."""
    with internals.no_subclasses():
        before = [(internals.version(slot.working), slot.revision) for slot in slots]
    yield
    for slot, (version, revision) in zip(slots, before, strict=True):
        with internals.no_subclasses():
            rebound = slot.chunk.presence is Presence.PRESENT and not slot.chunk.is_bound(slot)
            edited = rebound or internals.version(slot.working) != version
        if edited and slot.revision == revision:
            raise Unsupported(
                f"{editor} edited {slot.name}, of which it has only a copy in {slot.chunk.dtype}. "
                f"{fix}"
            )


class _HookedCall(CallGuard):
    """Runs the fetch hook outside what ``module.compile()`` made, which would trace it."""

    def __init__(self, module: nn.Module, call_stack: CallStack, hook: _FetchHook) -> None:
        super().__init__(module, call_stack, internals.compiled_call(module))
        self._hook = hook

    def _run(self, args: Any, kwargs: Any) -> Any:
        self._hook.enter(None, args)
        result = super()._run(args, kwargs)
        self._hook.leave()
        return result


def _has_a_forward(module: nn.Module) -> bool:
    """A container has none, and reading a parametrized weight is no forward of the model."""
    defined = type(module).forward is not nn.Module.forward or "forward" in vars(module)
    return defined and not isinstance(module, ParametrizationList)


@internal
class ModuleHooks:
    """All fetch hooks of one model. It is also the root's first pre-hook."""

    def __init__(self, engine: Engine, model: nn.Module) -> None:
        self.engine = engine
        self.needs: Needs | None = None  # set on a device whose budget counts activations
        self._hooks = weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]]()
        self._compiled = weakref.WeakSet[nn.Module]()
        self.hook_modules(model)

    def hook_modules(self, model: nn.Module) -> None:
        """Hook the modules whose weights may need a fetch. Call it again when that set grows."""
        for hook_handle in (each for handles in self._hooks.values() for each in handles):
            hook_handle.remove()
        self._hooks.clear()
        self._compiled.clear()
        for module in model.modules():
            if isinstance(call := internals.compiled_call(module), _HookedCall):
                internals.set_compiled_call(module, call.compiled)
            hook = _FetchHook(self.engine, module, compiled=False)
            # The root's hook covers views such as ``child.weight.T`` in any parent's code.
            hook.is_root = module is model
            if hook.needed():
                call_stack = self.engine.param_fetcher.call_stack
                internals.set_parameter_table(module, ParameterTable(module, call_stack))
            if hook.is_root or (hook.needed() and _has_a_forward(module)):
                self._hooks[module] = hook.install(module)
        self._hooks[model].append(internals.add_first_pre_hook(model, self, with_kwargs=True))
        self._stream = self.engine.device.current_stream_id()
        self._fetches = bool(_managed_slots(self.engine, model.parameters()))
        self._find_compiled(model)

    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Begin a forward, and move a batch that is wholly on the CPU to the device."""
        tensors = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not torch.compiler.is_compiling():
            self._begin(model, tensors, kwargs)
        where = self.engine.device.where
        # A batch that is partly on the GPU was placed on purpose, as with sequence lengths.
        if where.type == "cpu" or not tensors or any(tensor.is_cuda for tensor in tensors):
            return args, kwargs
        if self.engine.world_size > 1 and not torch.compiler.is_compiling():
            # Wait for the stream before the copy does. A copy that waits inside the driver, behind
            # the program's own collective, can block the launch of ours.
            self.engine.record_event().synchronize()
        return internals.tree_map_only(Tensor, lambda tensor: tensor.to(where), (args, kwargs))

    def _begin(self, model: nn.Module, inputs: list[Tensor], kwargs: Any) -> None:
        """Start a forward: store pending edits, find newly compiled blocks, and maybe replan."""
        engine = self.engine
        engine.begin_forward("forward")
        if self._fetches:
            self._find_compiled(model)
        if internals.backward_id() < 0:
            self._follow_stream()
            with signals.deferred:
                engine.grad_reducer.retire_all()  # Free gradient buckets for the activations.
                if torch.is_grad_enabled():
                    self._plan_training(inputs, kwargs)
                elif self.needs is not None and not engine.room.is_held:
                    self._make_room(self.needs, inputs, kwargs)

    def _plan_training(self, inputs: list[Tensor], kwargs: Any) -> None:
        """Return to the training plan, and adapt it to a forward with gradients."""
        engine = self.engine
        engine.room.give_back()
        if engine.replanner is not None:
            labelled, positions = kwargs.get("labels") is not None, kwargs.get("position_ids")
            engine.replanner.before_forward(inputs, labelled=labelled, positions=positions)
        engine.tiers.activations.begin_forward()

    def _make_room(self, needs: Needs, inputs: list[Tensor], kwargs: Any) -> None:
        """Plan a forward without gradients. Within a step, the step's trace covers it."""
        room = self.engine.room
        if (need := needs.of_forward(inputs, kwargs)) is None:
            room.stop_keeping()
            return
        if room.is_training():
            need = need._replace(wanted_bytes=need.least_bytes, passes=0)
        shape = max((x.shape for x in inputs if not x.is_nested), key=torch.Size.numel)
        room.make(need, f"A forward on a batch of {' x '.join(map(str, shape))}")

    def _follow_stream(self) -> None:
        """Relink the working weights if the stream changed: an autograd node keeps its stream."""
        if (stream := self.engine.device.current_stream_id()) != self._stream:
            self._stream = stream
            for slot in (slot for slot in self.engine.all_slots() if slot.is_split):
                link(slot)

    def _find_compiled(self, parent: nn.Module) -> None:
        """Move the hooks of each compiled block to its outside, where they break no graph."""
        for module in internals.compiled_below(parent):
            call = internals.compiled_call(module)
            if call is not None and not isinstance(call, _HookedCall):
                calls, hook = self.engine.param_fetcher.call_stack, self._cover(module)
                internals.set_compiled_call(module, _HookedCall(module, calls, hook))
            elif call is None and module not in self._compiled:
                self._compiled.add(module)
                self._hooks[module] = self._cover(module).install(module)

    def _cover(self, block: nn.Module) -> _FetchHook:
        """Remove our hooks from inside a compiled block, and return one for all its weights."""
        for module in block.modules():
            internals.set_parameter_table(module, dict(internals.parameter_table(module).items()))
            internals.set_compiled_call(module, internals.compiled_call(module))  # No eager guard.
            for hook in self._hooks.pop(module, []):
                hook.remove()
        return _FetchHook(self.engine, block, compiled=True)


def is_fetch_hook(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", hook), _FetchHook | ModuleHooks)


def module_hooks_of(model: nn.Module) -> ModuleHooks:
    return next(h for h in internals.forward_pre_hooks(model) if isinstance(h, ModuleHooks))


def hook_again(engine: Engine) -> None:
    """Hook a model anew after a plan made more of it streamed. No pass may be under way."""
    if (model := model_of(engine)) is not None:
        module_hooks_of(model).hook_modules(model)


@contextmanager
def forward_without_call(model: nn.Module, args: Any, kwargs: Any) -> Iterator[None]:
    """Treat the block as a forward of ``model``, for frameworks that bypass its ``__call__``."""
    hooks = module_hooks_of(model)
    hooks(model, args, kwargs)
    fetcher = hooks.engine.param_fetcher
    with fetcher.call_stack.during(), saving_weights(fetcher.has_streamed_chunks):
        yield
