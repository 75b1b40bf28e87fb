"""Op hooks on Overbrim's module hooks: their base, their registry, and ``ZeroHook``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from overbrim.compat.legacy_zero.strategies import BaseShardStrategy
from overbrim.compat.legacy_zero.tensors import (
    MemStatsCollector,
    ShardedTensor,
    col_attr,
    colo_model_data_tensor_move_inline,
    data_of,
)
from overbrim.compat.options import later_keywords
from overbrim.compat.utils import get_current_device
from overbrim.engine import saving_weights
from overbrim.errors import InvalidInput, OverbrimError
from overbrim.hooks import Handle, ModuleCall, on_modules
from overbrim.platform.torch_private import internals


class BaseOpHook:
    """Subclass it to run code around each module call, in forward and in backward.

    The forward hooks get ``(module, input)`` and ``(module, input, output)``. The backward hooks
    run on autograd's thread, with detached tensors. ``ShardedModelV2`` calls ``pre_iter`` before a
    forward, and ``post_iter`` after a backward.

        class Tracer(BaseOpHook):
            def pre_fwd_exec(self, module, *args):
                print(type(module).__name__)
    """

    def pre_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        pass

    def post_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        pass

    def pre_bwd_exec(self, module: nn.Module, input: Any, output: Any) -> None:
        pass

    def post_bwd_exec(self, module: nn.Module, input: Any) -> None:
        pass

    def pre_iter(self) -> None:
        pass

    def post_iter(self) -> None:
        pass


class _OpHookRunner:
    """Calls op hooks from module hooks.

    Forward runs on the training thread and backward on autograd's, never at once. ``_in_backward``
    holds each module's calls whose backward has begun and not ended.
    """

    def __init__(self, op_hooks: Iterable[BaseOpHook]) -> None:
        self._hooks = list(op_hooks)
        # Not inherited, since a subclass may look at what its parent does not.
        ignoring = (vars(type(hook)).get("ignores_activations") for hook in self._hooks)
        self._keeps_activations = not all(ignoring)
        self._in_backward: defaultdict[int, list[ModuleCall]] = defaultdict(list)

    def before_forward(self, call: ModuleCall) -> None:
        # A checkpoint may run a module's forward in the middle of its own backward. That
        # backward pauses, or the forward's end would shard what it still needs.
        for paused in self._running(call.module):
            self._post_backward(paused)
        for hook in self._hooks:
            hook.pre_fwd_exec(call.module, call.args)
        own = (p for p in call.module.parameters(recurse=False) if hasattr(p, "col_attr"))
        call.notes["scope"] = scope = ExitStack()
        scope.enter_context(_payloads_by_reference(data_of(own)))

    def after_forward(self, call: ModuleCall) -> None:
        call.notes.pop("scope").close()
        for hook in self._hooks:
            hook.post_fwd_exec(call.module, call.args, call.output)
        # Detached: the graph holds this call, and must not come to hold itself.
        activations = (call.args, call.output) if self._keeps_activations else (None, None)
        with internals.plain_torch():
            call.notes["activations"] = internals.tree_map_only(Tensor, Tensor.detach, activations)
        for paused in self._running(call.module):
            self._pre_backward(paused)

    def _running(self, module: nn.Module) -> list[ModuleCall]:
        if internals.backward_id() < 0:
            self._in_backward.clear()  # Whatever is left is from a backward that failed.
        return self._in_backward.get(id(module), [])

    def before_backward(self, call: ModuleCall) -> None:
        self._in_backward[id(call.module)].append(call)
        self._pre_backward(call)

    def after_backward(self, call: ModuleCall) -> None:
        self._in_backward[id(call.module)].remove(call)
        self._post_backward(call)

    def _pre_backward(self, call: ModuleCall) -> None:
        for hook in self._hooks:
            hook.pre_bwd_exec(call.module, *call.notes["activations"])

    def _post_backward(self, call: ModuleCall) -> None:
        for hook in self._hooks:
            hook.post_bwd_exec(call.module, call.notes["activations"][0])


@later_keywords("name", neutral={"filter_fn": None}, ophook_list="hooks")
def register_ophooks_recursively(module: nn.Module, hooks: Iterable[BaseOpHook]) -> Handle:
    """Run ``hooks`` around every module in ``module`` that owns parameters itself, leaf or not.

    The result's ``remove()`` detaches them.

        register_ophooks_recursively(model, [Tracer()])
    """
    owners = [each for each in module.modules() if list(each.parameters(recurse=False))]
    runner = _OpHookRunner(hooks)
    return on_modules(
        owners,
        before_forward=runner.before_forward,
        after_forward=runner.after_forward,
        before_backward=runner.before_backward,
        after_backward=runner.after_backward,
    )


class _SavedPayload:
    def __init__(self, owner: ShardedTensor, view: Tensor) -> None:
        self._owner, self._shape, self._stride = owner, view.shape, view.stride()
        self._offset = view.storage_offset() - owner.payload.storage_offset()

    def restore(self) -> Tensor:
        if self._owner.is_sharded:
            raise OverbrimError(
                f"Backward needs a weight of shape {list(self._owner.origin_shape)} that is "
                "sharded. An op hook must gather a module's parameters in pre_bwd_exec."
            )
        whole = self._owner.payload.contiguous()
        return whole.as_strided(self._shape, self._stride, whole.storage_offset() + self._offset)


def _is_view_of(tensor: Tensor, owner: ShardedTensor) -> bool:
    """A strategy may put several payloads in one storage."""
    whole = owner.payload
    if owner.is_sharded or internals.storage_id_of(tensor) != internals.storage_id_of(whole):
        return False
    inside = 0 <= tensor.storage_offset() - whole.storage_offset() < whole.numel()
    plain = whole.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return bool(inside) and plain and tensor.dtype == whole.dtype


@contextmanager
def _payloads_by_reference(gathered: list[ShardedTensor]) -> Iterator[None]:
    """Inside the block, on this thread, autograd keeps none of these payloads alive.

    Autograd saves a reference instead, so that sharding a payload really frees its memory.
    Shrinking the storage would free it too, but a payload that the program still held would then
    crash the process when read.

    The engine's saved-tensor hooks know only weights in chunks, and fetch them on their own. Here
    the program's op hook must gather. So these hooks lie on top of the engine's and take only
    payloads: the version check, and the program's own saved-tensor hooks, are left to the engine's.
    """
    if not (gathered and torch.is_grad_enabled() and internals.saved_tensor_hooks_allowed()):
        yield
        return
    with saving_weights(True):
        engine_hooks = internals.saved_tensor_hooks()
        assert engine_hooks is not None
        pack_other, unpack_other = engine_hooks

        def pack(tensor: Tensor) -> tuple[_SavedPayload | None, Any]:
            for owner in gathered:
                if _is_view_of(tensor, owner):
                    return _SavedPayload(owner, tensor), None
            return None, pack_other(tensor)

        def unpack(packed: tuple[_SavedPayload | None, Any]) -> Tensor:
            payload, other = packed
            return unpack_other(other) if payload is None else payload.restore()

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


_Class = TypeVar("_Class", bound=type)


class _Registry:
    """Classes by name. A later class replaces an earlier one; an unknown name raises.

    Example::

        @OPHOOKS.register_module
        class ZeroHook(BaseOpHook): ...
    """

    def __init__(self) -> None:
        self._classes: dict[str, type] = {}

    def register_module(self, module_class: _Class) -> _Class:
        self._classes[module_class.__name__] = module_class
        return module_class

    def get_module(self, module_name: str) -> type:
        if not self.has(module_name):
            raise InvalidInput(f"No op hook is registered as {module_name!r}.")
        return self._classes[module_name]

    def has(self, module_name: str) -> bool:
        return module_name in self._classes


OPHOOKS = _Registry()


def stash_gradient(param: Tensor) -> None:
    """Autograd cannot add a whole gradient to the shard that earlier passes left."""
    if param.grad is not None:
        col_attr(param).fp32_grad, param.grad = param.grad, None


@OPHOOKS.register_module
class ZeroHook(BaseOpHook):
    """Gather a module's own parameters for its forward and its backward, and shard them after.

    ``memstarts_collector`` (ColossalAI's spelling), if any, is sampled after each gather. A
    parameter without a ``col_attr`` raises ``InvalidInput``.

        register_ophooks_recursively(module, [ZeroHook(TensorShardStrategy(), None)])
    """

    ignores_activations = True

    @later_keywords(neutral={"stateful_tensor_mgr": None})
    def __init__(
        self,
        shard_strategy: BaseShardStrategy,
        memstarts_collector: MemStatsCollector | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.shard_strategy, self.process_group = shard_strategy, process_group
        self.computing_device = get_current_device()
        self._memstarts_collector = memstarts_collector

    def pre_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        self._gather(module)

    def post_fwd_exec(self, module: nn.Module, *args: Any) -> None:
        self._shard(module)

    def pre_bwd_exec(self, module: nn.Module, input: Any, output: Any) -> None:
        for param in module.parameters(recurse=False):
            if col_attr(param).bwd_count == 0:
                stash_gradient(param)
            col_attr(param).bwd_count += 1
        self._gather(module)

    def post_bwd_exec(self, module: nn.Module, input: Any) -> None:
        self._shard(module)

    def _gather(self, module: nn.Module) -> None:
        params = list(module.parameters(recurse=False))
        tensors = data_of(params)
        for tensor in tensors:  # Before the gather, when there is less to move.
            colo_model_data_tensor_move_inline(tensor, self.computing_device)
        self.shard_strategy.gather(tensors, self.process_group)
        for param, tensor in zip(params, tensors, strict=True):
            param.data = tensor.payload
        if self._memstarts_collector is not None:
            self._memstarts_collector.sample_memstats()

    def _shard(self, module: nn.Module) -> None:
        params = list(module.parameters(recurse=False))
        self.shard_strategy.shard(data_of(params), self.process_group)
        for param in params:
            col_attr(param).remove_torch_payload()
