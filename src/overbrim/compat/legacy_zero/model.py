"""``ZeroInitContext`` shards a model's weights, and ``ShardedModelV2`` averages its gradients.

The engine's ``GradReducer`` reduces into chunks, and leaves a ``ShardedGrad`` of the whole shape.
Op hooks expect ``.grad`` to be a real flat shard, which they move to ``fp32_grad`` themselves.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from overbrim import lazy
from overbrim.compat.devices import DeviceLike, get_current_device, means_device_tier, resolve
from overbrim.compat.distributed.groups import UserGroup
from overbrim.compat.init_context import InitContext
from overbrim.compat.legacy_zero.op_hooks import (
    OPHOOKS,
    register_ophooks_recursively,
    stash_gradient,
)
from overbrim.compat.legacy_zero.strategies import BaseShardStrategy, reduce_scatter_mean
from overbrim.compat.legacy_zero.tensors import (
    MemStatsCollector,
    ShardedParamV2,
    ShardedTensor,
    col_attr,
    colo_model_data_tensor_move_inline,
    data_of,
    placeholder,
)
from overbrim.compat.options import later_keywords, refuse_unless_neutral
from overbrim.compat.utils import get_current_device as device_tier
from overbrim.compat.wrappers import ModelWrapper, cast_floats
from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform.torch_private import internals


class ZeroInitContext(InitContext):
    """Give each parameter that is built inside a ``col_attr``, on ``target_device``.

    ``convert_fp16`` casts floating-point parameters and buffers, to bfloat16 with ``bf16``. With
    ``shard_param``, ``shard_strategy`` shards each parameter over ``dp_process_group`` as soon as
    it is computed. Construction is recorded, so only one parameter is ever whole. Only modules
    built on the entering thread count.

        with ZeroInitContext(True, get_current_device(), TensorShardStrategy(), True):
            model = Net()
    """

    @later_keywords(neutral={"seed": 2**10 - 1, "default_dtype": None, "model_numel_tensor": None})
    def __init__(
        self,
        convert_fp16: bool = True,
        target_device: DeviceLike | None = None,
        shard_strategy: BaseShardStrategy | None = None,
        shard_param: bool = False,
        *,
        dp_process_group: dist.ProcessGroup | None = None,
        bf16: bool = False,
    ) -> None:
        if target_device is None or not isinstance(shard_strategy, BaseShardStrategy):
            raise InvalidInput("Give ZeroInitContext target_device= and shard_strategy=, by name.")
        self._half = torch.bfloat16 if bf16 else torch.float16
        self.convert_fp16, self.target_device = convert_fp16, target_device
        self.shard_strategy, self.shard_param = shard_strategy, shard_param
        self.dp_process_group = dp_process_group

    def _construction(self) -> AbstractContextManager[object]:
        return lazy.lazy_init()

    def convert(self, model: nn.Module) -> None:
        lazy.materialize_rest(model)
        for buffer in model.buffers():
            buffer.data = buffer.to(get_current_device(), self._dtype_of(buffer))
        for name, param in model.named_parameters():
            self._on_tensor(model, name, param)
        data_of(model.parameters())  # Asking for them computes them.

    def _on_tensor(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        """Give a parameter a deferred ``col_attr``: a constructor may still initialize it."""
        if isinstance(tensor, nn.Parameter) and not hasattr(tensor, "col_attr"):
            ShardedParamV2(tensor, self.dp_process_group).defer(partial(self._materialize, tensor))

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self._half if self.convert_fp16 and tensor.is_floating_point() else tensor.dtype

    def _materialize(self, param: nn.Parameter) -> ShardedTensor:
        with internals.plain_torch(dispatch_subclasses=True):
            whole = lazy.compute(param).to(resolve(self.target_device), self._dtype_of(param))
            data = ShardedTensor(whole, self.dp_process_group)
            data.in_device_tier = means_device_tier(self.target_device)
            if self.shard_param:
                self.shard_strategy.shard([data], self.dp_process_group)
                whole = placeholder(data.dtype, data.device)
            param.data = whole
        return data


def set_gradient(param: Tensor, shard: Tensor) -> None:
    """torch checks a gradient's shape and dtype only as it is assigned."""
    param.grad = grad = param.new_empty(()).expand(param.shape)
    grad.data = shard


# Gradients are always summed in fp32, and the dtype is the one that the parameters have.
_MODEL_HINTS = (
    *("reduce_scatter_bucket_size_mb", "fp32_reduce_scatter", "gradient_predivide_factor"),
    *("reuse_fp16_shard", "bf16"),
)


