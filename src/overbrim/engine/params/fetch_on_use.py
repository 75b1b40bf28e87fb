"""The parameter subclass that fetches its chunk on use.

It is set only while the weight is streamed or awaits its update.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from overbrim.engine.params import registry
from overbrim.engine.params.saved_weights import keep_saved_views, saving_weights
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import internals

_FIELDS = (
    "shape dtype device layout ndim itemsize nbytes requires_grad grad grad_fn is_leaf "
    "is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mkldnn is_xpu is_mps is_xla "
    f"{internals.TENSOR_BOOKKEEPING} output_nr retains_grad grad_dtype"
)
_METHODS = (
    "size dim ndimension numel nelement element_size is_floating_point is_complex get_device "
    "is_inference requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad "
    "__len__ __hash__ __dir__ new_empty new_zeros new_ones new_full"
)


def accessors(names: Iterable[str]) -> set[Any]:
    """Return the functions that ``__torch_function__`` is given for these tensor attributes."""
    found = set()
    for member in (getattr(Tensor, name) for name in names if hasattr(Tensor, name)):
        found |= {member} if callable(member) else {member.__get__, member.__set__}
    return found


NEEDS_NO_VALUES = accessors(f"{_FIELDS} {_METHODS}".split())
NEEDS_NO_VALUES |= {torch.numel, torch.is_floating_point, torch.is_complex}
_KEEPS_STATISTICS = {F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm}
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_REBINDS = {SET_DATA, *accessors(["set_"])}
_UNFREEZES = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_TAKES_POINTER = accessors(["data_ptr", "__cuda_array_interface__"])


class FetchOnUse(nn.Parameter):
    plain: type[nn.Parameter]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_touch)(func, args, kwargs or {})
        if func in _UNFREEZES:
            _refuse_training(*args, **(kwargs or {}))
        if func in NEEDS_NO_VALUES:
            with internals.no_subclasses():
                return func(*args, **(kwargs or {}))
        return _touch(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self.plain(self.detach().clone(), self.requires_grad))

    def __copy__(self) -> nn.Parameter:
        return self.plain(self.detach(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(copy.copy(self))


def _refuse_training(param: Tensor, requires_grad: bool = True) -> None:
    if requires_grad and (slot := registry.by_param.get(id(param))) and slot.chunk.quantized:
        raise Unsupported(
            f"{slot.name} is quantized, so it cannot be trained. Train adapters, or leave it "
            "trainable for prepare."
        )


def _fetching(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _touch(method, args, kwargs)


# torch calls no ``__torch_function__`` for these.
for _name in ("set_", "as_subclass", *(n for n in dir(Tensor) if n.startswith("to_sparse"))):
    setattr(FetchOnUse, _name, _fetching(getattr(Tensor, _name)))


@functools.cache
def _fetch_on_use_class(plain: type[nn.Parameter]) -> type[FetchOnUse]:
    bases = (FetchOnUse,) if plain is nn.Parameter else (FetchOnUse, plain)
    return type(plain.__name__, bases, {"plain": plain})


def enable_fetch_on_use(param: nn.Parameter) -> None:
    if not issubclass(type(param), FetchOnUse):
        param.__class__ = _fetch_on_use_class(type(param))


def disable_fetch_on_use(param: nn.Parameter) -> None:
    if issubclass(kind := type(param), FetchOnUse):
        param.__class__ = kind.plain


def _fetch_on_use_params(values: Iterable[Any], found: dict[int, Any]) -> dict[int, Any]:
    for value in values:
        if issubclass(type(value), FetchOnUse):
            found[id(value)] = value
        elif isinstance(value, list | tuple):
            _fetch_on_use_params(value, found)
        elif isinstance(value, slice):
            _fetch_on_use_params((value.start, value.stop, value.step), found)
    return found


def _touch(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one operation with its weights present, as ordinary parameters."""
    if func is torch.autograd.grad:
        return _grad_by_edges(*args, **kwargs)
    slots = map(registry.slot_of, _fetch_on_use_params([*args, *kwargs.values()], {}).values())
    uses = [(registry.fetcher_of(slot), slot) for slot in slots]
    if not uses:
        with internals.no_subclasses():
            return func(*args, **kwargs)
    # state_dict detaches, and load_state_dict copies, each parameter; our hooks do the real work.
    if func is Tensor.detach and uses[0][0].in_state_dict:
        return torch.empty(0, device="cpu")
    # A parametrization sets its weight to itself, as peft's does for experts in every forward.
    if func in (Tensor.copy_, Tensor.set_) and args[0] is args[-1] and len(args) == 2:
        return args[0]
    # These write without bumping a version.
    origin = getattr(func, "__module__", None) or ""
    writes_unseen = func in _KEEPS_STATISTICS or origin.startswith("torch.distributed")
    pinned = []
    try:
        for param_fetcher, slot in uses:
            param_fetcher.pin(slot.chunk)
            pinned.append((param_fetcher, slot))
            disable_fetch_on_use(slot.param)
            if func in _REBINDS and slot.param is args[0]:
                keep_saved_views(slot)
            if writes_unseen:
                param_fetcher.expose(slot.chunk)
        with saving_weights(any(not slot.chunk.resident for _, slot in uses)):
            result = func(*args, **kwargs)
        for param_fetcher, slot in uses:
            param_fetcher.touched(slot, by_pointer=func in _TAKES_POINTER, rebinds=func in _REBINDS)
        return result
    finally:
        for param_fetcher, slot in pinned:
            param_fetcher.unpin(slot.chunk)
            if param_fetcher.fetches_on_use(slot.chunk):
                enable_fetch_on_use(slot.param)


def _grad_by_edges(outputs: Any, inputs: Any, **options: Any) -> tuple[Tensor | None, ...]:
    """``autograd.grad`` names its inputs without reading them, and must not pin them all."""
    with internals.no_subclasses():
        edges = [get_gradient_edge(x) if isinstance(x, FetchOnUse) else x for x in inputs]
    zeros = options.pop("materialize_grads", False)
    grads = torch.autograd.grad(outputs, edges, **options)
    return tuple(
        x.new_zeros(x.shape) if zeros and grad is None else grad
        for x, grad in zip(inputs, grads, strict=True)
    )
