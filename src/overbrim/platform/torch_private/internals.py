"""The private torch names that the engine relies on, so that an upgrade breaks one file."""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.hooks import RemovableHandle

from overbrim.platform import signals
from overbrim.platform.torch_private import absence

__all__ = ["register_optimizer_step_pre_hook"]

RunningNorm, Convolution = _NormBase, nn.modules.conv._ConvNd
SCALER_GOOD_STEPS = "_growth_tracker"  # A key of GradScaler.state_dict().
# Flags on an optimizer or its step. Schedulers warn without the first two.
OPTIMIZER_HAS_STEPPED, STEP_KNOWN_TO_SCHEDULER = "_opt_called", "_wrapped_by_lr_sched"
STEP_UNSCALES = "_step_supports_amp_scaling"
GATHERS_GROUP = "_init_group"  # The method by which torch's steps read gradients and make state.
# Attributes of a tensor that say nothing of its values.
TENSOR_BOOKKEEPING = "_grad _version _base _backward_hooks _post_accumulate_grad_hooks"
GET_DATA, SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
no_subclasses = torch._C.DisableTorchFunctionSubclass
no_torch_functions = torch._C.DisableTorchFunction  # of modes too
no_autocast = torch._C._DisableAutocast
aten_cast = torch.ops.aten._to_copy.default
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only
DispatchMode = TorchDispatchMode
tree_leaves = _pytree.tree_leaves
may_share_memory = torch._has_compatible_shallow_copy_type
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_IN_PLACE_OPERATORS |= {"__imod__", "__ifloordiv__", "__setitem__"}
foreach_norm, foreach_zero_ = torch._foreach_norm, torch._foreach_zero_
foreach_mul_, foreach_div_ = torch._foreach_mul_, torch._foreach_div_
check_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_  # GradScaler calls it.
_CLIP_CODE = inspect.unwrap(nn.utils.clip_grads_with_norm_).__code__
# The dispatch keys of placeholders, of ``__torch_dispatch__`` and of ``torch.func``.
_NOT_PLAIN = absence.key_set(
    f"{absence.ABSENT_KEY} Python PythonTLSSnapshot PreDispatch "
    "FuncTorchDynamicLayerFrontMode FuncTorchDynamicLayerBackMode"
)


@contextmanager
def plain_torch(*, dispatch_subclasses: bool = False) -> Iterator[None]:
    """Shield our own tensor work from the caller's modes, subclasses, autograd and signals.

    ``dispatch_subclasses`` is for lazy tensors and DTensors, which work only through their
    ``__torch_dispatch__``. It leaves that and ``torch.func`` transforms on, and turns autocast off.
    """
    # It runs for each chunk and gradient, and torch's Python wrappers would double its cost.
    with signals.deferred, no_torch_functions(), torch._C._InferenceMode(False):
        torch._C._set_grad_enabled(False)  # Leaving the inference guard restores it.
        if dispatch_subclasses:
            with absence.ignored(), _disable_current_modes(), no_autocast():
                yield
        else:
            with torch._C._ExcludeDispatchKeyGuard(_NOT_PLAIN):
                yield


@contextmanager
def programs_torch() -> Iterator[None]:
    """Inside ``plain_torch``, run the program's own code: modes and subclasses work again."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    enabled = torch._C._EnableTorchFunction  # type: ignore[attr-defined]
    with (
        enabled(),
        exclude(keys.Python, False),
        exclude(keys.PythonTLSSnapshot, False),
        absence.noticed(),
    ):
        yield


def is_in_place(func: Any) -> bool:
    """Does this function, as ``__torch_function__`` gets it, write to its first argument?"""
    name = getattr(func, "__name__", "")
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def is_clipping(frame: FrameType) -> bool:
    """Is this the part of ``clip_grad_norm_`` that scales? Nothing else can reach its factor."""
    return frame.f_code is _CLIP_CODE


def foreach_rows(func: Any, args: tuple[Any, ...], kwargs: Any) -> list[tuple[Any, ...]] | None:
    """Split a ``torch._foreach_*`` call into one for each position in its lists, if it can be."""
    if not (getattr(func, "__name__", "").startswith("_foreach_") and args):
        return None
    lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
    others = [*kwargs.values(), *(arg for arg in args if not isinstance(arg, list | tuple))]
    if len(lengths) != 1 or lengths == {1} or not all(isinstance(x, int | float) for x in others):
        return None
    return [
        tuple(arg[at : at + 1] if isinstance(arg, list | tuple) else arg for arg in args)
        for at in range(lengths.pop())
    ]


def is_torchs_own(name: str) -> bool:
    """Is this attribute of an optimizer one of its tables of hooks, or one of the flags above?"""
    is_table = name.startswith("_optimizer_") and name.endswith("_hooks")
    return is_table or name in (OPTIMIZER_HAS_STEPPED, STEP_UNSCALES, "_zero_grad_profile_name")


def add_hook_tables(optimizer: torch.optim.Optimizer) -> None:
    """Let hooks be registered on a wrapper that never ran ``Optimizer.__init__``."""
    for event in ("step", "state_dict", "load_state_dict"):
        for name in (f"_optimizer_{event}_pre_hooks", f"_optimizer_{event}_post_hooks"):
            if not hasattr(optimizer, name):
                setattr(optimizer, name, OrderedDict())


def wait_for_collective(result: Any) -> None:
    """Wait for what a c10d operator returned. NCCL gives no work for a blocking call."""
    boxed = (x for x in tree_leaves(result) if isinstance(x, torch.ScriptObject))
    for work in filter(None, map(dist.Work.unbox, boxed)):
        work.wait()


def storage_id(storage: UntypedStorage) -> int:
    return storage._cdata


def storage_id_of(tensor: Tensor) -> int | None:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def storage_users(storage: UntypedStorage) -> int:
    """Count the tensors that use a storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def has_views(tensor: Tensor) -> bool:
    """Does anything but this tensor's Python object use its memory?"""
    return tensor._use_count() > 1 or storage_users(tensor.untyped_storage()) > 1  # type: ignore[attr-defined]


