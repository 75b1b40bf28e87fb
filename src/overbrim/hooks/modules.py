"""Hooks before and after each call of a module, in forward and in backward.

A call's backward is the autograd nodes that its forward made. Hooking those nodes, rather than
wrapping inputs and outputs, leaves the graph as it was: outputs may be edited in place, inputs
need no gradient, and backward may enter by any path.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from overbrim.errors import InvalidInput
from overbrim.hooks.containers import tensors_in
from overbrim.hooks.handle import Handle
from overbrim.hooks.per_backward import PerBackward
from overbrim.platform.torch_private import autograd, internals
from overbrim.platform.torch_private.module_fields import BOOKKEEPING_FIELDS


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. All four hooks of ``on_modules`` get the same object.

    Attributes:
        module: The module that was called.
        args: Its positional arguments. Filled only during the forward hooks, like ``kwargs`` and
            ``output``, so that hooking a model keeps no activation alive.
        kwargs: Its keyword arguments.
        output: Its result, in ``after_forward``. None if the forward raised.
        notes: A dict for the hooks' own use. Detach any tensor that you put there.

    Example:
        >>> def start(call):
        ...     call.notes["started"] = time.perf_counter()
    """

    module: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    output: Any = None
    notes: dict[Any, Any] = field(default_factory=dict)


ModuleHook = Callable[[ModuleCall], object]


def on_modules(
    modules: nn.Module | Iterable[nn.Module],
    *,
    before_forward: ModuleHook | None = None,
    after_forward: ModuleHook | None = None,
    before_backward: ModuleHook | None = None,
    after_backward: ModuleHook | None = None,
) -> Handle:
    """Run hooks around each call of some modules, in forward and in backward.

    Each hook takes a ``ModuleCall``, and its result is not used.

    Args:
        modules: A model, which stands for every module in it, or an iterable of exactly the modules
            to hook.
        before_forward: Runs before the module's ``forward``.
        after_forward: Runs after it, also if it raised.
        before_backward: Runs before the first autograd node that the call made.
        after_backward: Runs after the last, once the gradients that it completes are stored.

    Returns:
        A ``Handle`` that removes the hooks.

    Raises:
        InvalidInput: No hook is given, one is not callable, or ``modules`` has something other than
            modules.

    Example:
        >>> with hooks.on_modules(model, after_backward=lambda call: print(call.module)):
        ...     model(x).sum().backward()
    """
    hooks = before_forward, after_forward, before_backward, after_backward
    given = [hook for hook in hooks if hook is not None]
    if not given or not all(map(callable, given)):
        raise InvalidInput("on_modules needs at least one hook, and each must be callable.")
    chosen = list(modules.modules() if isinstance(modules, nn.Module) else modules)
    if not all(isinstance(each, nn.Module) for each in chosen):
        raise InvalidInput("on_modules takes a module or an iterable of modules.")
    follows_backward = before_backward is not None or after_backward is not None
    backward = _BackwardHooks(before_backward, after_backward) if follows_backward else None
    unique = {id(each): each for each in chosen}.values()
    return Handle(_ForwardHooks(unique, before_forward, after_forward, backward).remove)


@dataclass(eq=False)
class _CallSpan:
    """A call's part of the graph. It holds no node, since the nodes hold it."""

    call: ModuleCall
    caller: _CallSpan | None
    first_number: int
    input_numbers: set[int]
    returned: bool = False

    def with_callers(self) -> list[_CallSpan]:
        """Innermost first. A forward that is still running, or was interrupted, is left out."""
        caller = self.caller
        return [self, *caller.with_callers()] if caller and caller.returned else [self]


class _Stack(threading.local):
    def __init__(self) -> None:
        self.spans: list[_CallSpan] = []


