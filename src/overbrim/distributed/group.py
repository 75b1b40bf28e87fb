"""Collectives among some ranks, on back ends of our own.

They are not registered with torch.distributed, so they never mix with the user's collectives
and they outlive ``destroy_process_group``.
"""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from overbrim.platform import signals
from overbrim.platform.torch_private import internals

_POLL_INTERVAL = timedelta(seconds=0.1)
_MOST_DIRECT_BYTES = 64 << 10


class CollectiveError(Exception):
    """A collective failed. The coordinator turns this into a message for the user."""


class Group:
    """A process group. Its collectives work in place, on contiguous tensors.

    One thread uses it at a time: the coordinator's, or the caller's inside a barrier. With NCCL a
    collective is only ordered on the current stream when it returns; with gloo it has finished.
    A wait on gloo polls ``give_up``, and fails once that returns True.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.give_up: Callable[[], bool] = lambda: False
        self._gloo: Any = None
        self._nccl: Any = None
        self._unfinished = self.on_gpus = False

    def connect(self, store: dist.Store, timeout_seconds: float, gpu: torch.device | None) -> None:
        if self.size == 1:
            return
        timeout = timedelta(seconds=timeout_seconds)
        gloo_store = dist.PrefixStore("gloo", store)
        self._gloo = dist.ProcessGroupGloo(gloo_store, self.rank, self.size, timeout)
        if gpu is not None:
            self.on_gpus = True
            # NCCL's watchdog kills the process, so our own message has to come first.
            nccl_timeout = timeout + timedelta(seconds=30)
            nccl_store = dist.PrefixStore("nccl", store)
            self._nccl = internals.nccl_backend(nccl_store, self.rank, self.size, nccl_timeout)
            # Connect now: later it could wait behind a collective of the user's.
            trial = torch.zeros(self.size * 16, device=gpu)
            for collective in (self.all_gather, self.reduce_scatter, self.all_reduce):
                collective(trial)

    def part(self, whole: Tensor) -> Tensor:
        """Return this rank's share of a flat tensor."""
        return whole.view(self.size, -1)[self.rank]

    def all_gather(self, whole: Tensor) -> None:
        self._run(_bytes(whole), self._start_all_gather)

    def _start_all_gather(self, backend: Any, whole: Tensor) -> dist.Work:
        part = self.part(whole)
        if backend is self._gloo and 0 < whole.nbytes <= _MOST_DIRECT_BYTES:
            # One hop, where gloo's ring takes one for each rank. Every round waits for this.
            return internals.all_to_all(backend, whole, part.repeat(self.size))
        return internals.all_gather(backend, whole, part)

    def all_reduce(self, tensor: Tensor) -> None:
        self._run(_real(tensor), lambda backend, t: backend.allreduce([t]))

    def reduce_scatter(self, whole: Tensor) -> None:
        """Leave the sum in this rank's part, and anything in the rest."""
        if whole.is_cuda and self._nccl is not None:
            self._run(_real(whole), lambda nccl, t: internals.reduce_scatter(nccl, self.part(t), t))
        else:  # gloo's own is an all-reduce too, with one more copy.
            self.all_reduce(whole)

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        if tensor.numel():
            self._run(_bytes(tensor), lambda backend, t: backend.broadcast(t, root))

    def exchange(self, mine: Tensor) -> Tensor:
        """Return every rank's tensor, stacked. All have one shape."""
        stacked = mine.expand(self.size, *mine.shape).clone(memory_format=torch.contiguous_format)
        if mine.numel():
            self.all_gather(stacked)
        return stacked

    def exchange_objects(self, mine: Any) -> list[Any]:
        if self.size == 1:
            return [mine]
        data = bytearray(pickle.dumps(mine))
        longest = int(self.exchange(torch.tensor([len(data)], device="cpu")).max())
        rows = self.exchange(torch.frombuffer(data.ljust(longest), dtype=torch.uint8))
        return [pickle.loads(row.numpy().tobytes()) for row in rows]

    def _run(self, tensor: Tensor, start: Callable[[Any, Tensor], dist.Work]) -> None:
        if self.size == 1:
            return
        if self._gloo is None:
            raise CollectiveError("the group is closed")
        if tensor.is_cuda and self._nccl is not None:
            try:
                start(self._nccl, tensor).wait()
            except dist.DistError as error:
                raise CollectiveError(str(error)) from None
            return
        staged = tensor.cpu()
        if (problem := self._finish(start(self._gloo, staged))) is not None:
            raise CollectiveError(problem)
        if staged is not tensor:
            tensor.copy_(staged)

    def _finish(self, work: dist.Work) -> str | None:
        """Poll, since Ctrl-C cannot interrupt gloo. Return the error's text, if any."""
        self._unfinished, started = True, time.monotonic()
        while not work.is_completed():
            if self.give_up():
                return "this rank is exiting"
            with contextlib.suppress(RuntimeError):
                work.wait(_POLL_INTERVAL)
            signals.deliver_if_stuck(started)
        self._unfinished = False
        try:
            work.wait()
        except RuntimeError as error:
            return str(error)
        return None

    def close(self, *, failed: bool) -> None:
        """Drop the connections, which also wakes every rank that waits for this one."""
        gloo, nccl, self._gloo, self._nccl = self._gloo, self._nccl, None, None
        if gloo is not None and self._unfinished:
            # Its destructor would wait out the time-out.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))
        if nccl is not None:
            with contextlib.suppress(RuntimeError):
                nccl.abort() if failed else nccl.shutdown()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)