def set_allocator_option(option: str) -> None:
    torch._C._accelerator_setAllocatorSettings(option)


def profiling() -> bool:
    return torch.autograd._profiler_enabled()


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))


def backward_id() -> int:
    """Return a number for the running backward, larger for a later one; -1 outside any."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward ends. If it fails, the callback is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saved_tensor_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def inside_a_transform() -> bool:
    """Is ``torch.func.grad``, ``vmap`` or one of their kin running?"""
    return torch._C._are_functorch_transforms_active()


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an aten operator changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def add_shared_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Register under one key for all modules, so that compiled blocks can share their code."""
    module._forward_pre_hooks[-1] = hook
    module._forward_pre_hooks_with_kwargs[-1] = True


def add_shared_last_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """The forward hook that goes with ``add_shared_pre_hook``. It runs after an error too."""
    module._forward_hooks[-1] = hook
    module._forward_hooks_always_called[-1] = True


def add_first_pre_hook(
    module: nn.Module, hook: Callable[..., Any], *, with_kwargs: bool = False
) -> RemovableHandle:
    """With ``prepend=True``, the compiler of torch 2.11 would take one hook for another."""
    handle = module.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
    _put_first(module._forward_pre_hooks, handle.id)
    return handle


def unwrapped_hook(hook: Any) -> Any:
    """Return the function that was registered as a hook of ``load_state_dict``."""
    return hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def run_accumulate_hook_first(param: Tensor, key: int) -> None:
    _put_first(param._post_accumulate_grad_hooks, key)


def _put_first(hooks: dict[Any, Any], key: int) -> None:
    """C++ and the compiler read the plain dict's order, which ``move_to_end`` does not change."""
    for other in [other for other in hooks if other != key]:
        hooks[other] = hooks.pop(other)


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """Return what ``module.compile()`` installed."""
    return module.__dict__.get("_compiled_call_impl") or None


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    module.__dict__["_compiled_call_impl"] = call


def has_compiled_forward(module: nn.Module) -> bool:
    """Is this the result of ``torch.compile(module)``, or was its ``forward`` compiled?"""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is not None and isinstance(module, frames.OptimizedModule):
        return True
    return hasattr(module.__dict__.get("forward"), "_torchdynamo_orig_callable")


def is_compiled(module: nn.Module) -> bool:
    """Did the user compile this module, or its ``forward``?"""
    fields = module.__dict__
    return bool(fields.get("_compiled_call_impl")) or (
        "forward" in fields and has_compiled_forward(module)
    )


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Return ``root.modules()``, several times as fast, but with repeats and in another order."""
    found = [root]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def compiled_below(parent: nn.Module) -> list[nn.Module]:
    """Return the outermost modules below ``parent`` that the user has compiled."""
    # Every forward waits for this walk, and ``children()`` would triple its cost.
    found, waiting = [], list(parent._modules.values())
    for module in waiting:
        if module is None:
            continue
        if is_compiled(module):
            found.append(module)
        else:
            waiting += module._modules.values()
    return found


def has_own_loader(module: nn.Module) -> bool:
    """Does the module's class override how it takes its part of a state dict?"""
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: Any) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # Streams of one priority share hardware queues, and ours must not queue behind the program's.
    options.is_high_priority_stream = True
    return dist.ProcessGroupNCCL(store, rank, size, options)


def all_gather(backend: Any, whole: Tensor, part: Tensor) -> dist.Work:
    start = getattr(backend, "all_gather_single", None) or backend._allgather_base
    return start(whole, part)


def all_to_all(backend: Any, received: Tensor, sent: Tensor) -> dist.Work:
    start = getattr(backend, "all_to_all_single", None) or backend.alltoall_base
    return start(received, sent, [], [])


def reduce_scatter(backend: Any, part: Tensor, whole: Tensor) -> dist.Work:
    start = getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base
    return start(part, whole)


def check_version(tensor: Tensor, expected: int, name: str | None = None) -> None:
    """Raise autograd's error for an edited saved tensor: under hooks it skips its own check."""
    if (now := version(tensor)) != expected:
        what = name or f"a tensor of shape {None if tensor.is_nested else list(tensor.shape)}"
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: {what} is at version {now}; expected version {expected} instead. "
            "Edit a copy of it, or edit it or call optimizer.step() only after backward."
        )
