"""Run a call a second time, to get back the tensors that it saved for backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks import offloaded_tensors
from overbrim.blocks.recompute.call_arguments import CallArguments
from overbrim.blocks.recompute.execution_state import ExecutionState
from overbrim.blocks.recompute.module_state import ModuleState
from overbrim.blocks.recompute.saved_tensors import SavedTensor, describe, detached, is_weight
from overbrim.blocks.recompute.side_effects import InputReads, VersionSnapshot
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import internals

_ADVICE = "Do not recompute it: call it directly, or set activations='keep'."


class _StopRecomputation(Exception):
    """Ends a second pass: backward has no use for what follows the last saved tensor."""


def _hold(tensor: Tensor) -> Callable[[], Tensor]:
    """Keep an input as autograd would, so that an enclosing checkpoint can drop it."""
    hooks = internals.saved_tensor_hooks()
    if hooks is not None and not isinstance(tensor, nn.Parameter):
        return functools.partial(hooks[1], hooks[0](tensor))
    return SavedTensor(tensor).unpack


class SecondPass:
    """Keeps what it takes to run a call again: inputs, module state and execution state.

    Forward's thread makes it before the first pass, and calls ``commit`` after it if the saved
    tensors are dropped. Autograd's thread then calls it, once in each backward. After ``commit``,
    each input is either offloaded or in ``_held``.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        arguments: CallArguments,
        state: ModuleState,
        other_weights: VersionSnapshot,
        *,
        own: list[int],
        offload: bool,
    ) -> None:
        """``own`` lists the inputs that nothing else is likely to keep alive."""
        self._function, self._name, self._arguments, self._state = function, name, arguments, state
        self._execution_state = ExecutionState()
        self._tensors, arguments.tensors = arguments.tensors, []
        self._needs_grad = [tensor.requires_grad for tensor in self._tensors]
        self._attributes = [dict(vars(t)) if type(t) is Tensor else {} for t in self._tensors]
        movable = (i for i in own if offloaded_tensors.can_offload(self._tensors[i]))
        self._own = [i for i in movable if not is_weight(self._tensors[i])]
        self._offloaded_indices = self._own if offload else []
        # The copy to the host overlaps the first pass.
        self.offloaded = offloaded_tensors.MultiDeviceOffload(
            [self._tensors[i] for i in self._offloaded_indices]
        )
        self._held: dict[int, Callable[[], Tensor]] = {}
        self._snapshots = VersionSnapshot(state.shared), other_weights

    def commit(self, saved_storages: set[int | None], reads: InputReads) -> None:
        """Choose how to keep each input: as it is, as a copy, or as a shape alone."""
        tensors, self._tensors = self._tensors, []
        for index, tensor in enumerate(tensors):
            if index in self._offloaded_indices:
                continue
            if (original := reads.originals.get(id(tensor))) is not None:
                self._held[index] = functools.partial(offloaded_tensors.duplicate, original)
                continue
            if not is_weight(tensor) and internals.storage_id_of(tensor) not in saved_storages:
                if id(tensor) in reads.unread:  # Such as another layer's part of a cache.
                    tensor = torch.empty_like(tensor, device="meta")
                elif index in self._own or offloaded_tensors.is_small(tensor):
                    # Plain PyTorch allows ``x += f(x)`` if f did not save x.
                    tensor = offloaded_tensors.duplicate(tensor)
            direct = index in self._arguments.direct
            self._held[index] = _hold(tensor) if direct else SavedTensor(tensor).unpack

    def _inputs(self) -> list[Tensor]:
        """Return the call's inputs on the device, as new leaves of a graph."""
        tensors = dict(zip(self._offloaded_indices, self.offloaded.fetch(), strict=True))
        tensors |= {index: fetch() for index, fetch in self._held.items()}
        inputs = [
            t if isinstance(t := tensors[i], nn.Parameter) else t.detach().requires_grad_(needs)
            for i, needs in enumerate(self._needs_grad)
        ]
        for tensor, attributes in zip(inputs, self._attributes, strict=True):
            vars(tensor).update(attributes)
        return inputs

    def __call__(self, wanted: dict[int, SavedTensor]) -> None:
        """Recompute the tensors that were saved at these positions."""
        for snapshot in self._snapshots:
            snapshot.refuse_edits(self._name, f" Or: {_ADVICE}")
        found = self._run_until(max(wanted))
        with internals.no_subclasses():
            for position, saved in wanted.items():
                got = describe(found[position]) if position < len(found) else "nothing"
                if got != saved.description:
                    raise Unsupported(
                        f"{self._name} took another course when it was recomputed: it saved {got} "
                        f"in place of {saved.description}. Pass what it depends on as an "
                        f"argument. Or: {_ADVICE}"
                    )
            for position, saved in wanted.items():
                saved.hold(found[position])
        found.clear()

    def _run_until(self, last: int) -> list[Tensor]:
        """Run the call until it has saved the tensor at position ``last``, and return all saved."""
        args, kwargs = self._arguments.build(self._inputs(), self._state.objects)
        found: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor:
            found.append(tensor := detached(tensor))
            if len(found) > last:
                raise _StopRecomputation
            return tensor

        with (
            self._execution_state.restored(),
            self._state.restored(),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        ):
            try:
                self._state.context().run(self._function, *args, **kwargs)
            except Exception:  # TorchScript re-raises _StopRecomputation as another type.
                if len(found) <= last:
                    raise
        return found
