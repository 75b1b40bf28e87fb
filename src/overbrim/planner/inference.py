"""Plan a call without gradients: what leaves the device for it, and which weights stay there.

The plan is a change to the training plan, so that little has to move there and back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A byte of state crosses PCIe twice and may have to be pinned, while a streamed byte of weights
# crosses it in every pass. From this many passes on, state makes way for weights.
_PASSES_WORTH_OFFLOADING = 16


class Need(NamedTuple):
    """The device memory that a call takes beside model state."""

    least_bytes: int  # a low estimate, by which the call is refused
    wanted_bytes: int  # a high one, for which room is made
    passes: int = 1  # over the weights; 0 keeps none of them for later


class Holding(NamedTuple):
    """What one chunk could give up, or gain, on the device."""

    state_bytes: int = 0  # freed by offloading its optimizer state
    state_host_bytes: int = 0  # which then takes this much of the host
    weight_bytes: int = 0  # freed by streaming its weights, once its state is offloaded
    weight_host_bytes: int = 0
    missing_bytes: int = 0  # needed to keep its weights, if they are streamed now
    dequantized_bytes: int = 0  # needed besides, to keep quantized weights expanded


@dataclass
class InferencePlan:
    """Each list has indices of holdings."""

    offloaded: list[int] = field(default_factory=list)
    streamed: list[int] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    keeps_dequantized: bool = False


def most_room_bytes(holdings: Sequence[Holding], host_bytes: int) -> int:
    """Return the most device memory that can be freed, with ``host_bytes`` free on the host."""
    everything = sum(each.state_bytes + each.weight_bytes for each in holdings)
    search = _Search(holdings, 0, host_bytes)
    search.offload_until(everything)
    search.stream_until(everything)
    return search.spare_bytes


def plan_inference(
    holdings: Sequence[Holding], spare_bytes: int, host_bytes: int, window_bytes: int, passes: int
) -> InferencePlan:
    """Bring ``spare_bytes`` up to zero if possible, and fill what is over with weights.

    Args:
        holdings: In the order in which they give up memory.
        spare_bytes: The free device memory less the call's need. It may be negative.
        host_bytes: The free host memory.
        window_bytes: What streaming takes, unless every weight is on the device as it is used.
        passes: See ``Need``.
    """
    search = _Search(holdings, spare_bytes, host_bytes)
    missing_bytes = sum(each.missing_bytes for each in holdings)
    expanded_bytes = sum(each.dequantized_bytes for each in holdings)
    all_kept_bytes = missing_bytes + window_bytes * bool(expanded_bytes)
    if passes >= _PASSES_WORTH_OFFLOADING:
        search.offload_until(all_kept_bytes)
    else:
        search.offload_until(min(all_kept_bytes, window_bytes) if passes else 0)
    if search.spare_bytes < all_kept_bytes:
        search.spare_bytes -= window_bytes * bool(passes or search.spare_bytes < 0)
        search.stream_until(0)
    if passes:
        search.plan.keeps_dequantized = search.spare_bytes >= missing_bytes + expanded_bytes
        search.keep()
    return search.plan


class _Search:
    """An ``InferencePlan`` in the making, with the memory that it leaves."""

    def __init__(self, holdings: Sequence[Holding], spare_bytes: int, host_bytes: int) -> None:
        self._holdings, self.spare_bytes, self._host_bytes = holdings, spare_bytes, host_bytes
        self.plan = InferencePlan()

    def offload_until(self, wanted_bytes: int) -> None:
        for index, each in enumerate(self._holdings):
            if self._frees(each.state_bytes, each.state_host_bytes, wanted_bytes):
                self.plan.offloaded.append(index)

    def stream_until(self, wanted_bytes: int) -> None:
        offloaded = set(self.plan.offloaded)
        for index, each in enumerate(self._holdings):
            may_stream = index in offloaded or not each.state_bytes
            if may_stream and self._frees(each.weight_bytes, each.weight_host_bytes, wanted_bytes):
                self.plan.streamed.append(index)

    def _frees(self, device_bytes: int, host_bytes: int, wanted_bytes: int) -> bool:
        """Count a move, if it is still needed and the host has room for it."""
        if self.spare_bytes >= wanted_bytes or not device_bytes or host_bytes > self._host_bytes:
            return False
        self.spare_bytes += device_bytes
        self._host_bytes -= host_bytes
        return True

    def keep(self) -> None:
        """Keep the largest weights first, since compute would wait longest for them."""
        streamed = set(self.plan.streamed)
        for index, each in sorted(enumerate(self._holdings), key=lambda x: -x[1].missing_bytes):
            nbytes = each.missing_bytes + each.dequantized_bytes * self.plan.keeps_dequantized
            if 0 < nbytes <= self.spare_bytes and index not in streamed:
                self.spare_bytes -= nbytes
                self.plan.kept.append(index)
