"""Pin host state that an update copies to the GPU on every step."""

from __future__ import annotations

from torch import Tensor

from overbrim.memory.arrays import Array
from overbrim.memory.host import mapping_of
from overbrim.memory.runtime import Runtime


class StatePinner:
    """Pinning only makes copies faster, so it gives up for good once the system refuses."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._refused = runtime, False

    def pin(self, array: Array | None) -> bool:
        """Page-lock a host array in place, if possible. Return False once the system has refused.

        Nothing may be writing an unpinned array.
        """
        if self._refused or not isinstance(array, Tensor) or not array.is_cpu:
            return not self._refused
        pool = self._runtime.pinned
        if mapping_of(array.untyped_storage()) and not pool.pin_in_place(array, self):
            self._refused = True
            pool.unpin(self)  # Leave the pinned memory to weights and gradients.
        return not self._refused
