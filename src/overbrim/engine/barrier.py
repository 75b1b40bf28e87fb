"""The barrier: all ranks are in the same call, so stored state may be read or changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from overbrim.chunks.transfers import Transfers
from overbrim.distributed.communicator import Communicator
from overbrim.distributed.mesh import Mesh
from overbrim.engine.grads.grad_reducer import GradReducer
from overbrim.engine.phase import Phase, Phases
from overbrim.platform.devices import Device


@dataclass
class Barrier:
    """Drains transfers and meets the other ranks.

    The thread that runs the model enters it. The coordinator's thread is paused inside.
    """

    phases: Phases
    mesh: Mesh
    communicator: Communicator
    device: Device
    transfers: Transfers
    grad_reducer: GradReducer
    # True if rank-local gradients enter the clipping norm, so ranks may clip by different factors.
    has_local_parameters: bool

    @contextmanager
    def enter(self, call: str, phase: Phase = Phase.AT_REST) -> Iterator[None]:
        """Send the pending gradients, wait for all ranks to reach ``call``, and join the streams.

        Inside, device state may be used on the compute stream at once, and host state after
        ``device.synchronize()``. On exit, an event makes later transfers wait for the block's work.
        """
        self.phases.check(phase, call)
        self.grad_reducer.flush()
        with self.communicator.barrier(call), self.phases.during(phase, call):
            self.grad_reducer.retire_all()
            self.grad_reducer.gpu_assist.close()
            self.transfers.wait_for_disk()
            self.device.join()
            try:
                yield
            finally:
                self.transfers.fence = self.device.record_event()
