"""The subclasses of working weights, which fetch their chunk when an operation uses them."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.chunks import merges
from overbrim.chunks.chunk import Presence
from overbrim.engine.edits.master_param import STAYS_WORKING, MasterParam, edits_a_weight
from overbrim.engine.edits.merged_values import merged_operands, run_merged
from overbrim.engine.edits.working_view import Origin, mark_views
from overbrim.engine.weights import registry
from overbrim.engine.weights.managed import (
    NEEDS_NO_VALUES,
    REBINDS,
    SETS_REQUIRES_GRAD,
    TELLS_ADDRESS,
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
_TAKES_POINTER = TELLS_ADDRESS | {absence.MAY_SHARE_MEMORY}
_OF_THE_PARAMETER = SETS_REQUIRES_GRAD | accessors(
    "data grad grad_dtype grad_fn is_leaf retain_grad register_hook "
    "register_post_accumulate_grad_hook"
)


class FetchOnUse(ManagedParam):
    """The class of a weight while it is streamed, or is stale after an optimizer step."""

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Pin each operand's chunk, call ``func`` on the plain weights, and unpin.

        Pending edits of lent masters are stored first. If ``func`` may write unseen, or returns a
        view or a pointer, the chunk is fingerprinted so that later edits are found.
        """
        if merges.by_slot and (merged := merged_operands(args, kwargs)):
            return run_merged(func, args, kwargs, merged)
        slots = map(registry.slot_of, operands_of(FetchOnUse, args, kwargs))
        uses = [(registry.fetcher_of(slot), slot) for slot in slots]
        if not uses:
            with internals.no_subclasses():
                return func(*args, **kwargs)
        for fetcher, slot in uses:  # Store edits first, since storing one makes its chunk stale.
            # Not in a backward node, compiled ones included: it must get the matrix that it saved.
            if not (fetcher.call_stack.is_in_backward_node() and slot.is_rounded_matrix):
                fetcher.edits.loans.store(slot)
        # Running statistics and collectives write without bumping a version.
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
    """What a module sees in place of a ``MasterParam``. Edits and ``.grad`` go to the master."""

    plain_fields = accessors("shape device dtype")

    @classmethod
    def run(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run ``func`` on the working weight, or on the master where the result must reach it.

        The master serves edits, ``.data``, ``.grad``, hooks and known write-backs. A view of the
        working weight that ``func`` returns becomes a ``WorkingView``.
        """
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
    """Return whether an operation must use masters, as its result was written back before.

    For any other weight among the operands, record that forward computed with it. See Note
    [write-backs].
    """
    weights = [x for x in operands if issubclass(type(x), WorkingWeight)]
    with internals.no_subclasses():
        # A weight broadcast over a batch, as in a norm, gives an activation and no new weight.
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
    """Return whether an operand needs no fetch: a plain tensor, or a resident, unlent weight."""
    if not issubclass(type(operand), WorkingWeight):
        return type(operand) in (Tensor, nn.Parameter)
    slot = registry.slot_of(operand)
    resident = slot.chunk.resident and slot.chunk.presence is Presence.PRESENT
    return resident and slot not in registry.fetcher_of(slot).edits.loans
