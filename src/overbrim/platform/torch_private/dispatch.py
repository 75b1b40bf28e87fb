"""The private parts of torch's dispatcher that lazy construction and lazy logits rely on."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from overbrim.platform.torch_private.absence import shell
from overbrim.platform.torch_private.autograd import call_stack

__all__ = ["OpOverload", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

_C: Any = torch._C
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
_TRUNCATED_NORMAL = nn.init._no_grad_trunc_normal_.__code__

# These write through pointers before any mode sees an operator.
POINTER_WRITERS = (
    Tensor.map_,
    Tensor.map2_,
    torch._sobol_engine_draw,
    torch._sobol_engine_ff_,
    torch._sobol_engine_initialize_state_,
    torch._sobol_engine_scramble_,
)

# The strides of their results depend on the device, which a meta kernel cannot know.
DEVICE_STRIDED_OPS = frozenset({"_linalg_svd", "linalg_eig", "_fft_r2c", "_fft_c2r", "_fft_c2c"})
# Schemas that hide an alias.
HIDDEN_VIEW_OPS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})

_aten = torch.ops.aten
SOFTMAX_OPS = (
    _aten._softmax.default,
    _aten._log_softmax.default,
    _aten._softmax_backward_data.default,
    _aten._log_softmax_backward_data.default,
)
PUT_INDEX_IN_PLACE = _aten._index_put_impl_.default
REDUCE_NONE, REDUCE_MEAN = 0, 1  # The ``reduction`` argument of aten's losses.


def wrapper_tensor(
    cls: type[Tensor], like: Tensor, device: torch.device, alias_of: Tensor | None = None
) -> Tensor:
    """Make a ``cls`` with no memory and the geometry of ``like``, perhaps as an alias."""
    tensor = shell(cls, like, device, alias_of)
    set_sign_bits(tensor, like.is_conj(), like.is_neg())
    return tensor


def set_sign_bits(tensor: Tensor, conj: bool, neg: bool) -> None:
    if conj:
        _C._set_conj(tensor, True)
    if neg:
        _C._set_neg(tensor, True)


def raw_storage(tensor: Tensor) -> UntypedStorage:
    """The tensor's storage object, whatever its class overrides."""
    with _C.DisableTorchFunction():
        return _C.TensorBase.untyped_storage(tensor)


def get_data(tensor: Tensor) -> Tensor:
    return _C.TensorBase.data.__get__(tensor)


def set_data(tensor: Tensor, data: Tensor) -> None:
    with _C.DisableTorchFunction():
        _C.TensorBase.data.__set__(tensor, data)


def replace_impl(tensor: Tensor, source: Tensor, cls: type[Tensor]) -> None:
    """Give the Python object ``tensor`` the class ``cls`` and the implementation of ``source``.

    Unlike ``torch.utils.swap_tensors``, this accepts a tensor that has views or weak references,
    and leaves its attributes and gradient hooks where they are.
    """
    hooks = {
        name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    }
    # Views and autograd nodes may keep the old implementation alive, now as ``source``.
    tensor.__class__, source.__class__ = cls, type(tensor)
    _C._swap_tensor_impl(tensor, source)
    for name, registered in hooks.items():
        if registered is not None:
            setattr(tensor, name, registered)


def mark_parameter(tensor: Tensor, marked: bool) -> None:
    """Set the flag by which ``isinstance(tensor, nn.Parameter)`` holds for another class."""
    if marked:
        vars(tensor)["_is_param"] = True
    else:
        vars(tensor).pop("_is_param", None)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    """Return the arguments that were given, by their names in the schema."""
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def only_views(op: OpOverload) -> bool:
    """Does the operator return aliases of its first argument, and change nothing?"""
    return op.is_view or op._opname in HIDDEN_VIEW_OPS


def hidden_writes(name: str) -> set[str]:
    """Return the arguments that an operator writes to, though its schema does not say so."""
    if "batch_norm" in name and "backward" not in name:
        return {"running_mean", "running_var"}
    return {"weight_arr"} if name == "_cudnn_rnn_flatten_weight" else set()


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """What autograd would have run in the operator's place. Inference mode skips that step."""
    keys = _C.DispatchKey
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not _C._dispatch_has_kernel(op.name()) or has(keys.CPU) or has(keys.CUDA):
        return None
    if has(keys.CompositeImplicitAutograd):
        return functools.partial(op._op_dk, keys.CompositeImplicitAutograd)
    return None


class SubclassHook:
    """Lets ``make(cls, data, requires_grad)`` make tensor subclasses from a ``kind`` of data.

    No mode sees ``nn.Parameter()`` or ``Tensor._make_subclass``, so both are replaced for the whole
    process. Calls on other data go through unchanged. Any thread may enter, under the lock, and the
    replacements are installed exactly while ``_users`` is positive.
    """

    def __init__(self, kind: type[Tensor], make: Callable[[Any, Any, bool], Tensor]) -> None:
        self._kind, self._make = kind, make
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._install()
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                delattr(Tensor, "_make_subclass")
                nn.Parameter.__new__ = self._stock_new  # type: ignore[method-assign]

    def _install(self) -> None:
        # The first operator under a mode imports this, and it must find the stock constructors.
        importlib.import_module("torch._dynamo")
        self._stock_new = vars(nn.Parameter)["__new__"]

        def make_subclass(cls: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
            flags = [*args, *kwargs.values()]
            if isinstance(data, self._kind) and len(flags) <= 1:
                return self._make(cls, data, any(flags))
            return _C.TensorBase._make_subclass(cls, data, *args, **kwargs)

        def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
            if isinstance(data, self._kind):
                return self._make(cls, data, requires_grad)
            return self._stock_new(cls, data, requires_grad)

        Tensor._make_subclass = staticmethod(make_subclass)  # type: ignore[assignment]
        nn.Parameter.__new__ = staticmethod(new)  # type: ignore[assignment]


def make_subclass(cls: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    return _C.TensorBase._make_subclass(cls, data, requires_grad)


def running_rejection_sampler() -> FrameType | None:
    """Return the running call of ``trunc_normal_``, which draws until its values are in range."""
    return next((f for f in call_stack(sys._getframe(1)) if f.f_code is _TRUNCATED_NORMAL), None)


def archive_offset(meta_tensor: Tensor) -> int:
    """Where the storage starts in the file that ``torch.load`` read to the meta device."""
    return meta_tensor.untyped_storage()._checkpoint_offset  # type: ignore[attr-defined, return-value]
