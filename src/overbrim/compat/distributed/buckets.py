"""Average whole gradients in buckets, whose all-reduces overlap with backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from overbrim.compat.distributed.user_group import UserGroup


@dataclass(eq=False)
class _Bucket:
    params: list[Tensor] = field(default_factory=list)
    nbytes: int = 0
    ready: set[int] = field(default_factory=set)
    flat_grads: Tensor | None = None
    work: dist.Work | None = None
    outdated: bool = False  # A gradient grew after its launch, as under reentrant checkpoints.


def _make_buckets(params: Sequence[Tensor], bucket_bytes: float) -> list[_Bucket]:
    buckets: list[_Bucket] = []
    filling: dict[object, _Bucket] = {}
    for param in reversed(params):
        bucket = filling.get(kind := (param.dtype, param.device))
        if bucket is None or bucket.nbytes + param.nbytes > bucket_bytes:
            buckets.append(bucket := _Bucket())
            filling[kind] = bucket
        bucket.params.append(param)
        bucket.nbytes += param.nbytes
    return buckets


class BucketedAllReduce:
    """One backward's buckets. All ranks launch them in one order, whatever each rank used.

    All of ``.grad`` is averaged: what earlier passes left there is equal on all ranks already.

    Autograd's thread launches a bucket once its gradients are ready. The thread that called
    backward launches the rest afterwards, and its stream waits for them all. After that no bucket
    holds memory.
    """

    def __init__(self, params: Sequence[Tensor], group: UserGroup, bucket_bytes: float) -> None:
        self._params, self._group = params, group
        self._buckets = _make_buckets(params, bucket_bytes)
        self._bucket_of = {id(p): bucket for bucket in self._buckets for p in bucket.params}
        self._launched = 0

    @contextmanager
    def backward(self) -> Iterator[None]:
        if self._group.size == 1 or not self._params:
            yield
            return
        hooks = [
            param.register_post_accumulate_grad_hook(self._on_grad_ready) for param in self._params
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        self._finish()

    def _on_grad_ready(self, param: Tensor) -> None:
        bucket = self._bucket_of[id(param)]
        bucket.ready.add(id(param))
        bucket.outdated |= bucket.work is not None
        for waiting in self._buckets[self._launched :]:
            if len(waiting.ready) < len(waiting.params):
                break
            self._launch(waiting)
            self._launched += 1

    @torch.no_grad()
    def _launch(self, bucket: _Bucket) -> None:
        grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in bucket.params)
        flat_grads = torch.cat([grad.to_dense().reshape(-1) for grad in grads])
        # Divided first, since a sum of fp16 gradients may overflow.
        bucket.flat_grads = flat_grads.div_(self._group.size).to(
            self._group.collective_device(flat_grads)
        )
        bucket.work = dist.all_reduce(
            bucket.flat_grads, group=self._group.process_group, async_op=True
        )

    @torch.no_grad()
    def _finish(self) -> None:
        for bucket in self._buckets[self._launched :]:
            self._launch(bucket)
        mine = [p.grad is not None for p in self._params] + [b.outdated for b in self._buckets]
        self._group.all_reduce(counts := torch.tensor(mine, dtype=torch.int32, device="cpu"))
        flags = counts.tolist()
        used = {id(param) for param, count in zip(self._params, flags, strict=False) if count}
        for bucket, outdated in zip(self._buckets, flags[len(self._params) :], strict=True):
            assert bucket.work is not None
            bucket.work.wait()
            if outdated:
                self._launch(bucket)
                bucket.work.wait()
            assert bucket.flat_grads is not None
            means = bucket.flat_grads.split([param.numel() for param in bucket.params])
            for param, mean in zip(bucket.params, means, strict=True):
                if id(param) in used:
                    if param.grad is None or param.grad.layout != torch.strided:
                        param.grad = torch.empty_like(param)
                    param.grad.copy_(mean.view(param.shape))
            bucket.flat_grads = bucket.work = None
