"""Make autograd save a reference to a streamed weight, so that the weight can be evicted.

Saved-tensor hooks replace the weight, or a view of it, and backward fetches the chunk again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.chunks.chunk import Presence, Slot
from overbrim.engine.weights import registry
from overbrim.platform.torch_private import internals, recomputation

_saved_views = weakref.WeakSet["_SavedWeight"]()


def keep_saved_views(slot: Slot) -> None:
    """Turn a slot's saved references into real tensors, before its weight gets new memory.

    As in plain PyTorch, the graph then keeps the old values.
    """
    for saved in [saved for saved in _saved_views if saved.slot is slot]:
        saved.keep()


class _SavedWeight:
    """What autograd saves in place of a streamed weight or a view of one."""

    def __init__(self, slot: Slot, view: Tensor) -> None:
        """Record the weight's version, and a view's geometry, but hold none of its memory."""
        self.slot, self._param_fetcher = slot, registry.fetcher_of(slot)
        self._version = internals.version(slot.working)
        self._dtype, self._is_itself = view.dtype, view is slot.working
        self._kept: Tensor | None = None
        if not self._is_itself or slot.is_rounded_matrix:
            _saved_views.add(self)
        if not self._is_itself:
            self._geometry = view.storage_offset(), view.shape, view.stride()

    def carrier(self) -> Tensor:
        """Return an empty tensor that holds this reference on its storage, to survive a detach."""
        with internals.plain_torch():
            empty = torch.empty(0, device="cpu")
            vars(empty.untyped_storage())["saved_weight"] = self
        return empty

    @staticmethod
    def carried_by(tensor: Tensor) -> _SavedWeight | None:
        """Return the reference that ``carrier`` put on this tensor, or None."""
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.numel():
            return None
        return vars(tensor.untyped_storage()).get("saved_weight")

    def keep(self) -> None:
        """Hold the real tensor from now on, so that backward sees its present memory."""
        with internals.plain_torch():
            self._kept = self._view()
        _saved_views.discard(self)

    def restore(self) -> Tensor:
        """Return the saved tensor for backward. As autograd would, raise if it was edited since.

        A kept half-precision matrix is exempt, because autocast would have saved its own copy.
        """
        with internals.plain_torch():
            if self._kept is None or not self.slot.is_rounded_matrix:
                internals.check_version(self.slot.working, self._version, self.slot.name)
            self._param_fetcher.forget_pointers()
            return self._view() if self._kept is None else self._kept

    def _view(self) -> Tensor:
        """Fetch the weight's chunk, and rebuild the saved view on its buffer."""
        slot = self.slot
        self._param_fetcher.acquire(slot.chunk)
        if self._is_itself:  # The weight may have been given other memory since.
            return slot.working.detach()
        storage = slot.chunk.storages[slot]
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._geometry)


def _streamed_slot(tensor: Tensor) -> Slot | None:
    """Return the slot if ``tensor`` is a streamed or absent weight, or a view of one."""
    slot = registry.by_param.get(id(tensor))
    if slot is None or tensor is not slot.working or slot.chunk.presence is Presence.PRESENT:
        slot = registry.by_storage.get(internals.storage_id_of(tensor) or 0)
    return None if slot is None or tensor.is_conj() or tensor.is_neg() else slot


def _is_working_matrix(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is the half-precision working weight of a wider matrix."""
    slot = registry.by_param.get(id(tensor))
    return slot is not None and tensor is slot.working and slot.is_rounded_matrix


def _is_user_hook(pack: Callable[..., Any]) -> bool:
    """Return whether a pack hook is the user's: neither ours nor torch's checkpoint's.

    Such a hook may keep the very tensor that it is given, and autograd then checks no version.
    """
    module = getattr(pack, "__module__", None) or "overbrim."  # Built-in methods have none.
    return not (module.startswith("overbrim.") or recomputation.is_checkpoint_hook(pack))


class _Saver:
    """A pack hook that saves references to streamed weights, and passes on all other tensors.

    They go to the hooks that were active before. torch's checkpoint uses the tensors that its
    recomputation saves, and forward may have edited a weight by then. So under a checkpoint, the
    outer hook gets an empty tensor that carries the reference.
    """

    def __init__(self, outer: tuple[Callable[..., Any], Callable[..., Any]] | None) -> None:
        self._outer = outer
        self._in_checkpoint = outer is not None and recomputation.is_checkpoint_hook(outer[0])
        self._for_program = outer is not None and _is_user_hook(outer[0])

    def __call__(self, tensor: Tensor) -> Any:
        """Pack a tensor that autograd saves."""
        with internals.no_subclasses():
            if (slot := _streamed_slot(tensor)) is not None:
                saved = _SavedWeight(slot, tensor)
                if not self._in_checkpoint:
                    return saved
                tensor = saved.carrier()
            elif self._for_program and _is_working_matrix(tensor):
                # Give the hook an alias, which keeps the old values if the weight is edited.
                tensor = nn.Parameter(tensor.detach(), tensor.requires_grad)
        if self._outer is not None:
            return self._outer[0](tensor)
        return tensor.detach(), internals.version(tensor)

    def unpack(self, packed: Any) -> Tensor:
        """Return the tensor behind a result of ``__call__``, fetching it if it is a weight."""
        if isinstance(packed, _SavedWeight):
            return packed.restore()
        if self._outer is not None:
            tensor = self._outer[1](packed)
            saved = _SavedWeight.carried_by(tensor) if self._in_checkpoint else None
            return tensor if saved is None else saved.restore()
        internals.check_version(*packed)
        return packed[0]


def needs_saver(streamed: bool) -> bool:
    """Return whether ``saving_weights`` would install hooks here.

    They are needed with gradients on, if weights are ``streamed`` or the user has saved-tensor
    hooks, unless ours are innermost already.
    """
    hooks = internals.saved_tensor_hooks()
    if not (streamed or (hooks is not None and _is_user_hook(hooks[0]))):
        return False
    if not (torch.is_grad_enabled() and internals.saved_tensor_hooks_allowed()):
        return False
    return hooks is None or not isinstance(hooks[0], _Saver)


def saving_weights(streamed: bool) -> AbstractContextManager[Any]:
    """Return a context in which autograd saves references in place of streamed weights."""
    if not needs_saver(streamed):
        return nullcontext()
    saver = _Saver(internals.saved_tensor_hooks())
    return torch.autograd.graph.saved_tensors_hooks(saver, saver.unpack)
