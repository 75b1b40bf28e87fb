"""The parameter subclasses of working weights, which fetch their chunk on use."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.chunks.chunk import Presence
from overbrim.engine.edits.master_param import STAYS_WORKING, MasterParam, edits_a_weight
from overbrim.engine.edits.working_view import Origin, mark_views
from overbrim.engine.weights import registry
from overbrim.engine.weights.managed import (
    NEEDS_NO_VALUES,
    REBINDS,
    SETS_REQUIRES_GRAD,
    TAKES_POINTER,
    ManagedParam,
    accessors,
    operands_of,
    set_class,
    with_masters,
)
from overbrim.engine.weights.saved_weights import keep_saved_views, needs_saver, saving_weights
from overbrim.platform.torch_private import absence, internals

_KEEPS_STATISTICS = {F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm}
_EMBEDDINGS = {F.embedding, F.embedding_bag}
_TAKES_POINTER = TAKES_POINTER | {absence.MAY_SHARE_MEMORY}
_OF_THE_PARAMETER = SETS_REQUIRES_GRAD | accessors(
    "data grad grad_dtype grad_fn is_leaf retain_grad register_hook "
    "register_post_accumulate_grad_hook"
)


class FetchOnUse(ManagedParam):
    """A parameter has this class only while it is streamed or awaits its update."""

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        slots = map(registry.slot_of, operands_of(FetchOnUse, args, kwargs))
        uses = [(registry.fetcher_of(slot), slot) for slot in slots]
        if not uses:
            with internals.no_subclasses():
                return func(*args, **kwargs)
        for fetcher, slot in uses:  # Before any is pinned: storing an edit outdates its chunk.
            # A custom function's backward, compiled code's too, must get the matrix that it saved.
            if not (fetcher.call_stack.is_in_backward_node() and slot.is_rounded_matrix):
                fetcher.edits.loans.store(slot)
        # These write without bumping a version.
        origin = getattr(func, "__module__", None) or ""
        writes_unseen = func in _KEEPS_STATISTICS or origin.startswith("torch.distributed")
        pinned = []
        try:
            for fetcher, slot in uses:
                fetcher.pin(slot.chunk)
                pinned.append((fetcher, slot))
                set_class(slot.working, None)
                if func in REBINDS and slot.working is args[0]:
                    keep_saved_views(slot)
                if writes_unseen:
                    fetcher.edits.expose(slot.chunk)
            with saving_weights(any(not slot.chunk.resident for _, slot in uses)):
                result = func(*args, **kwargs)
            by_pointer = func in _TAKES_POINTER
            for fetcher, slot in uses:
                fetcher.edits.after_operation(slot, by_pointer=by_pointer, rebinds=func in REBINDS)
                if by_pointer:
                    fetcher.hold_for_pointer(slot.chunk)
            return result
        finally:
            for fetcher, slot in pinned:
                fetcher.unpin(slot.chunk)
                fetcher.restore_class(slot)


class WorkingWeight(FetchOnUse):
    """What a module sees in place of a ``MasterParam``. Edits and gradients are that one's."""

    plain_fields = accessors("shape device dtype")

    @classmethod
    def run(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _OF_THE_PARAMETER or edits_a_weight(func, args, kwargs):
            return MasterParam.run(func, *with_masters(args, kwargs))
        if func in NEEDS_NO_VALUES:
            return super().run(func, args, kwargs)
        if func in _EMBEDDINGS and kwargs.get("max_norm") is not None:  # It rescales rows in place.
            return MasterParam.run_with_values(func, *with_masters(args, kwargs)).to(args[1].dtype)
        operands, is_computation = operands_of(Tensor, args, kwargs), func not in STAYS_WORKING
        if is_computation and _may_be_written_back(operands):
            return MasterParam.run_with_values(func, *with_masters(args, kwargs))
        if all(map(_is_ready, operands)) and not needs_saver(streamed=False):
            with internals.no_subclasses():
                result = func(*args, **kwargs)
        else:
            result = super().run(func, args, kwargs)
        if is_computation and args and issubclass(type(args[0]), WorkingWeight):
            mark_views(result, Origin.of(registry.slot_of(args[0])), func, args, kwargs)
        return result

    def to_master(self) -> nn.Parameter:
        return registry.slot_of(self).param

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return copy.deepcopy(self.to_master(), memo)


def _may_be_written_back(operands: list[Tensor]) -> bool:
    """Record a computation on weights, and say if it needs masters. See Note [write-backs]."""
    weights = [x for x in operands if issubclass(type(x), WorkingWeight)]
    with internals.no_subclasses():
        # A weight that is broadcast over a batch, as in a norm, gives an activation.
        dims = max((x.dim() for x in operands), default=0)
        if not any(weight.dim() == dims for weight in weights):
            return False
    needs_masters = False
    for slot in map(registry.slot_of, weights):
        fetcher = registry.fetcher_of(slot)
        write_backs = fetcher.edits.loans.write_backs
        if slot in write_backs.known and not fetcher.call_stack.is_in_kernel():
            needs_masters = True
        else:
            write_backs.note_computation(slot)
    return needs_masters


def _is_ready(operand: Tensor) -> bool:
    """Can an operation use it as it is?"""
    if not issubclass(type(operand), WorkingWeight):
        return type(operand) in (Tensor, nn.Parameter)
    slot = registry.slot_of(operand)
    resident = slot.chunk.resident and slot.chunk.presence is Presence.PRESENT
    return resident and slot not in registry.fetcher_of(slot).edits.loans
