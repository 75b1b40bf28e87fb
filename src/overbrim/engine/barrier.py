"""The moments when all ranks are at the same call, and stored state may be read or changed."""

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
    """Entered by the thread that runs the model. The coordinator's thread is paused inside."""

    phases: Phases
    mesh: Mesh
    communicator: Communicator
    device: Device
    transfers: Transfers
    grad_reducer: GradReducer
    # Rank-local gradients enter the norm, so each rank then clips by a factor of its own.
    has_local_parameters: bool

    @contextmanager
    def enter(self, call: str, phase: Phase = Phase.AT_REST) -> Iterator[None]:
        """Device state is safe inside. Host state is, after ``device.synchronize()``."""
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
