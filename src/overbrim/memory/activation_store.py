"""Where one model's offloaded activations wait: in pinned memory, or in a file of their own."""

from __future__ import annotations

import weakref

import torch

from overbrim.config import format_size
from overbrim.errors import DoesNotFit
from overbrim.memory.disk import Disk, DiskArray
from overbrim.memory.diskfile import DiskFile
from overbrim.memory.ledger import Ledger
from overbrim.memory.runtime import Runtime
from overbrim.planner.spill import activation_staging_bytes

# The budget leaves more than this of the machine, so this much is not worth a refusal.
_SLACK_BYTES = 256 << 20
_in_use = weakref.WeakKeyDictionary[Runtime, weakref.ref["ActivationStore"]]()


def store_in_use(runtime: Runtime) -> ActivationStore | None:
    """Return the store of the model whose forward began last."""
    return _in_use[runtime]() if runtime in _in_use else None


class ActivationStore:
    """Decides whether each offloaded activation goes to the host or to disk.

    Each forward sends its first ``planned_spill_bytes`` to disk, since backward needs them last.
    They have a file of their own, so that its failure loses no weights. Only the thread that runs
    forward calls this class.
    """

    def __init__(self, runtime: Runtime, host: Ledger, state_file: DiskFile | None) -> None:
        self._runtime, self._host, self.state_file = runtime, host, state_file
        self._disk: Disk | None = None
        self.planned_spill_bytes = self._left_bytes = 0

    def begin_forward(self) -> None:
        """Make this the runtime's store in use, and restart the count of bytes to spill."""
        _in_use[self._runtime], self._left_bytes = weakref.ref(self), self.planned_spill_bytes

    def place(self, nbytes: int) -> DiskArray | None:
        """Return space on disk, or None for the host. Raise if there is room in neither."""
        host, pool = self._host, self._runtime.pinned
        room_bytes = host.budget_bytes - host.claimed_bytes - host.claimed_by_others()
        if nbytes > room_bytes - host.total.common_bytes + pool.idle_bytes:
            self._runtime.spare.clear()
        room_bytes -= host.total.common_bytes - pool.idle_bytes
        if self.state_file is not None and (self._left_bytes > 0 or nbytes > room_bytes):
            self._left_bytes -= nbytes
            return self._open(self.state_file).empty(nbytes, torch.uint8)
        if nbytes > room_bytes + _SLACK_BYTES:
            raise DoesNotFit(
                f"The activations of this batch overflow host_memory "
                f"({format_size(host.budget_bytes)}) after {format_size(pool.nbytes)} of them. No "
                "weight has changed. Use a shorter batch, raise host_memory, or set disk_dir."
            )
        return None

    def _open(self, state_file: DiskFile) -> Disk:
        """Return the activations' disk, opened if need be, and limited to what state leaves."""
        if self._disk is None or self._disk.file.failure is not None:
            staging_bytes = activation_staging_bytes(self._host.budget_bytes)
            file = DiskFile(state_file.folder, None, holds_state=False)
            self._disk = Disk(file, staging_bytes, self._runtime)
            total = self._runtime.on_host
            total.charge(staging_bytes)
            weakref.finalize(self._disk, total.release, staging_bytes).atexit = False
        self._disk.file.limit_bytes = state_file.limit_bytes - state_file.size_bytes
        return self._disk
