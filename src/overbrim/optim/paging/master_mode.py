"""While an optimizer's own code runs, every parameter reads and writes as its whole fp32 master."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from overbrim.chunks.chunk import Slot
from overbrim.chunks.storage_format import master_dtype
from overbrim.errors import Unsupported
from overbrim.optim.local_param import LocalParam
from overbrim.optim.paging.page import Backing, Page
from overbrim.optim.paging.pager import Pager, PageRef
from overbrim.optim.paging.tensor import (
    PagedTensor,
    become,
    is_worth_paging,
    on_page,
    plain_copy,
    set_data,
    whole_storage,
)
from overbrim.optim.pinning import StatePinner
from overbrim.placement import Tier
from overbrim.platform.torch_private import internals

_TENSOR: Any = Tensor
_GET_GRAD, _WRITE_GRAD = _TENSOR.grad.__get__, (_TENSOR.grad.__set__, _TENSOR.grad.__delete__)
# These are about the parameter itself, and not about its values.
_OF_THE_PARAMETER = {
    *(_TENSOR.requires_grad.__get__, _TENSOR.requires_grad.__set__, Tensor.requires_grad_),
    *(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.__hash__),
}


class Masters:
    """Makes a page for each master on demand, which lasts as long as any tensor views it."""

    def __init__(self, pager: Pager, pinner: StatePinner) -> None:
        self.pager, self._pinner = pager, pinner
        self._refs = weakref.WeakValueDictionary[Slot, PageRef]()

    def ref(self, slot: Slot) -> PageRef:
        """Return the handle of a master's page, which is made if need be."""
        if (ref := self._refs.get(slot)) is None:
            page = Page(slot.numel, slot.chunk.format.master_dtype, slot, self._backing(slot))
            ref = self._refs[slot] = self.pager.track(page)
        return ref

    def whole(self, slot: Slot) -> PagedTensor:
        """Return a paged tensor of the parameter's shape that views its master."""
        dtype = slot.chunk.format.master_dtype
        return on_page(self.ref(slot), torch.empty(slot.shape, dtype=dtype, device="meta"))

    def _backing(self, slot: Slot) -> Backing:
        """Return the backing that reads a master's page from its shard, and writes it back."""
        return Backing(
            functools.partial(_read_master, slot, self._pinner),
            functools.partial(_write_master, slot),
            is_master=True,
            in_place=functools.partial(_is_stored_whole, slot),
        )

    def replace(self, slot: Slot, data: Tensor) -> None:
        """Do ``param.data = data`` on a master. Views of the old values keep them. Collective.

        If ``data`` is a whole page without a backing, that page becomes the master's. Else it is
        copied.
        """
        pager, dtype = self.pager, slot.chunk.format.master_dtype
        if data.shape != slot.shape:
            raise Unsupported(
                f"The optimizer gave {slot.name} data of shape {list(data.shape)}, and a prepared "
                "parameter cannot change its shape."
            )
        whole = data.dtype == dtype and data.is_contiguous() and not data.is_conj()
        given = data.ref if isinstance(data, PagedTensor) else None
        if given and whole and given is self._refs.get(slot):
            return
        old = self.ref(slot).page
        with pager.using([old, given.page] if given else [old]):
            fills_page = given and (given.page.numel, given.page.dtype) == (slot.numel, dtype)
            if given and whole and fills_page and not given.page.backing:
                new = given
            else:
                new = pager.add(plain_copy(data, pager.where).to(dtype).contiguous().view(-1))
            if slot in self._refs:
                pager.rebind(old, None)
            else:
                pager.abandon(old)
            new.page.owner, self._refs[slot] = slot, new
            pager.rebind(new.page, self._backing(slot))


def _is_stored_whole(slot: Slot) -> bool:
    """Return whether a master lies unsharded on the device, in its own dtype."""
    chunk = slot.chunk
    exact = chunk.format.stored_dtype == chunk.format.master_dtype
    return exact and chunk.shard.tier is Tier.DEVICE and chunk.group.size == 1


def _read_master(slot: Slot, pinner: StatePinner) -> Tensor:
    """Gather a flat master on the device, or return the stored memory if that is it. Collective."""
    shard, format = slot.chunk.shard, slot.chunk.format
    where = shard.tiers.device.where
    if _is_stored_whole(slot):
        return shard.read_master(slot.piece)
    if shard.trainable and shard.remainder is not None and shard.tier is Tier.HOST:
        shard.wait_for_update()
        pinner.pin(shard.remainder)
    piece = shard.read_master(slot.piece, where).to(format.master_dtype)
    return slot.assemble(piece, where).view(-1)


def _write_master(slot: Slot, values: Tensor) -> None:
    """Store this rank's piece of a whole, flat master. Raise if the weight is quantized."""
    format = slot.chunk.format
    if not (format.trainable or format.stored_dtype == format.compute_dtype):
        raise Unsupported(
            f"The optimizer changed {slot.name}, which is quantized and cannot change."
        )
    slot.chunk.shard.write_master(slot.piece, values[slot.span])


