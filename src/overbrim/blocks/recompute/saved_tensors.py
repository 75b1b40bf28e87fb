"""What autograd holds in place of a saved tensor: the results of our pack hook."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from overbrim.blocks import offloaded_tensors
from overbrim.platform.torch_private import internals, recomputation

# Gives dropped tensors back, by calling ``hold`` on each. The keys are their positions.
Restorer = Callable[[dict[int, "SavedTensor"]], None]


def detached(tensor: Tensor) -> Tensor:
    """Detach a saved activation: an output that held its own node would never be freed."""
    return tensor if issubclass(type(tensor), nn.Parameter) else tensor.detach()


def is_weight(tensor: Tensor) -> bool:
    """Is this a parameter, or a view of one?"""
    with internals.no_subclasses():
        return issubclass(type(internals.view_base(tensor)), nn.Parameter)


def describe(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, None if tensor.is_nested else tuple(tensor.shape)


class SavedTensor:
    """One tensor that forward saved. It can be dropped, and restored when backward unpacks it.

    It holds the tensor through the first pass, since only then is it known what may be dropped.
    From then on only the autograd thread that runs its node, or another node of the same call,
    touches it. Between calls, ``tensor`` is None only if ``dropped`` can restore it.
    """

    __slots__ = ("__weakref__", "description", "dropped", "is_weight", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        with internals.no_subclasses():
            self.description = describe(tensor)
            self.is_weight = is_weight(tensor)
            self.dropped: DroppedTensors | None = None
            self.tensor: Tensor | None = None
            self.hold(detached(tensor))

    def hold(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, internals.version(tensor)

    def is_stale(self) -> bool:
        """Was the tensor edited in place after it was saved?"""
        with internals.no_subclasses():
            return self.tensor is not None and internals.version(self.tensor) != self.version

    def unpack(self) -> Tensor:
        """The unpack hook: return the tensor, restoring it first if it was dropped."""
        if self.tensor is None:
            assert self.dropped is not None
            self.dropped.refill()
        tensor = self.tensor
        assert tensor is not None
        with internals.no_subclasses():
            internals.check_version(tensor, self.version)
        # If the graph is not kept, this is freed with its node, which may unpack it twice.
        if self.dropped is not None and recomputation.graph_is_kept():
            self.tensor = None
        return tensor


class DroppedTensors:
    """Drops the saved tensors of one call, and restores them all when one is unpacked.

    They keep this object alive, and it refers to them weakly. Forward's thread makes it, and
    autograd's thread refills it, on the stream of the node that asked.
    """

    def __init__(self, saved_tensors: dict[int, SavedTensor], restore: Restorer) -> None:
        self._saved_tensors = {
            position: weakref.ref(saved) for position, saved in saved_tensors.items()
        }
        self._restore = restore
        for saved in saved_tensors.values():
            saved.dropped, saved.tensor = self, None

    def _alive(self) -> dict[int, SavedTensor]:
        return {at: t for at, ref in self._saved_tensors.items() if (t := ref()) is not None}

    def refill(self) -> None:
        """Restore the dropped tensors. If the graph is retained, drop them again after backward."""
        self._restore({at: t for at, t in self._alive().items() if t.tensor is None})
        if internals.backward_id() >= 0 and recomputation.graph_is_kept():
            internals.after_backward(self._drop_again)  # It may visit only some of the nodes.

    def _drop_again(self) -> None:
        for saved in self._alive().values():
            saved.tensor = None


def send_to_host(saved_tensors: Sequence[SavedTensor]) -> None:
    """Offload saved tensors until backward. No code runs twice, so this is always correct."""
    movable = [
        (saved, saved.tensor)
        for saved in saved_tensors
        if saved.tensor is not None
        and offloaded_tensors.can_offload(saved.tensor)
        and not saved.is_stale()
    ]
    offloaded = offloaded_tensors.MultiDeviceOffload([tensor for _, tensor in movable])
    offloaded.release_originals()
    fetch_from_host([saved for saved, _ in movable], offloaded)


def fetch_from_host(
    saved_tensors: Sequence[SavedTensor], offloaded: offloaded_tensors.MultiDeviceOffload
) -> None:
    """Drop saved tensors whose copies ``offloaded`` holds, in the same order."""

    def fetch(wanted: dict[int, SavedTensor]) -> None:
        tensors = offloaded.fetch()
        for position, saved in wanted.items():
            saved.hold(tensors[position])

    DroppedTensors(dict(enumerate(saved_tensors)), fetch)