class ShardedModelV2(ModelWrapper):
    """Train ``module`` through the class that ``OPHOOKS`` holds as ``ZeroHook``.

    The hook gets ``shard_strategy``, a ``MemStatsCollector`` if ``use_memory_tracer``, and
    ``process_group``. ``offload_config={"device": "cpu"}`` keeps shards and gradients on the host;
    any other setting raises ``Unsupported``, as does a plain ``loss.backward()``. A
    ``tensor_placement_policy`` other than "cuda" keeps them on the host too.

    Autograd's thread reduces gradients while the training thread waits in ``backward``; no side
    stream is used. Between calls, ``fp16_grad`` and ``fp32_grad`` are None and ``bwd_count`` is 0.

        model = ShardedModelV2(module, TensorShardStrategy())
        model.backward(model(batch).sum())
    """

    @later_keywords(*_MODEL_HINTS, neutral={"reduce_scatter_process_group": None})
    def __init__(
        self,
        module: nn.Module,
        shard_strategy: BaseShardStrategy,
        process_group: dist.ProcessGroup | None = None,
        offload_config: Mapping[str, Any] | None = None,
        use_memory_tracer: bool = False,
        *,
        tensor_placement_policy: str = "cuda",
    ) -> None:
        super().__init__(module)
        if tensor_placement_policy not in ("cuda", "cpu", "auto"):
            raise InvalidInput(
                f"tensor_placement_policy is cuda, cpu or auto, not {tensor_placement_policy!r}."
            )
        refuse_unless_neutral("offload_config", offload_config or {}, {"device": "cpu"})
        self.shard_strategy, self.process_group = shard_strategy, process_group
        self.cpu_offload = bool(offload_config) or tensor_placement_policy != "cuda"
        self.group = UserGroup(process_group)
        # Whatever was built outside ZeroInitContext is sharded now.
        ZeroInitContext(
            False, device_tier(), shard_strategy, True, dp_process_group=process_group
        ).convert(module)
        self._params = list(module.parameters())
        dtypes = (data.dtype for data in data_of(self._params))
        self._dtype = next((dtype for dtype in dtypes if dtype.is_floating_point), None)
        self._memstats_collector = MemStatsCollector() if use_memory_tracer else None
        self._traced = self._in_backward = False
        hook = OPHOOKS.get_module("ZeroHook")
        self._ophook_list = [hook(shard_strategy, self._memstats_collector, process_group)]
        register_ophooks_recursively(module, self._ophook_list)
        self._hooked: set[int] = set()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._hook_gradients()
        if self._memstats_collector is not None and not self._traced:
            self._memstats_collector.start_collection()
        for hook in self._ophook_list:
            hook.pre_iter()
        if self._dtype is not None:
            args, kwargs = cast_floats((args, kwargs), self._dtype)
        output = self.module(*args, **kwargs)
        self._offload()
        return output

    def _hook_gradients(self) -> None:
        """At each forward, since a parameter may have been unfrozen."""
        for param in self._params:
            if param.requires_grad and id(param) not in self._hooked:
                self._hooked.add(id(param))
                hook = partial(_reduce_gradient, weakref.ref(self))
                param.register_post_accumulate_grad_hook(hook)

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Leave in each ``.grad`` this rank's shard of the mean, in fp32."""
        self._hook_gradients()
        self._in_backward = True
        try:
            loss.backward(**options)
        finally:
            self._in_backward = False
            for param in self._params:
                self._finish(param)
        self._offload()
        for hook in self._ophook_list:
            hook.post_iter()
        if self._memstats_collector is not None and not self._traced:
            self._traced = True
            self._memstats_collector.finish_collection()

    def _finish(self, param: nn.Parameter) -> None:
        state = col_attr(param)
        stash_gradient(param)  # Its module had no part in this backward.
        total, latest = state.fp32_grad, state.fp16_grad
        if latest is not None:
            total = latest if total is None else total.to(latest) + latest
        if total is not None:
            set_gradient(param, total)
        state.fp16_grad, state.fp32_grad, state.bwd_count = None, None, 0

    def _offload(self) -> None:
        for param in self._params if self.cpu_offload else ():
            if col_attr(param).param_is_sharded:
                colo_model_data_tensor_move_inline(col_attr(param).sharded_data_tensor, "cpu")

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        sharded = [param for param in self._params if col_attr(param).param_is_sharded]
        self.shard_strategy.gather(data_of(sharded), self.process_group)
        try:
            for param, data in zip(self._params, data_of(self._params), strict=True):
                param.data = data.payload
            yield
        finally:
            self.shard_strategy.shard(data_of(sharded), self.process_group)
            for param in sharded:
                col_attr(param).remove_torch_payload()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the whole working weights, on every rank. Collective."""
        with self._gathered():
            return super().state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Load whole weights on every rank, and shard them again. Collective."""
        refuse_unless_neutral("load_state_dict", {"assign": assign}, {"assign": False})
        with self._gathered():
            return super().load_state_dict(state_dict, strict)


def _reduce_gradient(wrapper: weakref.ref[ShardedModelV2], param: Tensor) -> None:
    """It adds, since reentrant checkpoints accumulate a gradient several times in a backward."""
    if (model := wrapper()) is None or param.grad is None:
        return
    whole, param.grad, state = param.grad, None, col_attr(param)
    if not model._in_backward:
        raise Unsupported("A ShardedModelV2 needs model.backward(loss), not loss.backward().")
    shard = reduce_scatter_mean(whole.to_dense(), model.group)
    shard = shard.to("cpu" if model.cpu_offload else get_current_device())
    state.fp16_grad = shard if state.fp16_grad is None else state.fp16_grad + shard
