"""Give a parameter a separate working weight. See Note [two tensors for one parameter]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.engine.weights import registry
from overbrim.engine.weights.managed import MixedIn, plain_class, set_class
from overbrim.platform.torch_private import absence, autograd, dispatch, internals


class _Link(torch.autograd.Function):
    """Passes a working weight's gradient to its parameter. One node serves every backward."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, working: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return working[0].detach()  # A detach shares the version that graphs check.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        """Pass the gradient on, cast to the parameter's dtype unless only our hook will see it."""
        accumulator = ctx.next_functions[0][0]
        with internals.no_subclasses():
            param = accumulator.variable
            slot = registry.by_param.get(id(param))
            # Our hook accepts the working dtype, which saves a pass over the gradient.
            only_ours = slot and slot.chunk.format.trainable and autograd.hook_count(param) == 1
            if grad is None or (only_ours and autograd.will_run(accumulator)):
                return grad, None
            dtype = param.dtype
        return grad.to(dtype), None


class WatchedWeight(MixedIn):
    """A working weight in the user's compiled code, where an edit of ``.data`` bumps a version."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        absence.set_data(self, values)


def split(slot: Slot) -> None:
    """Make ``slot.working`` a separate tensor in the working dtype, linked to the parameter.

    Both tensors point at placeholders afterwards.
    """
    param = slot.param
    with internals.plain_torch():
        absence.set_data(param, slot.placeholder(param.dtype))
        working: Any = slot.placeholder(slot.chunk.dtype).data
        param.grad_dtype = None  # Let the parameter take gradients in any dtype.
    working.__class__, working.__dict__ = plain_class(param), vars(param)
    slot.working = working
    link(slot)


def join(slot: Slot) -> None:
    """Undo ``split`` for a parameter that has the working dtype again. The caller rebinds it."""
    registry.by_param.pop(id(slot.working), None)
    set_class(slot.working, None)
    slot.working = slot.param
    slot.param.grad_dtype = slot.chunk.dtype


def link(slot: Slot, *, edited: bool = False) -> None:
    """Rebuild the autograd edge from a working weight to its parameter's gradient accumulator.

    The Python object stays, and gets a new ``TensorImpl`` on the same memory; a graph that saved
    the old one keeps it. A frozen parameter gets no edge. ``edited`` bumps the weight's version,
    but not that of its aliases, which hold the old values.
    """
    working, kind = slot.working, type(slot.working)
    with internals.plain_torch():
        working.__class__ = plain_class(working)  # type: ignore[assignment]
        # Drop the old accumulator first, so that a new one is made on the current stream.
        unlinked = autograd.with_next_version(working) if edited else working.detach()
        dispatch.replace_impl(working, unlinked, type(working))
        with torch.enable_grad():
            linked = _Link.apply(slot.param, [working])
        if linked.grad_fn is not None:
            autograd.run_at_once(linked.grad_fn)
        dispatch.replace_impl(working, linked, kind)