class _ForwardHooks:
    """The forward hooks behind one ``on_modules``. Each thread has its own stack of calls."""

    def __init__(
        self,
        modules: Iterable[nn.Module],
        before: ModuleHook | None,
        after: ModuleHook | None,
        backward: _BackwardHooks | None,
    ) -> None:
        self._before, self._after, self._backward = before, after, backward
        self._stack = _Stack()
        self._removed = False
        # The compiler cannot trace what inspects the autograd graph.
        enter = torch.compiler.disable(lambda *arguments: self._enter(*arguments))
        leave = torch.compiler.disable(lambda *arguments: self._leave(*arguments))
        self._handles = []
        for module in modules:
            self._handles += [
                module.register_forward_pre_hook(enter, with_kwargs=True),
                # Always, since a checkpoint ends its recomputation with an exception.
                module.register_forward_hook(leave, with_kwargs=True, always_call=True),
            ]

    def remove(self) -> None:
        self._removed = True  # A deep copy of the model has the hooks too, but not the handles.
        if self._backward is not None:
            self._backward.disable()
        for handle in self._handles:
            handle.remove()

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._removed:
            return
        call, spans = ModuleCall(module), self._stack.spans
        _call_hook(self._before, call, args, kwargs, None)
        inputs = _nodes_of(args, kwargs) if self._backward else []
        input_numbers = {autograd.node_number(node) for node in inputs}
        caller = spans[-1] if spans else None
        spans.append(_CallSpan(call, caller, autograd.next_node_number(), input_numbers))

    def _leave(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> None:
        spans = self._stack.spans
        if self._removed or not any(span.call.module is module for span in spans):
            return  # A pre-hook raised before ours was done.
        while (span := spans.pop()).call.module is not module:
            pass
        span.returned = True
        if self._backward is not None:
            # Results also leave through arguments edited in place, and as stored side losses.
            kept = [value for name, value in vars(module).items() if name not in BOOKKEEPING_FIELDS]
            self._backward.claim(span, _nodes_of(output, args, kwargs, kept))
        _call_hook(self._after, span.call, args, kwargs, output)


def _call_hook(
    hook: ModuleHook | None,
    call: ModuleCall,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    output: object,
) -> None:
    if hook is not None:
        call.args, call.kwargs, call.output = args, kwargs, output
        try:
            hook(call)
        finally:
            call.args, call.kwargs, call.output = (), {}, None


def _nodes_of(*values: object) -> list[Node]:
    return [node for tensor in tensors_in(*values) if (node := tensor.grad_fn) is not None]


@dataclass(eq=False)
class _Progress:
    nodes_left: Counter[_CallSpan] = field(default_factory=Counter)
    entered: dict[_CallSpan, None] = field(default_factory=dict)  # An ordered set.


class _BackwardHooks:
    """Counts down each call's autograd nodes, to tell when its backward starts and ends.

    Forward's thread calls ``claim``. Autograd's threads run the node hooks, and with them the
    user's, under one lock. Counts belong to one backward, so none is left between backwards.
    """

    def __init__(self, before: ModuleHook | None, after: ModuleHook | None) -> None:
        self._before, self._after = before, after
        self._backwards = PerBackward(self._count_nodes, self._leave_all)
        self._lock = threading.RLock()  # Each device runs its nodes in its own thread.

    def disable(self) -> None:
        self._before = self._after = None

    def claim(self, span: _CallSpan, frontier: list[Node]) -> None:
        """Hook the nodes that this call made, except those that an inner call has claimed."""
        numbers, seen = range(span.first_number, autograd.next_node_number()), set()
        while frontier:
            node = frontier.pop()
            number = autograd.node_number(node)
            # Each thread numbers its own nodes, so an input's number may fall in the range.
            if node in seen or number not in numbers or number in span.input_numbers:
                continue
            seen.add(node)
            frontier.extend(autograd.successors(node))
            if autograd.node_notes(node).setdefault(self, span) is span:
                node.register_prehook(partial(self._before_node, span))
                node.register_hook(partial(self._after_node, span))

    def _count_nodes(self) -> _Progress:
        progress = _Progress()
        # Without the graph nothing is counted, and every call ends when the backward does.
        graph = autograd.running_graph() or set()
        last_user: dict[Node, _CallSpan | None] = {}
        for node in sorted(graph, key=autograd.node_number, reverse=True):
            span = autograd.node_notes(node).get(self)
            if span is not None:
                progress.nodes_left.update(span.with_callers())
            for successor in autograd.successors(node):
                if successor in graph and autograd.is_accumulator(successor):
                    last_user[successor] = span
        # The call that completes a gradient lasts until that gradient has been stored.
        for accumulator, span in last_user.items():
            if span is not None:
                progress.nodes_left.update(span.with_callers())
                hook = partial(self._after_accumulator, internals.backward_id(), span)
                weakref.finalize(progress, accumulator.register_hook(hook).remove)
        return progress

    def _before_node(self, span: _CallSpan, gradients: object) -> None:
        with self._lock:
            entered = self._backwards.current().entered
            for each in reversed(span.with_callers()):
                if each not in entered:
                    entered[each] = None
                    if self._before is not None:
                        self._before(each.call)

    def _after_node(self, span: _CallSpan, *gradients: object) -> None:
        with self._lock:
            progress = self._backwards.current()
            for each in span.with_callers():
                progress.nodes_left[each] -= 1
                if progress.nodes_left[each] == 0:
                    self._leave(progress, each)

    def _after_accumulator(self, backward_id: int, span: _CallSpan, *gradients: object) -> None:
        if internals.backward_id() == backward_id:  # Accumulators serve other backwards too.
            self._after_node(span)

    def _leave(self, progress: _Progress, span: _CallSpan) -> None:
        del progress.entered[span]
        if self._after is not None:
            self._after(span.call)

    def _leave_all(self, progress: _Progress) -> None:
        for span in reversed(list(progress.entered)):
            self._leave(progress, span)
