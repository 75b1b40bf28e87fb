"""``ColoDDP``: whole weights and real gradients on every rank."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.compat.distributed.buckets import BucketedAllReduce
from overbrim.compat.distributed.process_group import ProcessGroup
from overbrim.compat.distributed.user_group import UserGroup
from overbrim.compat.wrappers import ModelWrapper
from overbrim.errors import InvalidInput, Unsupported


def is_ignored(param: Tensor) -> bool:
    return getattr(param, "_ddp_to_ignore", False)


class ColoDDP(ModelWrapper):
    """Data parallel over ``process_group``, starting from its first rank's weights and buffers.

    Gradients are averaged in buckets of ``bucket_cap_mb``. ``rebuild_bucket`` changes nothing,
    since buckets hold memory only during a backward. With several ranks, a plain
    ``loss.backward()`` raises ``Unsupported``.

        model = ColoDDP(module, ProcessGroup())
        model.backward(model(batch).sum())
    """

    def __init__(
        self,
        module: nn.Module,
        process_group: ProcessGroup,
        bucket_cap_mb: float = 25,
        rebuild_bucket: bool = True,
    ) -> None:
        super().__init__(module)
        if not isinstance(process_group, ProcessGroup):
            raise InvalidInput("ColoDDP takes a colossalai.tensor.ProcessGroup as process_group.")
        self.process_group, self._bucket_bytes = process_group, bucket_cap_mb * 2**20
        self._group = UserGroup(process_group.dp_process_group())
        self._in_backward = False
        self._managed = [p for p in lazy.materialize(module).parameters() if not is_ignored(p)]
        with torch.no_grad():
            for tensor in (*self._managed, *module.buffers()):
                self._group.broadcast(first := tensor.clone(memory_format=torch.contiguous_format))
                if not torch.equal(first, tensor):
                    tensor.copy_(first)
        if self._group.size > 1:
            check = partial(_check_backward, weakref.ref(self))
            for param in (param for param in self._managed if param.requires_grad):
                param.register_post_accumulate_grad_hook(check)

    @staticmethod
    def set_params_to_ignore(params: Iterable[Tensor]) -> None:
        """Call it before wrapping. These keep their own values and ``.grad`` on each rank."""
        for param in params:
            vars(param)["_ddp_to_ignore"] = True

    def backward(self, loss: Tensor) -> None:
        """Leave in each ``.grad`` the mean over the ranks. Collective."""
        params = [param for param in self._managed if param.requires_grad]
        buckets = BucketedAllReduce(params, self._group, self._bucket_bytes)
        with patch.object(self, "_in_backward", True), buckets.backward():
            loss.backward()


def _check_backward(wrapper: weakref.ref[ColoDDP], param: Tensor) -> None:
    if (model := wrapper()) is not None and not model._in_backward:
        raise Unsupported(
            "loss.backward() would leave each rank of a ColoDDP its own gradients. Call "
            "model.backward(loss)."
        )
