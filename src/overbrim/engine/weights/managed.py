"""Base classes and helpers for the tensor subclasses that fetch their values on each use."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from overbrim.engine.weights import registry
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import absence, compiler, internals

_Kind = TypeVar("_Kind")
_FIELDS = (
    "shape dtype device layout ndim itemsize nbytes requires_grad grad grad_fn is_leaf "
    "is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mkldnn is_xpu is_mps is_xla "
    f"{internals.TENSOR_BOOKKEEPING} output_nr retains_grad grad_dtype"
)
_METHODS = (
    "size dim ndimension numel nelement element_size is_floating_point is_complex get_device "
    "is_inference requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad "
    "__len__ __hash__ __dir__"
)


def accessors(names: str) -> set[Any]:
    """Return the ``func`` objects that ``__torch_function__`` gets for these tensor attributes.

    ``names`` is space-separated. A property gives its getter and setter; unknown names are skipped.
    """
    found = set()
    for member in (getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name)):
        found |= {member} if callable(member) else {member.__get__, member.__set__}
    return found


MAKES_ALIKE = accessors("new_empty new_zeros new_ones new_full")
NEEDS_NO_VALUES = accessors(f"{_FIELDS} {_METHODS}") | MAKES_ALIKE
NEEDS_NO_VALUES |= {torch.numel, torch.is_floating_point, torch.is_complex}
NEEDS_NO_VALUES |= {internals.may_share_memory}
REBINDS = {internals.SET_DATA, *accessors("set_")}
TAKES_POINTER = accessors("data_ptr __cuda_array_interface__")
TELLS_ADDRESS = TAKES_POINTER | accessors("untyped_storage storage")
POINTERS_IN_ONE_KERNEL = 6
SETS_REQUIRES_GRAD = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
# torch calls no ``__torch_function__`` for these methods.
_UNHOOKED = ("set_", "as_subclass", *(n for n in dir(Tensor) if n.startswith("to_sparse")))


class Managed(Tensor):
    """A tensor whose values may have to be fetched before an operation.

    Our other subclasses, such as ``ShardedGrad``, let its ``__torch_function__`` run first.
    """

    # Attributes that take a fast path, since loops over all parameters read them in every step.
    plain_fields: ClassVar[set[Any]] = accessors("shape device grad")

    def become(self, kind: type[Tensor]) -> None:
        """Change this tensor's class to ``kind``, and drop any state of the old class."""
        self.__class__ = kind  # type: ignore[assignment]

    def to_master(self) -> Tensor:
        """Return the master behind a working weight or a view of one. Others return themselves."""
        return self

    def to_plain(self) -> Tensor:
        """Return a plain alias of the current values, which is what gets copied or pickled."""
        return plain_alias(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.to_plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_plain().__reduce_ex__(protocol)

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Fetch the operands of this class, and call ``func`` on them as plain tensors."""
        raise NotImplementedError

    @classmethod
    def run(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``func`` directly if it needs only metadata, else through ``run_with_values``."""
        if func in NEEDS_NO_VALUES:
            with internals.no_subclasses(), absence.ignored():
                return func(*args, **kwargs)
        return cls.run_with_values(func, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Send a torch function to ``run``. Under dynamo, break the graph and run it eagerly."""
        if torch.compiler.is_dynamo_compiling():
            return compiler.call_eagerly(func, args, kwargs or {})
        if func in cls.plain_fields:
            with internals.no_subclasses():
                return func(*args)
        return cls.run(func, args, kwargs or {})


def _hooked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a tensor method that skips ``__torch_function__``, so that it goes through ``run``."""
    return lambda self, *args, **kwargs: type(self).run(method, (self, *args), kwargs)


for _name in _UNHOOKED:
    setattr(Managed, _name, _hooked(getattr(Tensor, _name)))


class LikeAnyTensor(type(Tensor)):  # type: ignore[misc]
    """A metaclass under which every tensor counts as an instance of the class.

    ``torch.testing`` compares two tensors only if one is an instance of the other's class.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class MixedIn(nn.Parameter):
    """The base of the classes that ``set_class`` mixes in. ``plain`` is the user's own class."""

    plain: type[nn.Parameter]


class ManagedParam(MixedIn, Managed):
    """A parameter whose operations go through the engine. Its copies are plain parameters."""

    __torch_function__ = vars(Managed)["__torch_function__"]

    @classmethod
    def run(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle the functions that must not fetch, or that are refused, and fetch for the rest."""
        if func in SETS_REQUIRES_GRAD:
            _refuse_training(*args, **kwargs)
        if func in NEEDS_NO_VALUES:
            return super().run(func, args, kwargs)
        if func is torch.autograd.grad:
            return _grad_by_edges(*args, **kwargs)
        if func is Tensor.share_memory_:
            raise sharing_refused()
        # Skip assigning a weight to itself, as ``module.to`` and peft's parametrized experts do.
        if (func is Tensor.copy_ or func in REBINDS) and len(args) == 2 and args[0] is args[1]:
            return args[0]
        # state_dict detaches each parameter. Return a dummy, which our hook then replaces.
        if func is Tensor.detach and _is_in_state_dict(args[0]):
            return torch.empty(0, device="cpu")
        return cls.run_with_values(func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self.plain(self.data.clone(), self.requires_grad))

    def __copy__(self) -> nn.Parameter:
        return self.plain(plain_alias(self.data), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(copy.copy(self))


def _is_in_state_dict(param: Tensor) -> bool:
    return registry.fetcher_of(registry.slot_of(param)).edits.in_state_dict


def sharing_refused() -> Unsupported:
    """Return the error for ``share_memory_`` on a prepared model's weight."""
    return Unsupported(
        "A prepared model's weights cannot be shared with other processes. Share a copy, such as "
        "copy.deepcopy(model)."
    )


def _refuse_training(param: Tensor, requires_grad: bool = True) -> None:
    """Raise if ``requires_grad`` is being turned on for a quantized parameter."""
    if requires_grad and (slot := registry.by_param.get(id(param))) and slot.chunk.quantized:
        raise Unsupported(
            f"{slot.name} is quantized, so it cannot be trained. Train adapters, or leave it "
            "trainable for prepare."
        )


def _grad_by_edges(outputs: Any, inputs: Any, **options: Any) -> tuple[Tensor | None, ...]:
    """Run ``autograd.grad`` on the inputs' gradient edges, so that no input is fetched."""
    with internals.no_subclasses(), absence.ignored():
        edges = [get_gradient_edge(x) if isinstance(x, ManagedParam) else x for x in inputs]
    zeros = options.pop("materialize_grads", False)
    grads = torch.autograd.grad(outputs, edges, **options)
    return tuple(
        x.new_zeros(x.shape) if zeros and grad is None else grad
        for x, grad in zip(inputs, grads, strict=True)
    )


@functools.cache
def _mixed_class(kind: type[MixedIn], plain: type[nn.Parameter]) -> type[MixedIn]:
    """Return a cached subclass of both ``kind`` and ``plain``, with the name of ``plain``."""
    bases = (kind,) if plain is nn.Parameter else (kind, plain)
    return type(plain.__name__, bases, {"plain": plain})


def plain_class(param: Tensor) -> type[nn.Parameter]:
    """Return a parameter's class without what ``set_class`` has mixed in."""
    kind: Any = type(param)
    return kind.plain if issubclass(kind, MixedIn) else kind


def set_class(param: Tensor, kind: type[MixedIn] | None) -> None:
    """Mix ``kind`` into the parameter's own class, or with None, take it out again."""
    plain = plain_class(param)
    if not issubclass(plain, MixedIn):
        param.__class__ = plain if kind is None else _mixed_class(kind, plain)


def operands_of(kind: type[_Kind], args: Iterable[Any], kwargs: dict[str, Any]) -> list[_Kind]:
    """Return each distinct ``kind`` among a torch function's arguments, in lists and slices too."""
    found: dict[int, _Kind] = {}
    waiting = [*args, *kwargs.values()]
    for value in waiting:
        if issubclass(type(value), kind):
            found[id(value)] = value
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, slice):
            waiting += value.start, value.stop, value.step
    return list(found.values())


def edit_target(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the first tensor that a torch function writes to, or None."""
    target = kwargs.get("out")
    if target is None and internals.is_in_place(func):
        target = args[0] if args else kwargs.get("tensor")  # nn.init passes it by name.
    return target[0] if isinstance(target, list | tuple) and target else target


def with_masters(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return ``(args, kwargs)`` with masters in place of working weights and their views."""
    return internals.tree_map_only(Managed, lambda each: each.to_master(), (args, kwargs))


@contextmanager
def as_plain(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Remove these tensors' subclass for the block, so that a call does not dispatch to it."""
    kinds = [type(tensor) for tensor in tensors]
    try:
        for tensor, kind in zip(tensors, kinds, strict=True):
            tensor.__class__ = kind.plain if issubclass(kind, ManagedParam) else Tensor
        yield
    finally:
        for tensor, kind in zip(tensors, kinds, strict=True):
            tensor.__class__ = kind


def plain_alias(tensor: Tensor) -> Tensor:
    """Return a plain, detached tensor on the memory of a managed one, which must be present."""
    with internals.no_subclasses():
        return tensor.detach()
