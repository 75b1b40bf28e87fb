"""Find the writes to an adapted stack of experts that bump no version, before backward reads it.

peft's forward saves a copy of the stack, which such writes miss. Ours saves none, so they would
change the gradients. They go through ``.data``, NumPy, DLPack, a pointer or a collective.
"""

from __future__ import annotations

from overbrim.chunks.chunk import Presence, Slot
from overbrim.engine.edits.edit_tracker import fingerprint
from overbrim.engine.weights import registry
from overbrim.ops.experts import stacks
from overbrim.platform.torch_private import internals


class StackWatch:
    """Fingerprints one stack while the user may reach its memory, and costs nothing otherwise.

    The user's thread calls it in forward and autograd's in backward, never both at once.
    """

    def __init__(self, slot: Slot) -> None:
        self.name, self._slot = slot.name, slot
        self._fingerprint: int | None = None  # None unless the stack is exposed
        self._changes = 0
        stacks.register_watch(slot.param, self)

    def expose(self) -> None:
        """Take a fingerprint, before the user's code gets the working weight, which is present."""
        if self._fingerprint is None:
            with internals.plain_torch():
                self._fingerprint = fingerprint(self._slot.working)

    def version(self) -> int:
        """Return how often the stack was found changed.

        An address that is held without a tensor is watched until the next forward.
        """
        self.check(forget_addresses=internals.backward_id() < 0)
        return self._changes

    def check(self, *, forget_addresses: bool) -> None:
        """If the stack is exposed, count any change, which syncs with the device.

        With ``forget_addresses``, it stays exposed only if the user holds a tensor on its memory.
        """
        if self._fingerprint is None:
            return
        slot, chunk = self._slot, self._slot.chunk
        if chunk.presence is not Presence.PRESENT:
            registry.fetcher_of(slot).acquire(chunk)
        with internals.plain_torch():
            now = fingerprint(slot.working)
            is_viewed = slot in chunk.adopted or chunk.is_aliased(slot) or not chunk.is_bound(slot)
        self._changes += now != self._fingerprint
        self._fingerprint = None if forget_addresses and not is_viewed else now
