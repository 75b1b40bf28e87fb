"""Views of a working weight. Like views of a parameter, they edit and follow the master."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.chunks.chunk import Slot
from overbrim.engine.edits.master_param import MasterParam, MasterView
from overbrim.engine.weights import registry
from overbrim.engine.weights.managed import (
    REBINDS,
    LikeAnyTensor,
    Managed,
    as_plain,
    edit_target,
    operands_of,
    with_masters,
)
from overbrim.platform.torch_private import absence, dispatch, internals


@dataclass(frozen=True)
class Origin:
    """How a view of a working weight was made. ``view_master()`` takes that view of the master."""

    param: nn.Parameter
    revision: int  # of the slot, when the working weight was read
    view_master: Callable[[], Tensor]

    @staticmethod
    def of(slot: Slot) -> Origin:
        """Return the origin of a slot's whole working weight."""
        param = slot.param
        return Origin(param, slot.revision, lambda: param)

    def after(self, func: Any, rest: tuple[Any, ...], kwargs: Any, index: int | None) -> Origin:
        """Return the origin of ``func(view, *rest, **kwargs)``, or of its result at ``index``."""
        with_grad = torch.is_grad_enabled()

        def view_master() -> Tensor:
            with torch.set_grad_enabled(with_grad):
                result = MasterParam.run_with_values(func, (self.view_master(), *rest), kwargs)
            return result if index is None else result[index]

        return Origin(self.param, self.revision, view_master)

    def is_outdated(self) -> bool:
        """Store pending edits, and return whether the master has changed since the view was taken.

        Inside a custom autograd function it is always False, because a kernel needs the working
        dtype.
        """
        if (slot := registry.by_param.get(id(self.param))) is None:
            return False
        fetcher = registry.fetcher_of(slot)
        fetcher.edits.loans.store(slot)
        return slot.revision != self.revision and not fetcher.call_stack.is_in_kernel()


class WorkingView(Managed, metaclass=LikeAnyTensor):
    """A real tensor such as ``self.weight.T``, ``[0]`` or ``.detach()``, taken in forward.

    It turns into the same view of the master if the user edits it, or once the master changes.
    """

    origin: Origin

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``func`` on the working values, or on masters if it edits or a view is outdated."""
        if func == internals.GET_DATA:
            return args[0].origin.view_master().data
        if func in REBINDS and type(args[0]) is WorkingView:
            args[0].become(Tensor)
            return func(*args, **kwargs)
        views = operands_of(WorkingView, args, kwargs)
        is_edit = type(edit_target(func, args, kwargs)) is WorkingView
        if is_edit or any(view.origin.is_outdated() for view in views):
            args, kwargs = with_masters(args, kwargs)
            return func(*args, **kwargs)
        with as_plain(views):
            result = func(*args, **kwargs)
        if args and type(args[0]) is WorkingView:
            mark_views(result, args[0].origin, func, args, kwargs)
        return result

    def become(self, kind: type[Tensor]) -> None:
        del self.origin
        super().become(kind)

    def to_master(self) -> Tensor:
        """Turn this very object into the same view of the lent master, and return it."""
        master = self.origin.view_master()
        self.become(MasterView)
        if self.requires_grad and not master.requires_grad:  # The user made it a leaf.
            absence.set_data(self, master)
        else:
            dispatch.replace_impl(self, master, MasterView)
        return self


def mark_views(result: Any, origin: Origin, func: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    """Make a ``WorkingView`` of each tensor in ``result`` that is a view of ``args[0]``."""
    several = isinstance(result, tuple | list)
    with internals.no_subclasses():
        for index, each in enumerate(result if several else [result]):
            if type(each) is Tensor and _is_view(each, args[0]):
                view: Any = each
                view.origin = origin.after(func, args[1:], kwargs, index if several else None)
                view.__class__ = WorkingView


def _is_view(tensor: Tensor, base: Tensor) -> bool:
    """Return whether ``tensor`` has the storage and dtype of ``base``."""
    storage = internals.storage_id_of(tensor) if tensor.dtype == base.dtype else None
    return storage is not None and storage == internals.storage_id_of(base)
