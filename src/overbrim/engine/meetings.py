"""The moments when all ranks are at the same call, and stored state may be read or changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from overbrim.chunks.traffic import Traffic
from overbrim.engine.outflow import Outflow
from overbrim.parallel.link import Link
from overbrim.parallel.team import Team
from overbrim.platform.devices import Device


@dataclass(frozen=True)
class Meetings:
    team: Team
    link: Link
    device: Device
    traffic: Traffic
    outflow: Outflow
    # Rank-local gradients enter the norm, so each rank then clips by a factor of its own.
    has_local_parameters: bool

    @contextmanager
    def hold(self, call: str) -> Iterator[None]:
        """Device state is safe inside. Host state is, after ``device.synchronize()``."""
        self.outflow.flush()
        with self.link.meeting(call):
            self.outflow.retire_all()
            self.outflow.relay.close()
            self.traffic.wait_for_disk()
            self.device.join()
            try:
                yield
            finally:
                self.traffic.fence = self.device.mark()
