"""Hooks that take each gradient from autograd as soon as it is complete."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from overbrim.chunks.chunk import Slot
from overbrim.engine.barrier import Barrier
from overbrim.engine.grads.grad_reconciler import GradReconciler
from overbrim.engine.grads.grad_store import GradStore
from overbrim.engine.phase import Phase, PhaseToken
from overbrim.engine.placement.replanner import Replanner
from overbrim.engine.weights.param_fetcher import ParamFetcher
from overbrim.errors import OverbrimError
from overbrim.optim.local_param import LocalParam
from overbrim.optim.scaler import LossScale
from overbrim.platform import signals
from overbrim.platform.torch_private import autograd, internals


def _weakly(method: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """autograd's references are invisible to the collector, so a strong one would leak."""
    reference = weakref.WeakMethod(method)

    def hook(*args: Any) -> Any:
        return None if (live := reference()) is None else live(*first, *args)

    return hook


class GradHooks:
    """They run on autograd's thread and on the compute stream, while the user's thread waits."""

    def __init__(
        self,
        grad_store: GradStore,
        barrier: Barrier,
        param_fetcher: ParamFetcher,
        scale: LossScale | None,
        replanner: Replanner | None,
        hooks: list[RemovableHandle],
    ) -> None:
        """The handle of every hook is added to ``hooks``, for the engine to remove at its end."""
        self._grad_store, self._param_fetcher, self._hooks = grad_store, param_fetcher, hooks
        self._grad_reducer, self._phases = barrier.grad_reducer, barrier.phases
        self._scale, self._replanner, self._alone = scale, replanner, barrier.mesh.size == 1
        self._scaling = False
        self.reconciler = GradReconciler(grad_store, barrier)
        self._backward_id = -1
        self._cleared: Slot | None = None

    def hook_slots(self, slots: Sequence[Slot]) -> None:
        with internals.no_subclasses():
            for slot in slots:
                param, trains = slot.param, slot.param.requires_grad
                param.requires_grad_(True)  # torch hooks no frozen tensor.
                find_accumulator = unserializable_hook(_weakly(self._hook_accumulator, slot))
                self._hooks += [
                    param.register_hook(find_accumulator),
                    param.register_post_accumulate_grad_hook(_weakly(self._after_accumulate, slot)),
                ]
                internals.run_accumulate_hook_first(param, self._hooks[-1].id)
                param.requires_grad_(trains)

    def hook_local(self, local: LocalParam) -> None:
        param, trains = local.param, local.param.requires_grad
        if self._scale is not None and (trains or param.is_floating_point()):
            self._hooks.append(param.requires_grad_(True).register_hook(_weakly(self._unscale)))
            param.requires_grad_(trains)

    @contextmanager
    def scaled(self) -> Iterator[None]:
        self._scaling = True
        try:
            yield
        finally:
            self._scaling = False

    def _hook_accumulator(self, slot: Slot, grad: Tensor | None) -> None:
        """``set_`` and ``.data =`` replace a parameter's accumulator, so find it just in time."""
        node = autograd.running_node()
        if autograd.is_accumulator(node) and id(slot) not in (notes := autograd.node_notes(node)):
            with signals.deferred:
                notes[id(slot)] = None
                node.register_prehook(_weakly(self._before_accumulate, slot))
                node.register_hook(_weakly(self._after_node, slot))

    def _before_accumulate(self, slot: Slot, grads: tuple[Tensor | None, ...]) -> None:
        """With no ``.grad``, autograd hands over its own tensor instead of adding to ours."""
        with internals.plain_torch():
            slot.check_unchanged()
            if self._backward_id != internals.backward_id() or self._grad_store.may_be_edited:
                self._begin()
            slot.param.grad, self._cleared = None, slot

    def _begin(self) -> None:
        token = self._phases.begin(Phase.BACKWARD, "backward")
        if self._scale is not None and not self._scaling:
            raise OverbrimError(
                "With precision='fp16' the loss must be scaled: call optimizer.backward(loss) "
                "in place of loss.backward()."
            )
        self.reconciler.reconcile(1.0 if self._scale is None else self._scale.value)
        if not self._alone:
            self._grad_store.expect_all()
        self._backward_id = internals.backward_id()
        internals.after_backward(_weakly(self._end, token))

    def _after_accumulate(self, slot: Slot, param: Tensor) -> None:
        with internals.plain_torch():
            self._param_fetcher.forget_pointers()
            if self._replanner is not None:
                self._replanner.gradient_arrived()
            if param.grad is not None:
                self._grad_store.receive(slot, param.grad)
            else:
                self._grad_store.restore_sharded_grad(slot)
            self._cleared = None

    def _after_node(self, slot: Slot, *_: Any) -> None:
        """An accumulator that was given no gradient skips ``_after_accumulate``."""
        if self._cleared is slot:
            with internals.plain_torch():
                self._grad_store.restore_sharded_grad(slot)

    def _end(self, token: PhaseToken) -> None:
        with internals.plain_torch():
            self._phases.end(token)
            if self._replanner is not None:
                self._replanner.after_backward()
            self._grad_reducer.end_backward(outermost=autograd.running_node() is None)
            self.reconciler.return_borrowed()
            if self._alone:  # Several ranks raise together, when they next use the gradients.
                self._grad_store.check_sums()

    def _unscale(self, grad: Tensor) -> Tensor | None:
        with internals.plain_torch():
            return grad / self._scale.value if self._scale and self._scaling else None
