"""A plan: where each chunk's state lives, and whether its weights stay on the device."""

from __future__ import annotations

import enum
from dataclasses import dataclass

# A bf16 sum of this many gradients is within 1% of the fp32 one, even if they are all alike.
TERMS_IN_A_SUM = 16


class Tier(enum.Enum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


@dataclass(frozen=True)
class Placement:
    tier: Tier
    resident: bool
    all_on_disk: bool = False  # or else a chunk on disk has its weights and gradient on the host

    @property
    def working_tier(self) -> Tier:
        """Where the working weights and the gradient are stored."""
        return Tier.HOST if self.tier is Tier.DISK and not self.all_on_disk else self.tier


@dataclass(frozen=True, kw_only=True)
class Plan:
    placements: tuple[Placement, ...]
    window_bytes: int  # for streamed weights
    transit_bytes: int  # for gradients on their way out
    scratch_bytes: int  # for serving collectives that only other ranks asked for
    device_bytes: int
    host_bytes: int
    disk_bytes: int = 0
    staging_bytes: int = 0  # of the host's, for what passes to and from the disk
    # Micro-batches' gradients are summed on the device, and sent to their shards in the last one.
    sums_on_device: bool = False
    frozen_remainders_on_disk: bool = False  # or else on the host


def held_once(placement: Placement, trainable: bool, ranks: int) -> bool:
    """Are the resident weights themselves the stored copy?"""
    return placement.resident and (not trainable or (placement.tier is Tier.DEVICE and ranks == 1))
