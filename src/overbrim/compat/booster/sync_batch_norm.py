"""``SyncBatchNorm`` for CPU ranks too, where torch's own refuses to run."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from overbrim.compat.distributed.groups import UserGroup


def synchronize_batch_norms(model: nn.Module) -> nn.Module:
    """Return the model, with each BatchNorm taking its statistics over the batches of all ranks."""
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for module in () if torch.cuda.is_available() else model.modules():
        if type(module) is nn.SyncBatchNorm:
            module.__class__ = _CpuSyncBatchNorm
    return model


class _SumOverRanks(torch.autograd.Function):
    """Every rank uses the sum, so each term's gradient is the sum of all ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: UserGroup) -> Tensor:
        ctx.group = group
        group.all_reduce(total := term.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grads[0], ctx.group), None


class _CpuSyncBatchNorm(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        group = UserGroup(self.process_group)
        values = input.to(torch.promote_types(input.dtype, torch.float32)).movedim(1, -1)
        rows = values.reshape(-1, self.num_features)
        group.all_reduce(count := torch.tensor([len(rows)], device="cpu"))
        mean = _SumOverRanks.apply(rows.sum(0), group) / count
        squares = _SumOverRanks.apply((rows - mean).square().sum(0), group)
        if self.track_running_stats:
            self._track(mean.detach(), squares.detach() / (count - 1))
        output = (values - mean) * (squares / count + self.eps).rsqrt()
        if self.weight is not None:
            output = output * self.weight
        if self.bias is not None:
            output = output + self.bias
        return output.movedim(-1, 1).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        batches = int(self.num_batches_tracked.add_(1))
        share = 1 / batches if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
        self.running_var.lerp_(variance.to(self.running_var.dtype), share)
