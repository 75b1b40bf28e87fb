"""``BaseOpHook``, on Overbrim's module hooks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from overbrim.compat.legacy_zero.saved_payloads import saving_notes
from overbrim.compat.legacy_zero.tensors import data_of
from overbrim.hooks import Handle, ModuleCall, on_modules
from overbrim.platform.torch_private import internals


class BaseOpHook:
    """The forward hooks get ``(module, input)`` and ``(module, input, output)``."""

    def pre_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        pass

    def post_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        pass

    def pre_bwd_exec(self, module: nn.Module, input: Any, output: Any) -> None:
        pass

    def post_bwd_exec(self, module: nn.Module, input: Any) -> None:
        pass

    def pre_iter(self) -> None:
        pass

    def post_iter(self) -> None:
        pass


class _Dispatcher:
    def __init__(self, op_hooks: Iterable[BaseOpHook]) -> None:
        self._hooks = list(op_hooks)
        # Not inherited, since a subclass may look at what its parent does not.
        self._keeps = not all(vars(type(h)).get("ignores_activations") for h in self._hooks)
        self._in_backward: defaultdict[int, list[ModuleCall]] = defaultdict(list)

    def before_forward(self, call: ModuleCall) -> None:
        # A checkpoint may run a module's forward in the middle of its own backward. That
        # backward pauses, or the forward's end would shard what it still needs.
        for paused in self._running(call.module):
            self._post_backward(paused)
        for hook in self._hooks:
            hook.pre_fwd_exec(call.module, call.args)
        own = (p for p in call.module.parameters(recurse=False) if hasattr(p, "col_attr"))
        call.notes["scope"] = scope = ExitStack()
        scope.enter_context(saving_notes(data_of(own)))

    def after_forward(self, call: ModuleCall) -> None:
        call.notes.pop("scope").close()
        for hook in self._hooks:
            hook.post_fwd_exec(call.module, call.args, call.output)
        # Detached: the graph holds this call, and must not come to hold itself.
        seen = (call.args, call.output) if self._keeps else (None, None)
        with internals.plain_torch():
            call.notes["seen"] = internals.tree_map_only(Tensor, Tensor.detach, seen)
        for paused in self._running(call.module):
            self._pre_backward(paused)

    def _running(self, module: nn.Module) -> list[ModuleCall]:
        if internals.backward_id() < 0:
            self._in_backward.clear()  # Whatever is left is from a backward that failed.
        return self._in_backward.get(id(module), [])

    def before_backward(self, call: ModuleCall) -> None:
        self._in_backward[id(call.module)].append(call)
        self._pre_backward(call)

    def after_backward(self, call: ModuleCall) -> None:
        self._in_backward[id(call.module)].remove(call)
        self._post_backward(call)

    def _pre_backward(self, call: ModuleCall) -> None:
        for hook in self._hooks:
            hook.pre_bwd_exec(call.module, *call.notes["seen"])

    def _post_backward(self, call: ModuleCall) -> None:
        for hook in self._hooks:
            hook.post_bwd_exec(call.module, call.notes["seen"][0])


def register_ophooks_recursively(module: nn.Module, hooks: Iterable[BaseOpHook]) -> Handle:
    """Hook every module that owns parameters itself, leaf or not."""
    owners = [each for each in module.modules() if list(each.parameters(recurse=False))]
    dispatcher = _Dispatcher(hooks)
    return on_modules(
        owners,
        before_forward=dispatcher.before_forward,
        after_forward=dispatcher.after_forward,
        before_backward=dispatcher.before_backward,
        after_backward=dispatcher.after_backward,
    )
