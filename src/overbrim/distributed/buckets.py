"""Average whole gradients in buckets, which leave while backward is still running."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from overbrim.distributed.user_group import UserGroup


@dataclass(eq=False)
class _Bucket:
    params: list[Tensor] = field(default_factory=list)
    nbytes: int = 0
    arrived: set[int] = field(default_factory=set)
    values: Tensor | None = None
    work: dist.Work | None = None
    outdated: bool = False  # A gradient grew after it left, as under reentrant checkpoints.


def _fill(params: Sequence[Tensor], bucket_bytes: float) -> list[_Bucket]:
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


class Averager:
    """One backward's buckets. They leave in one order on all ranks, whatever each rank used.

    All of ``.grad`` is averaged: what earlier passes left there is equal on all ranks already.
    """

    def __init__(self, params: Sequence[Tensor], peers: UserGroup, bucket_bytes: float) -> None:
        self._params, self._peers = params, peers
        self._buckets = _fill(params, bucket_bytes)
        self._bucket_of = {id(p): bucket for bucket in self._buckets for p in bucket.params}
        self._sent = 0

    @contextmanager
    def backward(self) -> Iterator[None]:
        if self._peers.size == 1 or not self._params:
            yield
            return
        hooks = [param.register_post_accumulate_grad_hook(self._arrive) for param in self._params]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        self._finish()

    def _arrive(self, param: Tensor) -> None:
        bucket = self._bucket_of[id(param)]
        bucket.arrived.add(id(param))
        bucket.outdated |= bucket.work is not None
        for waiting in self._buckets[self._sent :]:
            if len(waiting.arrived) < len(waiting.params):
                break
            self._send(waiting)
            self._sent += 1

    @torch.no_grad()
    def _send(self, bucket: _Bucket) -> None:
        grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in bucket.params)
        values = torch.cat([grad.to_dense().reshape(-1) for grad in grads])
        # Divided first, since a sum of fp16 gradients may overflow.
        bucket.values = values.div_(self._peers.size).to(self._peers.carrier(values))
        bucket.work = dist.all_reduce(bucket.values, group=self._peers.group, async_op=True)

    @torch.no_grad()
    def _finish(self) -> None:
        for bucket in self._buckets[self._sent :]:
            self._send(bucket)
        mine = [p.grad is not None for p in self._params] + [b.outdated for b in self._buckets]
        flags = self._peers.total(torch.tensor(mine, dtype=torch.int32, device="cpu")).tolist()
        used = {id(param) for param, count in zip(self._params, flags, strict=False) if count}
        for bucket, outdated in zip(self._buckets, flags[len(self._params) :], strict=True):
            assert bucket.work is not None
            bucket.work.wait()
            if outdated:
                self._send(bucket)
                bucket.work.wait()
            assert bucket.values is not None
            means = bucket.values.split([param.numel() for param in bucket.params])
            for param, mean in zip(bucket.params, means, strict=True):
                if id(param) in used:
                    if param.grad is None or param.grad.layout != torch.strided:
                        param.grad = torch.empty_like(param)
                    param.grad.copy_(mean.view(param.shape))
            bucket.values = bucket.work = None