class MasterMode(TorchFunctionMode):
    """Substitutes paged masters and gradients for parameters, during one optimizer method.

    The parameter objects are not changed. ``grad_of`` returns a gradient's backing in the shards,
    the plain tensor that it is, or None.
    """

    def __init__(
        self,
        masters: Masters,
        owners: Callable[[Tensor], Slot | LocalParam | None],
        grad_of: Callable[[Slot], Backing | Tensor | None],
    ) -> None:
        super().__init__()
        self._masters, self._pager = masters, masters.pager
        self._owner_of, self._grad_of = owners, grad_of
        self._values: dict[Slot | LocalParam, Tensor] = {}
        self._params: dict[int, Tensor] = {}  # by the id of their stand-in
        self._grads: dict[Slot | LocalParam, Tensor | None] = {}
        self._backings: dict[Slot, tuple[Backing, weakref.ref[PageRef]]] = {}
        self._assigned: set[Slot | LocalParam] = set()

    @property
    def has_used_grads(self) -> bool:
        """Whether the optimizer's code has read or set any ``.grad``."""
        return bool(self._grads)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serve ``.grad`` and ``.data =`` on parameters, and run all else on their masters.

        A result that is a master's stand-in, as after an in-place operation, becomes the parameter
        again.
        """
        kwargs = kwargs or {}
        if args and (owner := self._owner_of(args[0])) is not None:
            if func in _OF_THE_PARAMETER:
                return func(*args, **kwargs)
            if func == _GET_GRAD:
                return self._grad(owner)
            if func in _WRITE_GRAD:
                self._grads[owner] = self._substituted(args[1]) if args[1:] else None
                return self._assigned.add(owner)
            if func == internals.SET_DATA:
                return self._set_data(owner, self._substituted(args[1]))
        args, kwargs = self._substituted(args), self._substituted(kwargs)
        if func == internals.SET_DATA and isinstance(args[1], PagedTensor):
            return set_data(self._pager, *args)
        result = func(*args, **kwargs)
        if type(result) is Tensor:
            self._page_if_new(result, args, kwargs)
        return self._params.get(id(result), result)

    def _substituted(self, value: Any) -> Any:
        """Return ``value`` with each parameter replaced by its master, in lists and dicts too."""
        if type(value) in (list, tuple):
            return type(value)(map(self._substituted, value))
        if type(value) is dict:
            return {key: self._substituted(item) for key, item in value.items()} if value else value
        if (owner := self._owner_of(value)) is None:
            return value
        if owner not in self._values:
            with internals.plain_torch():
                master = self._masters.whole(owner) if isinstance(owner, Slot) else owner.master()
            self._values[owner], self._params[id(master)] = master, value
        return self._values[owner]

    def _page_if_new(self, result: Tensor, args: Any, kwargs: Any) -> None:
        """Page a large new device tensor, such as ``torch.zeros(shape)``, since it may be state."""
        if result.device != self._pager.where or not is_worth_paging(result):
            return
        if internals.has_views(result) or not result.untyped_storage().resizable():
            return
        if not any(leaf is result for leaf in internals.tree_leaves((args, kwargs))):
            with internals.plain_torch():
                become(result, self._pager.add(whole_storage(result)), result)

    def _set_data(self, owner: Slot | LocalParam, data: Tensor) -> None:
        """Do ``param.data = data`` on the master of a sharded or rank-local parameter."""
        if data is self._values.get(owner):
            return
        if owner in self._values:
            del self._params[id(self._values.pop(owner))]
        with internals.plain_torch():
            if isinstance(owner, Slot):
                self._masters.replace(owner, data)
            else:
                owner.param.data = torch.empty_like(owner.param)
                owner.write_master(plain_copy(data))

    def _grad(self, owner: Slot | LocalParam) -> Tensor | None:
        """Return the value of ``.grad``, in the master's dtype, and paged if it is sharded."""
        if owner not in self._grads:
            with internals.plain_torch():
                found = self._grad_of(owner) if isinstance(owner, Slot) else owner.param.grad
                dtype = master_dtype(owner.param.dtype)
                if isinstance(found, Backing):
                    assert isinstance(owner, Slot)
                    ref = self._pager.track(Page(owner.numel, dtype, owner, found))
                    self._backings[owner] = found, weakref.ref(ref)
                    found = on_page(ref, torch.empty(owner.shape, dtype=dtype, device="meta"))
            self._grads[owner] = found if found is None else found.to(dtype)
        return self._grads[owner]

    def finish(self, store_grad: Callable[[Slot, Tensor], bool]) -> Mapping[Tensor, Tensor | None]:
        """Apply the call's edits, and return the values still to assign to ``.grad``. Collective.

        ``store_grad`` writes a replaced gradient to the shards if it can, and returns whether it
        did.
        """
        assigned: dict[Tensor, Tensor | None] = {}
        for owner, values in self._values.items():
            if isinstance(owner, LocalParam) and values.dtype != owner.param.dtype:
                owner.param.data.copy_(values)
        replaced = {o: g for o, g in self._grads.items() if not self._is_as_stored(o, g)}
        self._grads.clear()
        for _, reference in self._backings.values():
            # The optimizer has kept this gradient, so give it storage of its own: the next backward
            # overwrites the shards'.
            if (ref := reference()) is not None and ref.page.backing is not None:
                self._pager.rebind(ref.page, None, flush=True)
        self._pager.collect()
        self._backings, self._assigned = {}, set()
        while replaced:
            owner, grad = replaced.popitem()
            grad = None if grad is None else plain_copy(grad)
            if grad is None or not (isinstance(owner, Slot) and store_grad(owner, grad)):
                assigned[owner.param] = grad
        return assigned

    def _is_as_stored(self, owner: Slot | LocalParam, grad: Tensor | None) -> bool:
        """Return whether ``grad`` needs no assigning: it is the same, and any edits are stored."""
        if not isinstance(owner, Slot) or owner not in self._backings:
            return owner not in self._assigned
        backing = self._backings[owner][0]
        if not isinstance(grad, PagedTensor) or grad.ref.page.backing is not backing:
            return False
        return grad.is_contiguous() and (backing.write is not None or not grad.ref.page.dirty)
