"""Save and load all that a generic optimizer keeps: its ``state``, groups and attributes.

Each page is one flat tensor that the ranks write together, so it loads on any number of them.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

from torch import Tensor

from overbrim.checkpoints.arguments import NamedState
from overbrim.checkpoints.reader import Reader
from overbrim.checkpoints.restoring import read_to
from overbrim.checkpoints.serialization import Encoder, StoredTensor
from overbrim.checkpoints.tensorfile import TensorEntry, blocks
from overbrim.engine import GenericUpdater, PreparedOptimizer
from overbrim.errors import CheckpointError
from overbrim.memory import arrays
from overbrim.memory.arrays import shifted
from overbrim.optim.paging.attributes import GivenObjects, Restorer, Snapshot, find_class
from overbrim.optim.paging.page import Page
from overbrim.optim.paging.pager import PageRef
from overbrim.optim.support import params_of


def _update_of(optimizer: PreparedOptimizer) -> GenericUpdater:
    assert optimizer.optimizer_step.generic is not None
    return optimizer.optimizer_step.generic


class GenericSave:
    def __init__(
        self, optimizer: PreparedOptimizer, named: NamedState, encoder: Encoder, key: str
    ) -> None:
        self._optimizer, self._named, self._encoder, self._key = optimizer, named, encoder, key
        self._update = _update_of(optimizer)
        given = self._update.note_given_objects()
        self._snapshot = Snapshot(optimizer, named.names, given)
        self._refuse_lost_state(given)
        self._tree = encoder.encode(self._snapshot.tree, key)

    def _refuse_lost_state(self, given: GivenObjects) -> None:
        for lost in filter(given.is_lost, self._snapshot.unsaved):
            other_fix = (
                "save the model alone, and torch.save(optimizer.state_dict(), ...) beside it"
                if lost.in_state
                else "if it is no state, give it to the optimizer before the first step"
            )
            raise CheckpointError(
                f"{type(self._optimizer).__name__}.{lost.place} is a {type(lost.value).__name__}, "
                "which a checkpoint cannot hold without a pickle, so a resumed run would lack it. "
                "Nothing was saved. Keep that state in numbers, tensors and plain containers; or "
                f"{other_fix}."
            )

    def fields(self) -> dict[str, Any]:
        """The engine is at rest."""
        step, names = self._optimizer.optimizer_step, self._named.names
        slots = filter(None, map(step.engine.slot_of, params_of(self._optimizer)))
        return {
            "tree": self._tree,
            "complete": True,  # Releases up to 0.2 lack this member, and may have dropped state.
            "classes": sorted(self._snapshot.classes),
            "pages": [self._page(page, number) for page, number in self._snapshot.pages.items()],
            "trained": [names[id(slot.param)] for slot in slots if step.has_state_for(slot)],
        }

    def _page(self, page: Page, number: int) -> dict[str, Any]:
        engine, store = self._named.engine, self._update.store
        rank = f"rank{engine.rank}." if self._update.local and engine.rank else ""
        read = functools.partial(self._read, page)
        whole = TensorEntry(f"{rank}{self._key}.page.{number}", page.dtype, (page.numel,), read)
        span = store.span(page) if self._update.writes_checkpoints else None
        owner = None if page.owner is None else self._named.names[id(page.owner.param)]
        return {"values": self._encoder.add(whole, span), "owner": owner}

    def _read(self, page: Page, part: slice) -> Tensor:
        store = self._update.store
        return arrays.read(store.array(page), shifted(part, -store.span(page).start))


class GenericLoad:
    def __init__(
        self, optimizer: PreparedOptimizer, named: NamedState, reader: Reader, saved: dict[str, Any]
    ) -> None:
        self._optimizer, self._named, self._reader, self._saved = optimizer, named, reader, saved
        self._update = _update_of(optimizer)
        self._stored = [StoredTensor.decode(page["values"]) for page in saved["pages"]]
        self._classes = {(m, n): find_class(optimizer, m, n) for m, n in saved["classes"]}
        for module, name in (key for key, found in self._classes.items() if found is None):
            raise CheckpointError(
                f"The saved {type(optimizer).__name__} holds a {module}.{name}, which is no class "
                "of this optimizer's package. Use the version of the package that saved it."
            )

    def read_small_values(self) -> None:
        for stored in filter(None, self._stored):
            self._reader.require(stored)
        self._tree = read_to(self._reader, self._named.engine.where, self._saved["tree"])

    def restore(self) -> None:
        """The engine is at rest. The old pages go first, to make room."""
        update, engine, parameters = self._update, self._named.engine, self._named.parameters
        refs: list[PageRef] = []
        for stored, saved in zip(self._stored, self._saved["pages"], strict=True):
            assert stored is not None
            owner = saved["owner"] and engine.slot_of(parameters[saved["owner"]].param)
            refs.append(update.pager.track(Page(stored.shape.numel(), stored.dtype, owner)))

        def page_of(place: int | str) -> PageRef:
            if isinstance(place, int):
                return refs[place]
            slot = engine.slot_of(parameters[place].param)
            assert slot is not None
            return update.masters.ref(slot)

        params = {name: owner.param for name, owner in parameters.items()}
        update.note_given_objects()
        restorer = Restorer(self._classes, params, page_of)
        restorer.restore(self._tree, self._optimizer)
        update.pager.collect()
        for stored, ref in zip(filter(None, self._stored), refs, strict=True):
            array, span = update.store.allocate(ref.page), update.store.span(ref.page)
            for part in blocks(span, stored.dtype):
                arrays.write(array, shifted(part, -span.start), self._reader.read(stored, part))
        update.fit_plan()
        if restorer.lost and not self._saved.get("complete"):
            warnings.warn(
                f"An earlier release saved this {type(self._optimizer).__name__} without a "
                f"{restorer.lost[0]} that it had, so it goes on without it. All else is restored.",
                stacklevel=4,
            )
