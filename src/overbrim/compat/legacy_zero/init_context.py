"""``ZeroInitContext``. Construction is recorded, so only one parameter is ever whole."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from overbrim import lazy
from overbrim.compat.built_modules import BuiltModules
from overbrim.compat.devices import DeviceLike, get_current_device, means_device_tier, resolve
from overbrim.compat.legacy_zero.strategies import BaseShardStrategy
from overbrim.compat.legacy_zero.tensors import ShardedParamV2, ShardedTensor, data_of, placeholder
from overbrim.platform.torch_private import internals


class ZeroInitContext:
    """Give each parameter that is built inside a ``col_attr``, on ``target_device``.

    ``convert_fp16`` casts floating-point parameters and buffers. With ``shard_param``,
    ``shard_strategy`` shards each parameter over ``dp_process_group`` as soon as it is computed.
    Only modules built on the entering thread count.

        with ZeroInitContext(True, get_current_device(), TensorShardStrategy(), True):
            model = Net()
    """

    def __init__(
        self,
        convert_fp16: bool,
        target_device: DeviceLike,
        shard_strategy: BaseShardStrategy,
        shard_param: bool = False,
        *,
        dp_process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.convert_fp16, self.target_device = convert_fp16, target_device
        self.shard_strategy, self.shard_param = shard_strategy, shard_param
        self.dp_process_group = dp_process_group

    def __enter__(self) -> Self:
        self._built = BuiltModules(lambda module, name, tensor: self._add_col_attr(tensor))
        with ExitStack() as stack:
            stack.enter_context(lazy.lazy_init())
            stack.enter_context(self._built.collecting())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stack.close()
        if error_type is None:
            self.convert(self._built.as_one_module())

    def convert(self, model: nn.Module) -> None:
        lazy.materialize_rest(model)
        for buffer in model.buffers():
            buffer.data = buffer.to(get_current_device(), self._dtype_of(buffer))
        for param in model.parameters():
            self._add_col_attr(param)
        data_of(model.parameters())  # Asking for them computes them.

    def _add_col_attr(self, param: Tensor) -> None:
        # Deferred, since the constructor, or a parent's, may still initialize it.
        if isinstance(param, nn.Parameter) and not hasattr(param, "col_attr"):
            ShardedParamV2(param, self.dp_process_group).defer(partial(self._materialize, param))

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        return torch.float16 if self.convert_fp16 and tensor.is_floating_point() else tensor.dtype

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
