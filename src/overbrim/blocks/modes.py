"""Keep, recompute or offload each of a model's repeated blocks, as a policy chooses."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks import offloaded_tensors
from overbrim.blocks.forward_wrapper import ForwardWrapper, Handler, outermost_attribute
from overbrim.blocks.huggingface import CHECKPOINT, checkpoints_itself, offload_checkpoint
from overbrim.blocks.recompute.call import RecomputedCall
from overbrim.blocks.recompute.call_arguments import CallArguments
from overbrim.blocks.recompute.first_pass import is_checkpointed
from overbrim.blocks.recompute.module_state import ModuleState
from overbrim.blocks.recompute.user_hooks import UserHooks, without_hooks
from overbrim.blocks.search import find_places
from overbrim.planner.activation_profile import Mode
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals, recomputation


@dataclass(frozen=True)
class BlockCall:
    """What one forward of a block held."""

    # The mode that was applied. A block that cannot be recomputed has all its saved tensors
    # offloaded, and one that checkpoints inside itself is kept unless offloading was asked for.
    mode: Mode
    input_bytes: int  # of the inputs that need a gradient
    saved_bytes: int | None  # without weights and inputs; None if it was kept


def _input_bytes(values: Any) -> int:
    total = 0
    for value in values:
        if isinstance(value, Tensor):
            if value.requires_grad and not isinstance(value, nn.Parameter):
                total += value.numel() * value.itemsize
        elif isinstance(value, list | tuple | dict):
            total += _input_bytes(value.values() if isinstance(value, dict) else value)
    return total


def _run(
    mode: Mode,
    module: nn.Module,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, Mode, int | None]:
    """Run a block that is not to be kept. Return its result, its mode and its saved bytes."""
    arguments = CallArguments(args, kwargs)
    state = ModuleState([module, *arguments.modules, *arguments.generators], with_variables=True)
    call = RecomputedCall(type(module).__name__, arguments, state)
    # Around ``forward``, the block's own hooks are outside.
    hooked = state.modules if outermost_attribute(module) != "forward" else state.modules[1:]
    hooks, again = UserHooks(hooked, call.first), without_hooks(function, hooked)
    own, offload = arguments.owned_indices(), mode is Mode.OFFLOAD
    with hooks.probed(compiled=call.compiled):
        result = call.run(function, args, kwargs, again=again, own=own, offload=offload)
    if call.first.checkpoints_inside and not offload:
        return result, Mode.KEEP, None
    saved_bytes = call.saved_bytes()
    if call.first.checkpoints_inside or hooks.interfered or not call.can_recompute():
        call.move_to_host()
        return result, Mode.OFFLOAD, saved_bytes
    call.drop()
    return result, mode, saved_bytes


@internal
class _ModelHook:
    """A forward hook that does nothing in compiled code, or in a copy of the model."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, model: nn.Module, *values: Any) -> None:
        if not torch.compiler.is_compiling() and self._action is not None:
            self._action(*values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelHook, ()


def _fetch_when_backward_starts(args: Any, output: Any) -> None:
    """Prefetch the last block's inputs. Each block prefetches for the one before it."""
    waiting = [ref for ref in offloaded_tensors.newest() if ref() is not None]

    def fetch(grad: Tensor) -> None:
        while waiting:
            if (group := waiting.pop()()) is not None:
                group.prefetch()

    for value in internals.tree_leaves(output) if waiting else ():
        if isinstance(value, Tensor) and value.grad_fn is not None:
            with internals.no_subclasses():  # Or lazy logits would make their whole gradient.
                value.register_hook(fetch)


class Blocks:
    """Wraps a model's repeated blocks, and applies the mode that ``choose(index)`` returns.

    ``observe(index, call)`` is told what each forward held. ``forced`` is the mode that the user
    named, if any. Only that may break the graph of a model compiled as a whole, or offload the
    inputs of layers that Transformers checkpoints.

    The model keeps this object alive, and is referred to weakly. Only the thread that runs forward
    calls ``choose`` and ``observe``. Between forwards, a block has at most one open wrapper for its
    forward, and one for Transformers' checkpoint function.
    """

    def __init__(
        self,
        model: nn.Module,
        choose: Callable[[int], Mode],
        observe: Callable[[int, BlockCall], None],
        *,
        forced: Mode | None = None,
    ) -> None:
        self._choose, self._observe, self._forced = choose, observe, forced
        self._places = [(weakref.ref(parent), name) for parent, name, _ in find_places(model)]
        # One that is dead was overwritten; one that is alive may be inside another's wrapper.
        self._wrappers = weakref.WeakSet[ForwardWrapper]()
        self._in_use = weakref.WeakValueDictionary[Any, ForwardWrapper]()
        self._hooks = []
        if self._places:
            self._hooks = [
                model.register_forward_pre_hook(_ModelHook(lambda args: self._wrap_blocks())),
                model.register_forward_hook(_ModelHook(_fetch_when_backward_starts)),
            ]
        self._wrap_blocks(compiled_too=False)

    def _by_index(self) -> dict[int, nn.Module]:
        found = {}
        for index, (ref, name) in enumerate(self._places):
            parent = ref()
            if parent is not None and (module := recomputation.child(parent, name)) is not None:
                found[index] = module
        return found

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._by_index().values())

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for wrapper in list(self._wrappers):
            wrapper.remove()

    def _wrap_blocks(self, *, compiled_too: bool = True) -> None:
        """Wrap anew where needed: between forwards, blocks may be compiled or replaced."""
        for index, module in self._by_index().items():
            attribute = outermost_attribute(module)
            # The engine must wrap compiled code first, so that the second pass gets weights too.
            if compiled_too or attribute != recomputation.COMPILED_CALL:
                self._wrap(index, module, attribute, functools.partial(self._call, index))
            if (
                self._forced is Mode.OFFLOAD
                and attribute == "forward"
                and CHECKPOINT in vars(module)
            ):
                self._wrap((index, CHECKPOINT), module, CHECKPOINT, offload_checkpoint)

    def _wrap(self, key: Any, module: nn.Module, attribute: str, handler: Handler) -> None:
        if (old := self._in_use.get(key)) is not None:
            if old.module() is module and old.attribute == attribute:
                return
            old.close()
        breaks_graph = attribute == "forward" and self._forced in (Mode.RECOMPUTE, Mode.OFFLOAD)
        self._in_use[key] = wrapper = ForwardWrapper(
            module, attribute, handler, breaks_graph=breaks_graph
        )
        self._wrappers.add(wrapper)

    def _call(
        self,
        index: int,
        module: nn.Module,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if (
            not torch.is_grad_enabled()
            or checkpoints_itself(module)
            or is_checkpointed()
            or not internals.saved_tensor_hooks_allowed()
        ):
            return function(*args, **kwargs)
        mode, input_bytes = self._choose(index), _input_bytes((args, kwargs))
        if mode is Mode.KEEP:
            result, saved_bytes = function(*args, **kwargs), None
        else:
            result, mode, saved_bytes = _run(mode, module, function, args, kwargs)
        self._observe(index, BlockCall(mode, input_bytes, saved_bytes))
        return result
