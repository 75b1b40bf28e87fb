"""The parameter subclasses of working weights, which fetch their chunk on use."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.chunks.chunk import Presence
from overbrim.engine.params import registry
from overbrim.engine.params.managed import (
    NEEDS_NO_VALUES,
    REBINDS,
    SETS_REQUIRES_GRAD,
    TAKES_POINTER,
    LikeAnyTensor,
    Managed,
    ManagedParam,
    accessors,
    as_plain,
    operands_of,
    set_class,
)
from overbrim.engine.params.master_param import MasterParam, MasterView, edits_a_weight
from overbrim.engine.params.saved_weights import keep_saved_views, saving_weights
from overbrim.platform.torch_private import absence, internals

_KEEPS_STATISTICS = {F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm}
_TAKES_POINTER = TAKES_POINTER | {absence.MAY_SHARE_MEMORY}
_OF_THE_PARAMETER = SETS_REQUIRES_GRAD | accessors(
    "data grad grad_fn is_leaf retain_grad register_hook register_post_accumulate_grad_hook"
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
            fetcher.loans.store(slot)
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
                    fetcher.expose(slot.chunk)
            with saving_weights(any(not slot.chunk.resident for _, slot in uses)):
                result = func(*args, **kwargs)
            for fetcher, slot in uses:
                fetcher.touched(slot, by_pointer=func in _TAKES_POINTER, rebinds=func in REBINDS)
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
            args, kwargs = internals.tree_map_only(WorkingWeight, _parameter_of, (args, kwargs))
            return MasterParam.run(func, args, kwargs)
        if func is Tensor.detach:
            return _DetachedWeight.of(super().run(func, args, kwargs), _parameter_of(args[0]))
        if func not in NEEDS_NO_VALUES and all(map(_is_ready, operands_of(Tensor, args, kwargs))):
            with internals.no_subclasses():
                return func(*args, **kwargs)
        return super().run(func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return copy.deepcopy(_parameter_of(self), memo)


class _DetachedWeight(Managed, metaclass=LikeAnyTensor):
    """``working.detach()``. It turns into a view of the master if the program edits it."""

    param: nn.Parameter

    @staticmethod
    def of(tensor: Any, param: nn.Parameter) -> Tensor:
        tensor.__class__, tensor.param = _DetachedWeight, param
        return tensor

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        detached = operands_of(_DetachedWeight, args, kwargs)
        if internals.is_in_place(func) and args and type(args[0]) is _DetachedWeight:
            for each in detached:
                absence.set_data(each, vars(each).pop("param").data)
                each.become(MasterView)
            return func(*args, **kwargs)
        with as_plain(detached):
            return func(*args, **kwargs)


def _parameter_of(working: Tensor) -> nn.Parameter:
    return registry.slot_of(working).param


def _is_ready(operand: Tensor) -> bool:
    """Can an operation use it as it is?"""
    if not issubclass(type(operand), WorkingWeight):
        return type(operand) in (Tensor, nn.Parameter)
    slot = registry.slot_of(operand)
    resident = slot.chunk.resident and slot.chunk.presence is Presence.PRESENT
    return resident and slot not in registry.fetcher_of(slot).loans
