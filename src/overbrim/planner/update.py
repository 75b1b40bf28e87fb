"""How much of the host's update to take off the critical path, and in which way.

Forward waits for the new weights. Work can be put off until backward, at the price of more work in
all: see Note [the deferred pass]. So no more is put off than forward needs, or backward can hide.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# The time of a pass that stores only the masters, or only the moments, over that of a whole one.
MASTERS_SHARE, MOMENTS_SHARE = 0.75, 0.7
# The GPU may take this much more than its predicted share, if it turns out to be free.
_GPU_HEADROOM = 1.25
_BISECTIONS, _ROUNDING = 12, 1e-9


@dataclass(frozen=True)
class Deferral:
    """The most of the host's parameters, as shares, that may take each route."""

    on_gpu: float = 0.0  # prefetched, or uploaded during forward
    written_back: float = 0.0  # uploaded too, once that share is used up
    split: float = 0.0
    prefetch_bytes: int = 0


UNPLANNED = Deferral(on_gpu=0.2)  # for a placement that the program dictates


class HostWork(NamedTuple):
    """The fused updates of all host chunks, and what the rest of the step leaves them."""

    seconds: float  # of one whole pass
    state_bytes: float  # that the GPU would need to do it all, beside the weights
    weight_bytes: float  # that the first forward uploads in any case
    link_bytes_per_second: float  # 0 if the GPU may not assist
    write_back_bytes_per_second: float  # each way; 0 if writing back would gain nothing
    may_split: bool
    enough_seconds: float  # Forward gains nothing from weights that are ready sooner than this.
    slack_seconds: float  # from the end of that forward until the deferred pass is waited for
    prefetch_bytes: float  # that the last backward has the memory and the PCIe time for


class Shares(NamedTuple):
    """The predicted shares of the host's parameters on each route."""

    prefetched: float = 0.0
    uploaded: float = 0.0
    written_back: float = 0.0
    split: float = 0.0

    @property
    def early(self) -> float:
        """The host's early passes, as a share of one whole pass."""
        on_gpu = self.prefetched + self.uploaded + self.written_back
        return 1 - on_gpu - (1 - MASTERS_SHARE) * self.split

    @property
    def deferred(self) -> float:
        return self.prefetched + self.uploaded + MOMENTS_SHARE * self.split


def share_out(work: HostWork) -> Shares:
    """Return the shares with which the last weights are ready soonest."""
    if work.seconds <= work.enough_seconds:
        return Shares()
    if shares := _ready_within(work, work.enough_seconds):
        return shares
    low, high, best = work.enough_seconds, work.seconds, Shares()
    for _ in range(_BISECTIONS):
        if shares := _ready_within(work, middle := (low + high) / 2):
            high, best = middle, shares
        else:
            low = middle
    return best


def _ready_within(work: HostWork, seconds: float) -> Shares | None:
    """Shed early work until it takes ``seconds``, or return None. Cheaper routes come first."""
    excess, deferrable = 1 - seconds / work.seconds, work.slack_seconds / work.seconds
    most = min(excess, deferrable)
    prefetched = min(most, work.prefetch_bytes / work.state_bytes)
    link = work.link_bytes_per_second
    spare = max(0, seconds * link - work.weight_bytes * (1 - prefetched)) / work.state_bytes
    uploaded = min(most - prefetched, spare)
    excess -= prefetched + uploaded
    written = link and min(excess, (spare - uploaded) * work.write_back_bytes_per_second / link)
    split = (excess - written) / (1 - MASTERS_SHARE)
    shares = Shares(prefetched, uploaded, written, split)
    most_split = (1 - prefetched - uploaded - written) * work.may_split
    fits = split <= most_split + _ROUNDING and shares.deferred <= deferrable + _ROUNDING
    return shares if fits else None


def deferral_for(work: HostWork) -> Deferral:
    """Turn the predicted shares into limits. Within them, each side takes what it reaches first."""
    shares = share_out(work)
    if not any(shares):
        return Deferral()
    unused = max(0, work.slack_seconds / work.seconds - shares.deferred)
    on_gpu = shares.prefetched + shares.uploaded
    # If the GPU takes less than its share, the host splits more.
    split = shares.split + unused / 2 / MOMENTS_SHARE if shares.split > _ROUNDING else 0
    return Deferral(
        on_gpu=min(_GPU_HEADROOM * on_gpu, on_gpu + unused / 2),
        written_back=float(shares.written_back > _ROUNDING),
        split=split,
        prefetch_bytes=int(shares.prefetched * work.state_bytes),
    )
