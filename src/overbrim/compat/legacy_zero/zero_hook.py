"""``ZeroHook``, and the registry in which a program's own class may replace it."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from overbrim.compat.indexed_device import get_current_device
from overbrim.compat.legacy_zero.memstats import MemStatsCollector
from overbrim.compat.legacy_zero.op_hooks import BaseOpHook
from overbrim.compat.legacy_zero.strategies import BaseShardStrategy
from overbrim.compat.legacy_zero.tensors import (
    col_attr,
    colo_model_data_tensor_move_inline,
    data_of,
)
from overbrim.errors import InvalidInput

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

    def __init__(
        self,
        shard_strategy: BaseShardStrategy,
        memstarts_collector: MemStatsCollector | None,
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
