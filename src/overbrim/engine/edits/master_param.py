"""The class of a parameter that modules use in another dtype. It reads and writes as its master.

Note [two tensors for one parameter]. ``slot.param`` stays the user's object, in its original dtype.
It is the optimizer's key and autograd's leaf, with ``.grad`` and the hooks, and its values are lent
to it on use (``loans.py``). ``slot.working`` points into the chunk, and its gradient flows to
``slot.param`` (``working_weights.py``). ``module.weight`` gives ``slot.working`` in forward and
backward, as ``CallStack`` decides, and ``slot.param`` elsewhere. ``parameters()`` always gives
``slot.param``.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from overbrim.chunks import merges
from overbrim.chunks.chunk import Slot
from overbrim.engine.edits.merged_values import merged_operands, run_merged
from overbrim.engine.weights import registry
from overbrim.engine.weights.managed import (
    MAKES_ALIKE,
    NEEDS_NO_VALUES,
    REBINDS,
    SETS_REQUIRES_GRAD,
    TAKES_POINTER,
    TELLS_ADDRESS,
    LikeAnyTensor,
    Managed,
    ManagedParam,
    accessors,
    as_plain,
    edit_target,
    operands_of,
    with_masters,
)
from overbrim.engine.weights.mixed_dtypes import cast_on_refusal
from overbrim.engine.weights.working_weights import link
from overbrim.platform import signals
from overbrim.platform.torch_private import autograd, compiler, internals

# These answer for the working weight in forward: a kernel's dtype, strides and address must agree.
_TELLS_DTYPE = accessors("dtype itemsize element_size stride") | MAKES_ALIKE | TAKES_POINTER
_GRAD: Any = Tensor.grad
_OF_THE_MASTER = NEEDS_NO_VALUES | accessors("data") | {torch.autograd.grad}
_MATMULS = {F.linear, F.conv1d, F.conv2d, F.conv3d, torch.matmul, torch.mm, torch.addmm}
_MATMULS |= accessors("matmul mm __matmul__ __rmatmul__")
# These use the working weight even for a known write-back.
STAYS_WORKING = _MATMULS | _TELLS_DTYPE | TELLS_ADDRESS | {F.embedding}
_COPIES = accessors("clone to cpu cuda type type_as float double half bfloat16 new_tensor")
_COPIES |= {torch.clone, torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like}
_COPIES |= {torch.rand_like, torch.randn_like}


def _read_grad(param: Tensor) -> Tensor | None:
    """Return ``param.grad`` without going through ``__torch_function__``."""
    if torch.compiler.is_dynamo_compiling():
        return compiler.call_eagerly(_read_grad, (param,), {})
    with internals.no_subclasses():
        return _GRAD.__get__(param)


class MasterParam(ManagedParam):
    """The user's parameter in a split slot. See Note [two tensors for one parameter]."""

    # A property is 4 times faster than ``__torch_function__``, and clipping and zero_grad read
    # ``.grad`` while the GPU waits.
    grad: Any = property(_read_grad, _GRAD.__set__, _GRAD.__delete__)

    def count_edits(self) -> int:
        """Store pending edits, and return how often this rank has edited the master.

        Recomputation compares this count, because the version misses edits through ``.data``.
        """
        slot = registry.slot_of(self)
        registry.fetcher_of(slot).edits.store_master(slot)
        return slot.edit_count

    @classmethod
    def run(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run ``func`` on the lent master, or on the working weight where that is the right one.

        The working weight serves dtype queries in forward, custom autograd functions, and matmuls
        that would round the master anyway.
        """
        if func in _TELLS_DTYPE:  # Models read their dtype from ``next(self.parameters())``.
            slot = registry.by_param.get(id(args[0]))
            if slot is not None and registry.fetcher_of(slot).call_stack.uses_working_weights():
                return func(slot.working, *args[1:], **kwargs)
        elif _is_read_by_a_kernel(func, args, kwargs):
            args, kwargs = internals.tree_map_only(MasterParam, _working_of, (args, kwargs))
            return func(*args, **kwargs)
        elif func in _MATMULS and (lowered := _with_working_weights(args)) is not None:
            return func(*lowered, **kwargs)
        elif (rows := internals.foreach_rows(func, args, kwargs)) is not None:
            results = [func(*row, **kwargs) for row in rows]  # Lend one master at a time.
            return args[0] if internals.is_in_place(func) else tuple(each[0] for each in results)
        result = super().run(func, args, kwargs)
        if func in SETS_REQUIRES_GRAD and (slot := registry.by_param.get(id(args[0]))):
            link(slot)
        return result

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lend each ``MasterParam`` operand its master, and call ``func`` on the plain tensors."""
        if func in REBINDS or edits_a_weight(func, args, kwargs):
            args, kwargs = with_masters(args, kwargs)
        if merges.by_slot and (merged := merged_operands(args, kwargs)):
            return run_merged(func, args, kwargs, merged)
        params = operands_of(MasterParam, args, kwargs)
        with signals.deferred, ExitStack() as lent:
            for slot in map(registry.slot_of, params):
                fetcher = registry.fetcher_of(slot)
                lent.enter_context(fetcher.edits.loans.using(slot))
                if fetcher.call_stack.is_running():
                    fetcher.edits.loans.write_backs.note_loan(slot)
            if func == internals.SET_DATA and issubclass(type(args[0]), MasterParam):
                args = args[0], _as_assigned(registry.slot_of(args[0]), args[1])
            result = _call_on_masters(func, args, kwargs, params)
        if func in REBINDS and issubclass(type(args[0]), MasterParam):
            link(registry.slot_of(args[0]))  # torch has replaced its gradient accumulator.
        return result


def _working_of(param: Tensor) -> Tensor:
    return registry.slot_of(param).working


def _as_assigned(slot: Slot, values: Tensor) -> Tensor:
    """Return the tensor to assign for ``p.data = values``.

    In forward, values in the working dtype are a write-back and not a cast, so they are widened to
    the parameter's dtype. See Note [write-backs].
    """
    fetcher = registry.fetcher_of(slot)
    is_rounded = values.dtype == slot.chunk.dtype and slot.is_rounded
    if not (is_rounded and fetcher.call_stack.is_running()):
        return values
    fetcher.edits.loans.write_backs.note_computation(slot)
    return values.to(slot.dtype)


def edits_a_weight(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a torch function writes in place to a managed parameter or a master's view."""
    return issubclass(type(edit_target(func, args, kwargs)), ManagedParam | MasterView)


def _is_read_by_a_kernel(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a custom autograd function is reading a ``MasterParam``'s values.

    Such code, a fused loss for example, expects one dtype in all inputs, so it gets the working
    weight.
    """
    if func in _OF_THE_MASTER or not operands_of(MasterParam, args, kwargs):
        return False
    return autograd.inside_custom_function() and not edits_a_weight(func, args, kwargs)


def _with_working_weights(args: tuple[Any, ...]) -> list[Any] | None:
    """Return a matmul's arguments with working weights in place of masters, or None.

    That is done only if autocast, or else every other operand, has the working dtype.
    """
    slots = {id(x): registry.slot_of(x) for x in args if issubclass(type(x), MasterParam)}
    dtypes = {x.dtype for x in args if isinstance(x, Tensor) and id(x) not in slots}
    for slot in slots.values():
        kind = slot.chunk.shard.tiers.device.where.type
        wanted = {torch.get_autocast_dtype(kind)} if torch.is_autocast_enabled(kind) else dtypes
        if wanted != {slot.chunk.dtype}:
            return None
    return [slots[id(x)].working if id(x) in slots else x for x in args] if slots else None


class MasterView(Managed, metaclass=LikeAnyTensor):
    """A real tensor that is a view or a function of masters alone, such as ``head.weight.T``.

    A loop without autocast gets half-precision activations from the model, and may multiply them
    with it. So an operation that fails on the mixed dtypes is retried on a cast.
    """

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``func`` with the retry on a cast. An edit reads masters, not working weights."""
        if edits_a_weight(func, args, kwargs):
            args, kwargs = with_masters(args, kwargs)
        return _call_on_masters(func, args, kwargs, [])

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with as_plain([self]):
            return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with as_plain([self]):
            return Tensor.__reduce_ex__(self, protocol)


def _call_on_masters(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, params: Sequence[Tensor]
) -> Any:
    """Call ``func`` with the lent ``params`` and any ``MasterView`` as plain tensors.

    With other floating operands, a call that fails on mixed dtypes is retried in the first such
    operand's dtype, or in place in the target's. With none, new floating results such as ``p.T`` or
    ``p * 2`` become ``MasterView``s, which get that retry later; plain copies do not. Taking an
    address prolongs the loan: see ``keep_address``.
    """
    masters = [*params, *operands_of(MasterView, args, kwargs)]
    known = {id(tensor) for tensor in masters}
    operands = [x for x in operands_of(Tensor, args, kwargs) if id(x) not in known]
    others = [x for x in operands if x.is_floating_point() and x.dim()]
    if func in TELLS_ADDRESS:
        for fetcher in registry.live_fetchers():
            fetcher.edits.loans.keep_address(args[0])
    with as_plain(masters):
        if others:
            return cast_on_refusal(func, args, kwargs, others[0].dtype)
        result = func(*args, **kwargs)
        if func in _COPIES or func in NEEDS_NO_VALUES:
            return result
    known |= set(map(id, operands))
    for each in result if isinstance(result, tuple | list) else [result]:
        is_new = type(each) is Tensor and id(each) not in known
        if is_new and each.is_floating_point() and each.dim():
            each.__class__ = MasterView
    return result
