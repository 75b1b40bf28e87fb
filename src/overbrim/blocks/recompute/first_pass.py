"""A call's first pass: record what it saves, then drop that, offload it or keep it."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from overbrim.blocks.recompute.saved_tensors import DroppedTensors, SavedTensor, send_to_host
from overbrim.blocks.recompute.second_pass import SecondPass
from overbrim.blocks.recompute.side_effects import InputReads
from overbrim.platform.torch_private import internals, recomputation


class _ThreadState(threading.local):
    innermost: FirstPass | None = None
    recomputing = False


_thread = _ThreadState()


def checkpoint_probe() -> Callable[[], bool]:
    """Return a test of whether code below the calling function has entered a checkpoint."""
    outer, code = _thread.innermost, sys._getframe(1).f_code
    return lambda: _thread.innermost is not outer or recomputation.inside_torch_checkpoint(code)


def is_checkpointed() -> bool:
    """Is the caller part of something that will be, or is being, recomputed?"""
    return (
        _thread.innermost is not None
        or _thread.recomputing
        or internals.backward_id() >= 0
        or recomputation.inside_torch_checkpoint()
    )


def storages(tensors: Sequence[Tensor]) -> set[int | None]:
    with internals.no_subclasses():
        return {internals.storage_id_of(tensor) for tensor in tensors}


class FirstPass:
    """Runs a function under saved-tensor hooks, and refers weakly to what it saved.

    Only the thread that runs the forward touches it. First passes nest within each thread.
    """

    def __init__(self) -> None:
        self.checkpoints_inside = False
        self._saved_tensors: list[weakref.ref[SavedTensor]] = []

    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        mode: contextlib.AbstractContextManager[Any] | None = None,
    ) -> Any:
        outer, _thread.innermost = _thread.innermost, self
        if outer is not None:
            outer.checkpoints_inside = True
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(self._pack, SavedTensor.unpack),
                mode or contextlib.nullcontext(),
            ):
                return function(*args, **kwargs)
        finally:
            _thread.innermost = outer

    def _pack(self, tensor: Tensor) -> SavedTensor:
        """The saved-tensor hook: wrap a tensor so that it can be dropped after the pass."""
        if recomputation.inside_torch_checkpoint(below=FirstPass.run.__code__):
            self.checkpoints_inside = True
        saved = SavedTensor(tensor)
        self._saved_tensors.append(weakref.ref(saved))
        return saved

    def save_count(self) -> int:
        return len(self._saved_tensors)

    def saved(self) -> list[SavedTensor]:
        return list(self._alive().values())

    def _alive(self) -> dict[int, SavedTensor]:
        """Return the saved tensors that the graph still holds, by their position in the pass."""
        return {at: t for at, ref in enumerate(self._saved_tensors) if (t := ref()) is not None}

    def _activations(self, others: set[int | None]) -> list[tuple[SavedTensor, Tensor]]:
        """Return the saved tensors that are not weights, and not in the storages ``others``."""
        return [
            (saved, saved.tensor)
            for saved in self._alive().values()
            if saved.tensor is not None
            and not saved.is_weight
            and internals.storage_id_of(saved.tensor) not in others
        ]

    def saved_bytes(self, others: set[int | None]) -> int:
        """Return the bytes of the saved activations, without the storages ``others``."""
        tensors = (tensor for _, tensor in self._activations(others | {None}))
        return sum(
            {internals.storage_id_of(t): t.untyped_storage().nbytes() for t in tensors}.values()
        )

    def move_to_host(self, staying: set[int | None]) -> None:
        """Offload the saved activations, apart from those in the storages ``staying``."""
        send_to_host([saved for saved, _ in self._activations(staying)])

    def drop(self, second_pass: SecondPass, reads: InputReads) -> None:
        """Free the saved tensors. ``second_pass`` will compute them again in backward."""
        # One that was edited after it was saved stays, to fail in backward as in plain PyTorch.
        saved_tensors = {at: t for at, t in self._alive().items() if not t.is_stale()}
        second_pass.commit(storages([tensor for _, tensor in self._activations(set())]), reads)

        def restore(wanted: dict[int, SavedTensor]) -> None:
            before, _thread.recomputing = _thread.recomputing, True
            try:
                second_pass(wanted)
            finally:
                _thread.recomputing = before

        DroppedTensors(saved_tensors, restore)
