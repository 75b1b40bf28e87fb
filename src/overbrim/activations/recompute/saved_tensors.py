"""What autograd holds in place of a saved tensor, and how it gets the tensor back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from overbrim.activations import offloaded_tensors
from overbrim.platform.torch_private import internals, recomputation

# Given the tickets that lack their tensors, by position, a source fills them.
Source = Callable[[dict[int, "Ticket"]], None]


def detached(tensor: Tensor) -> Tensor:
    """An output that held its own node would never be freed. A parameter stays itself."""
    return tensor if issubclass(type(tensor), nn.Parameter) else tensor.detach()


def is_weight(tensor: Tensor) -> bool:
    with internals.no_subclasses():
        return issubclass(type(recomputation.view_base(tensor)), nn.Parameter)


def describe(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, None if tensor.is_nested else tuple(tensor.shape)


class Ticket:
    """It holds its tensor through the first pass: only then is it known what may be dropped."""

    __slots__ = ("__weakref__", "description", "is_weight", "stock", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        with internals.no_subclasses():
            self.description = describe(tensor)
            self.is_weight = is_weight(tensor)
            self.stock: Stock | None = None
            self.tensor: Tensor | None = None
            self.hold(detached(tensor))

    def hold(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, internals.version(tensor)

    def is_stale(self) -> bool:
        with internals.no_subclasses():
            return self.tensor is not None and internals.version(self.tensor) != self.version

    def redeem(self) -> Tensor:
        if self.tensor is None:
            assert self.stock is not None
            self.stock.refill()
        if self.is_stale():  # autograd skips its own check under hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {self.description[2]}. "
                "Edit a copy of it, or edit it only after backward."
            )
        tensor = self.tensor
        assert tensor is not None
        # Otherwise the ticket dies with its node's backward, which may ask for it twice.
        if self.stock is not None and recomputation.graph_is_kept():
            self.tensor = None
        return tensor


class Stock:
    """Empties tickets, and fills them all again when one is asked for. They keep it alive."""

    def __init__(self, tickets: dict[int, Ticket], source: Source) -> None:
        self._tickets = {position: weakref.ref(ticket) for position, ticket in tickets.items()}
        self._source = source
        for ticket in tickets.values():
            ticket.stock, ticket.tensor = self, None

    def _alive(self) -> dict[int, Ticket]:
        return {at: t for at, ref in self._tickets.items() if (t := ref()) is not None}

    def refill(self) -> None:
        self._source({at: t for at, t in self._alive().items() if t.tensor is None})
        if internals.backward_id() >= 0 and recomputation.graph_is_kept():
            internals.after_backward(self._empty)  # It may visit only some of the nodes.

    def _empty(self) -> None:
        for ticket in self._alive().values():
            ticket.tensor = None


def send_to_host(tickets: Sequence[Ticket]) -> None:
    """Keep these tickets' tensors on the host. No code runs twice, so this is always right."""
    going = [
        (ticket, ticket.tensor)
        for ticket in tickets
        if ticket.tensor is not None
        and offloaded_tensors.can_offload(ticket.tensor)
        and not ticket.is_stale()
    ]
    offloaded = offloaded_tensors.MultiDeviceOffload([tensor for _, tensor in going])
    offloaded.release_originals()
    fetch_from_host([ticket for ticket, _ in going], offloaded)


def fetch_from_host(
    tickets: Sequence[Ticket], offloaded: offloaded_tensors.MultiDeviceOffload
) -> None:
    """Empty the tickets, one for each of the offloaded's tensors."""

    def fetch(wanted: dict[int, Ticket]) -> None:
        tensors = offloaded.fetch()
        for position, ticket in wanted.items():
            ticket.hold(tensors[position])

    Stock(dict(enumerate(tickets)), fetch)
