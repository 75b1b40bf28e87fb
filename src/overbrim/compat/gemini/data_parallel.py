"""``ColoDDP`` and ``BaseParamHookMgr``: whole weights and real gradients on every rank.

Gradients are averaged in buckets, whose all-reduces overlap with backward.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

from overbrim import hooks, lazy
from overbrim.compat.distributed.groups import ProcessGroup, UserGroup
from overbrim.compat.options import later_keywords
from overbrim.compat.wrappers import ModelWrapper
from overbrim.errors import InvalidInput, Unsupported
from overbrim.hooks.gradients import GradientHook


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
    @later_keywords(params_to_ignore="params")
    def set_params_to_ignore(params: Iterable[Tensor]) -> None:
        """Call it before wrapping. These keep their own values and ``.grad`` on each rank."""
        for param in params:
            vars(param)["_ddp_to_ignore"] = True

    def backward(self, loss: Tensor) -> None:
        """Leave in each ``.grad`` the mean over the ranks. Collective."""
        params = [param for param in self._managed if param.requires_grad]
        buckets = _BucketedAllReduce(params, self._group, self._bucket_bytes)
        with patch.object(self, "_in_backward", True), buckets.backward():
            loss.backward()


def _check_backward(wrapper: weakref.ref[ColoDDP], param: Tensor) -> None:
    if (model := wrapper()) is not None and not model._in_backward:
        raise Unsupported(
            "loss.backward() would leave each rank of a ColoDDP its own gradients. Call "
            "model.backward(loss)."
        )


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


class _BucketedAllReduce:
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
        with ExitStack() as handles:
            for param in self._params:
                handles.enter_context(param.register_post_accumulate_grad_hook(self._on_grad_ready))
            yield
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
        flat_grads = flat_grads.div_(self._group.size).to(self._group.collective_device(flat_grads))
        bucket.flat_grads = flat_grads
        bucket.work = dist.all_reduce(flat_grads, group=self._group.process_group, async_op=True)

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


class BaseParamHookMgr:
    """Gradient hooks on ``params``, which ``remove_hooks`` detaches together.

    Example::

        manager = BaseParamHookMgr(model.parameters())
        manager.register_backward_hooks(lambda param, grad: grad.clamp(-1, 1))
    """

    @later_keywords(param_list="params")
    def __init__(self, params: Iterable[nn.Parameter]) -> None:
        self._params = list(params)
        self._handles = ExitStack()

    @later_keywords(hook_call="fn")
    def register_backward_hooks(self, fn: GradientHook) -> None:
        """Call ``fn(param, grad)`` once a backward for each trainable parameter.

        ``grad`` is the sum over all its uses. A returned tensor replaces it.
        """
        self._handles.enter_context(hooks.on_gradient(self._params, fn))

    def remove_hooks(self) -> None:
        """Detach every hook that was registered here."""
        self._handles.close()
