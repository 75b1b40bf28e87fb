"""Lend a ``MasterParam`` an unsharded copy of its master, while the user has a use for it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.chunks.quantized import edit_refused
from overbrim.engine.edits.edit_tracker import fingerprint
from overbrim.engine.edits.master_access import MasterAccess
from overbrim.engine.edits.state_values import StateValues
from overbrim.engine.edits.write_backs import WriteBacks
from overbrim.engine.weights.managed import POINTERS_IN_ONE_KERNEL
from overbrim.engine.weights.overlap import overlapping_pairs
from overbrim.memory.tiers import Tiers
from overbrim.platform.torch_private import absence, autograd, internals

_RECENT = 4
_ALIGNMENT_BYTES = 256
_OWN_USERS = 2  # references to a loan's storage: the parameter and ``_Loan.values``


@dataclass(eq=False)
class _Loan:
    values: Tensor  # the parameter's memory
    # These three are as they were when ``values`` last equalled the master.
    fingerprint: int = 0
    version: int = 0
    revision: int = -1
    users: int = 0  # operations under way


def _empty_elsewhere(like: Tensor, addresses: set[int]) -> Tensor:
    """Allocate a tensor like ``like`` at none of ``addresses``, which the user may use as keys."""
    slack = _ALIGNMENT_BYTES * len(addresses)
    storage = like.new_empty(like.nbytes + slack, dtype=torch.uint8).untyped_storage()
    starts = range(0, slack + 1, _ALIGNMENT_BYTES)
    start = next(each for each in starts if storage.data_ptr() + each not in addresses)
    return like.new_empty(0).set_(storage[start : start + like.nbytes]).view(like.shape)


class Loans:
    """The lent masters of one model. A lent parameter is a real device tensor, as in torch.

    Edits of a loan are found by fingerprint, and stored before the working weight is next used and
    before each barrier. After a barrier that changed the master, the loan is refreshed. The user's
    thread calls this, or autograd's while the user's waits.
    """

    def __init__(self, access: MasterAccess, tiers: Tiers, mirrors: StateValues) -> None:
        self._access, self._mirrors = access, mirrors
        self._where, self._ledger = tiers.device.where, tiers.on_device
        self.write_backs = WriteBacks(access.read, tiers)
        self._loans: dict[Slot, _Loan] = {}
        # bytes of loans whose address was taken, oldest first
        self._addressed: dict[Slot, int] = {}
        self._spent_addresses: set[int] = set()  # of loans that ended for want of room
        # Set while the modules run without hooks, and so would miss an edit of a master.
        self.before_use: Callable[[], None] | None = None

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._loans

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._loans)

    def lend(self, slot: Slot, memory: Tensor | None = None) -> None:
        """Point the parameter at a copy of its master: in ``memory``, or in a new tensor."""
        values = self._access.read(slot, self._where)
        if memory is None and values.data_ptr() in self._spent_addresses:
            memory = _empty_elsewhere(values, self._spent_addresses)
        values = values if memory is None else memory.copy_(values)
        absence.set_data(slot.param, values)
        self._loans[slot] = _Loan(values.data)
        self._mark_unedited(slot)

    @contextmanager
    def using(self, slot: Slot) -> Iterator[None]:
        """Keep the parameter lent and up to date for one operation.

        A new loan first ends recent unused ones, so a loop over all parameters holds only a few. An
        edit of a quantized parameter raises on exit.
        """
        if self.before_use is not None:
            self.before_use()
        with internals.plain_torch():
            self._access.check_phase(slot)
            self._mirrors.push_exposed(slot)
            if slot not in self._loans:
                # Check only the latest loans, or such a loop would be quadratic. End none while the
                # compiler traces, since its guards expect the strides that it saw.
                count = 0 if torch.compiler.is_compiling() else _RECENT
                recent = itertools.islice(reversed(self._loans), count)
                self._end_unused([s for s in recent if s not in self._addressed])
                self.lend(slot)
            elif self._loans[slot].revision != slot.revision:
                self.store(slot)
        loan = self._loans[slot]
        loan.users += 1
        try:
            yield
        finally:
            loan.users -= 1
        if slot.chunk.quantized and internals.version(loan.values) != loan.version:
            self.store(slot)  # This undoes the edit and raises.

    def _end_unused(self, slots: Sequence[Slot]) -> None:
        """Store and end those of these loans that nothing uses any more."""
        self.settle([s for s in slots if s.is_unchanged() and not self._is_used(s, 1)])

    def keep_address(self, tensor: Tensor) -> None:
        """Keep the loan behind ``tensor``, whose address may go to a kernel or serve as a key.

        The loan lasts until the next forward or barrier, unless such loans pass the device budget.
        Then the latest few are spared, and the earliest go last, since the first weight is often
        tied to the last.
        """
        with internals.plain_torch():
            storage, addressed = internals.storage_id_of(tensor), self._addressed
            for slot, loan in self._loans.items():
                if internals.storage_id_of(loan.values) == storage:
                    addressed.pop(slot, None)
                    addressed[slot] = loan.values.nbytes
            for slot in reversed(list(addressed)[:-POINTERS_IN_ONE_KERNEL]):
                if self._ledger.fits(sum(addressed.values())):
                    break
                del addressed[slot]
                self._spent_addresses.add(self._loans[slot].values.data_ptr())
                self._end_unused([slot])

    def _mark_unedited(self, slot: Slot) -> None:
        """Record the fingerprint, version and revision of a loan that equals its master."""
        loan = self._loans[slot]
        loan.fingerprint, loan.revision = fingerprint(loan.values), slot.revision
        loan.version = internals.version(slot.param)

    def store(self, slot: Slot, *, undoable: bool = True) -> None:
        """Write the user's edits of a loan to the master, or else refresh an outdated loan.

        It does nothing if the slot is not lent. An edit of a quantized weight is undone, and
        raises.
        """
        if (loan := self._loans.get(slot)) is None:
            return
        with internals.plain_torch():
            edited = self._is_edited(slot)
            if edited and not slot.chunk.quantized:
                self.write_backs.unround(slot, loan.values)
                self._access.write(slot, loan.values, undoable=undoable)
                if internals.version(slot.param) != loan.version and not slot.is_rounded_matrix:
                    torch.autograd.graph.increment_version(slot.working)
            elif edited or loan.revision != slot.revision:
                loan.values.copy_(self._access.read(slot, self._where))
            else:
                return
            self._mark_unedited(slot)
            if edited and slot.chunk.quantized:
                raise edit_refused(slot.name)

    def _is_edited(self, slot: Slot) -> bool:
        """Return whether a loan's values have changed.

        After ``p.data = x``, ``x`` becomes the loan.
        """
        loan, param = self._loans[slot], slot.param
        if not (param.dtype == loan.values.dtype and param.is_set_to(loan.values)):
            slot.check_unchanged()
            if 0 in param.stride():  # An expanded tensor cannot be written to.
                absence.set_data(param, param.clone())
            self._mirrors.rebound(slot, loan.values)
            loan.values = param.data
        return fingerprint(loan.values) != loan.fingerprint

    def settle(self, slots: Iterable[Slot] | None = None, *, undoable: bool = True) -> None:
        """Store the edits of these loans, or of all, and end those that the user has dropped."""
        if slots is None:
            self._spent_addresses.clear()
        slots = [s for s in (self._loans if slots is None else slots) if s in self._loans]
        if not slots:
            return
        with internals.plain_torch():
            for slot in slots:
                self.store(slot, undoable=undoable)
            # Loans that are slices of one vector do not keep each other alive, unless they overlap.
            storage_of = {s: internals.storage_id_of(x.values) for s, x in self._loans.items()}
            sharing, tied = Counter(storage_of.values()), self.tied_slots()
            for slot in slots:
                if slot not in tied and not self._is_used(slot, sharing[storage_of[slot]]):
                    self.end(slot)
                    sharing[storage_of[slot]] -= 1

    def _is_used(self, slot: Slot, loans_on_storage: int) -> bool:
        """Return whether an operation, a view or an autograd graph still uses a loan.

        ``loans_on_storage`` counts the loans that share its storage, whose references are our own.
        """
        loan = self._loans[slot]
        users = internals.storage_users(loan.values.untyped_storage())
        has_views = users > _OWN_USERS * loans_on_storage
        return loan.users > 0 or has_views or autograd.is_saved(slot.param)

    def end(self, slot: Slot) -> None:
        """End a loan, and point the parameter at a placeholder. Views stop following the master."""
        self._loans.pop(slot, None)
        self._addressed.pop(slot, None)
        absence.set_data(slot.param, slot.placeholder(slot.param.dtype))

    def follow(self, revised: Sequence[Slot]) -> None:
        """After a barrier: copy the new masters into the unedited loans among ``revised``."""
        stale = [s for s in revised if s in self._loans and self._loans[s].revision != s.revision]
        # Check all first and mark all last, since a copy into one loan may show in a tied one.
        stale = [slot for slot in stale if not self._is_edited(slot)]
        for slot in stale:
            self._loans[slot].values.copy_(self._access.read(slot, self._where))
        for slot in stale:
            self._mark_unedited(slot)

    # --- Parameters that are views of one another. They stay lent. ---

    def tied_pairs(self) -> list[tuple[Slot, Slot]]:
        """Return each two lent parameters that share memory."""
        values = {slot: loan.values for slot, loan in self._loans.items()}
        return list(overlapping_pairs(values, internals.storage_id_of))

    def tied_slots(self) -> set[Slot]:
        return {slot for pair in self.tied_pairs() for slot in pair}

    def in_turns(self, slots: Sequence[Slot]) -> list[list[Slot]]:
        """Split a step's slots into turns, so that tied slots are updated one after another.

        They keep the order of ``slots``, as in a plain optimizer. Without ties there is one turn.
        """
        if not (pairs := self.tied_pairs()):
            return [list(slots)]
        turn_of: dict[Slot, int] = {}
        for slot in slots:
            earlier = (other for pair in pairs if slot in pair for other in pair)
            turn_of[slot] = 1 + max((turn_of.get(other, -1) for other in earlier), default=-1)
        turns = range(1 + max(turn_of.values(), default=0))
        return [[slot for slot in slots if turn_of[slot] == turn] for turn in turns]

    def share_updates(self, updated: Container[Slot]) -> list[Slot]:
        """In a step, copy each ``updated`` master into the masters that are tied to it.

        The values pass through the loans' shared memory. Return the slots that received them.
        Collective.
        """
        reached = []
        for slot, other in self.tied_pairs():
            slot, other = (slot, other) if slot in updated else (other, slot)
            if slot in updated:
                self._loans[slot].values.copy_(self._access.stored(slot, self._where))
                piece = other.cut(self._loans[other].values)
                other.chunk.shard.edit_master(other.piece, piece, undoable=False)
                reached.append(other)
        for slot in self.tied_slots() if reached else ():
            self._mark_unedited(slot)
        return reached
