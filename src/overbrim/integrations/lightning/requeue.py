"""Under SLURM, Lightning saves from a signal handler. Run that between two batches instead."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from overbrim.platform.signals import on_main_thread


class DeferredRequeue:
    """A save is collective, and the signal finds each rank at another point of its batch."""

    def __init__(self, strategy: Any) -> None:
        self._handler: Callable[..., Any] | None = None
        self._received = False
        cluster = strategy.cluster_environment
        if not (isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue):
            return
        self._signal = cluster.requeue_signal
        if on_main_thread() and callable(handler := signal.getsignal(self._signal)):
            self._handler = handler
            signal.signal(self._signal, self._receive)

    def _receive(self, *_: object) -> None:
        self._received = True

    def run_if_received(self, strategy: Any) -> None:
        """Collective."""
        if self._handler is None:
            return
        mine = torch.tensor(float(self._received), device=strategy.root_device)
        if strategy.reduce(mine, reduce_op="sum"):
            self._received = False
            self._handler(self._signal, None)

    def close(self, strategy: Any) -> None:
        self.run_if_received(strategy)
        if self._handler is not None and signal.getsignal(self._signal) == self._receive:
            signal.signal(self._signal, self._handler)
