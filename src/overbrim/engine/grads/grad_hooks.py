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
from overbrim.optim.local_param import LocalParam
from overbrim.optim.scaler import LossScale
from overbrim.platform import signals
from overbrim.platform.torch_private import autograd, internals


def _weakly(method: Any, *first: Any) -> Callable[..., Any]:
    """Wrap a bound method as a hook that holds its object weakly, and passes ``first`` first.

    The garbage collector cannot see autograd's references, so a strong one would leak the engine.
    """
    reference, function = weakref.ref(method.__self__), method.__func__

    def hook(*args: Any) -> Any:
        return None if (live := reference()) is None else function(live, *first, *args)

    return hook


class GradHooks:
    """Moves each parameter's gradient to the ``GradStore``, and marks the ends of a backward.

    The hooks run on autograd's thread and the compute stream, while the user's thread waits.
    """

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
        """Hook these parameters, even frozen ones, to take their gradients as they accumulate.

        Our post-accumulate hook runs before the user's, which therefore see the ``ShardedGrad``.
        """
        with internals.no_subclasses():
            for slot in slots:
                param, trains = slot.param, slot.param.requires_grad
                param.requires_grad_(True)  # torch refuses to hook a frozen tensor.
                find_accumulator = unserializable_hook(_weakly(self._hook_accumulator, slot))
                self._hooks += [
                    param.register_hook(find_accumulator),
                    param.register_post_accumulate_grad_hook(_weakly(self._after_accumulate, slot)),
                ]
                internals.run_accumulate_hook_first(param, self._hooks[-1].id)
                param.requires_grad_(trains)

    def hook_local(self, local: LocalParam) -> None:
        """In fp16, hook a rank-local parameter to divide its gradient by the loss scale."""
        param, trains = local.param, local.param.requires_grad
        if self._scale is not None and (trains or param.is_floating_point()):
            self._hooks.append(param.requires_grad_(True).register_hook(_weakly(self._unscale)))
            param.requires_grad_(trains)

    @contextmanager
    def scaled(self) -> Iterator[None]:
        """Declare that a backward inside the block starts from a loss times the loss scale."""
        self._scaling = True
        try:
            yield
        finally:
            self._scaling = False

    def _hook_accumulator(self, slot: Slot, grad: Tensor | None) -> None:
        """As a tensor hook, put our hooks on the parameter's ``AccumulateGrad`` node, once.

        It is done this late because ``set_`` and ``.data =`` replace the node.
        """
        node = autograd.running_node()
        if autograd.is_accumulator(node) and id(slot) not in (notes := autograd.node_notes(node)):
            with signals.deferred:
                notes[id(slot)] = None
                node.register_prehook(_weakly(self._before_accumulate, slot))
                node.register_hook(_weakly(self._after_node, slot))

    def _before_accumulate(self, slot: Slot, grads: tuple[Tensor | None, ...]) -> None:
        """Set ``.grad`` to None, so that autograd hands over its tensor and does not add to ours.

        ``_begin`` runs first, at a backward's first gradient or if the user has touched any
        ``.grad``.
        """
        with signals.deferred, internals.no_torch_functions():
            slot.check_unchanged()
            if self._backward_id != internals.backward_id() or self._grad_store.may_be_edited:
                with internals.plain_torch():
                    self._begin()
            slot.param.grad, self._cleared = None, slot

    def _begin(self) -> None:
        """Enter the backward phase, reconcile the gradients, and queue ``_end`` with autograd."""
        token = self._phases.begin(Phase.BACKWARD, "backward")
        self.reconciler.reconcile(self._scale.value if self._scale and self._scaling else 1.0)
        self._grad_store.begin_backward(lacks_our_scale=bool(self._scale and not self._scaling))
        if not self._alone:
            self._grad_store.expect_all()
        self._backward_id = internals.backward_id()
        internals.after_backward(_weakly(self._end, token))

    def _after_accumulate(self, slot: Slot, param: Tensor) -> None:
        """Move the gradient that autograd has just put in ``.grad`` to the ``GradStore``."""
        with internals.plain_torch():
            self._param_fetcher.forget_pointers()
            if self._replanner is not None:
                last = self._grad_reducer.in_last_backward
                self._replanner.gradient_arrived(in_last_backward=last)
            if param.grad is not None:
                self._grad_store.receive(slot, param.grad)
            else:
                self._grad_store.restore_sharded_grad(slot)
            self._cleared = None

    def _after_node(self, slot: Slot, *_: Any) -> None:
        """Restore ``.grad`` if the node got no gradient, and so skipped ``_after_accumulate``."""
        if self._cleared is slot:
            with internals.plain_torch():
                self._grad_store.restore_sharded_grad(slot)

    def _end(self, token: PhaseToken) -> None:
        """End a backward: flush the buckets if due, and put back any assigned ``.grad``."""
        with internals.plain_torch():
            self._phases.end(token)
            if self._replanner is not None:
                self._replanner.after_backward()
            self._grad_reducer.end_backward(outermost=autograd.running_node() is None)
            self.reconciler.return_borrowed()
            if self._alone:  # Several ranks raise together, when they next use the gradients.
                self._grad_store.check_sums()

    def _unscale(self, grad: Tensor) -> Tensor | None:
        """Divide a rank-local gradient by the loss scale, if this backward was scaled."""
        with internals.plain_torch():
            return grad / self._scale.value if self._scale and self._scaling else None
