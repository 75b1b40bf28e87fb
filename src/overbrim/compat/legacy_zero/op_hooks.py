"""``BaseOpHook``, on Overbrim's module hooks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from overbrim.compat.legacy_zero.saved_payloads import payloads_by_reference
from overbrim.compat.legacy_zero.tensors import data_of
from overbrim.hooks import Handle, ModuleCall, on_modules
from overbrim.platform.torch_private import internals


class BaseOpHook:
    """Subclass it to run code around each module call, in forward and in backward.

    The forward hooks get ``(module, input)`` and ``(module, input, output)``. The backward hooks
    run on autograd's thread, with detached tensors. ``ShardedModelV2`` calls ``pre_iter`` before a
    forward, and ``post_iter`` after a backward.

        class Tracer(BaseOpHook):
            def pre_fwd_exec(self, module, *args):
                print(type(module).__name__)
    """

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


class _OpHookRunner:
    """Calls op hooks from module hooks.

    Forward runs on the training thread and backward on autograd's, never at once. ``_in_backward``
    holds each module's calls whose backward has begun and not ended.
    """

    def __init__(self, op_hooks: Iterable[BaseOpHook]) -> None:
        self._hooks = list(op_hooks)
        # Not inherited, since a subclass may look at what its parent does not.
        self._keeps_activations = not all(
            vars(type(h)).get("ignores_activations") for h in self._hooks
        )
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
        scope.enter_context(payloads_by_reference(data_of(own)))

    def after_forward(self, call: ModuleCall) -> None:
        call.notes.pop("scope").close()
        for hook in self._hooks:
            hook.post_fwd_exec(call.module, call.args, call.output)
        # Detached: the graph holds this call, and must not come to hold itself.
        activations = (call.args, call.output) if self._keeps_activations else (None, None)
        with internals.plain_torch():
            call.notes["activations"] = internals.tree_map_only(Tensor, Tensor.detach, activations)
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
            hook.pre_bwd_exec(call.module, *call.notes["activations"])

    def _post_backward(self, call: ModuleCall) -> None:
        for hook in self._hooks:
            hook.post_bwd_exec(call.module, call.notes["activations"][0])


def register_ophooks_recursively(module: nn.Module, hooks: Iterable[BaseOpHook]) -> Handle:
    """Run ``hooks`` around every module in ``module`` that owns parameters itself, leaf or not.

    The result's ``remove()`` detaches them.

        register_ophooks_recursively(model, [Tracer()])
    """
    owners = [each for each in module.modules() if list(each.parameters(recurse=False))]
    runner = _OpHookRunner(hooks)
    return on_modules(
        owners,
        before_forward=runner.before_forward,
        after_forward=runner.after_forward,
        before_backward=runner.before_backward,
        after_backward=runner.after_backward,
    )
