"""A cache of whole pages on the device, which evicts the least recently used."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.distributed.group import CollectiveError, Group
from overbrim.errors import Unsupported
from overbrim.memory.tiers import Tiers
from overbrim.optim.paging.page import Backing, Page
from overbrim.optim.paging.store import PageStore

_POINTERS_IN_ONE_KERNEL = 8
_FINISHED = -1, -1, -1
# Enters a barrier in which these parameters' masters may be used. The caller adds those that it
# changes to the yielded list.
EnterBarrier = Callable[[list[Slot]], AbstractContextManager[list[Slot]]]


class PageRef:
    """The handle that tensors hold on a page. The page is freed once the handle is gone."""

    def __init__(self, pager: Pager, page: Page) -> None:
        self.pager, self.page = pager, page


class Pager:
    """Loads pages for operations, and writes edited ones back when it evicts them.

    Pages are cached only inside a *session*, which lies within a barrier. A step is one session,
    and at other times each operation is one. Loading a page is collective, so every rank must load
    the same pages in the same order: the cache's size is agreed, it starts empty, and each load is
    checked. Only the thread that runs the model calls this; finalizers just append to ``_dropped``.
    """

    def __init__(
        self, tiers: Tiers, store: PageStore, world: Group, enter_barrier: EnterBarrier
    ) -> None:
        self.store, self._world, self._enter_barrier = store, world, enter_barrier
        self.where, self._ledger = tiers.device.where, tiers.on_device
        self._cache: dict[Page, None] = {}  # oldest use first
        self._dropped = deque[Page]()
        # A raw pointer keeps nothing alive, and its kernel may not have been launched yet.
        self._pointed_at = deque[Page](maxlen=_POINTERS_IN_ONE_KERNEL)
        self._changed: list[Slot] | None = None  # in a session, whose masters have been written
        self._budget_bytes = self._cached_bytes = 0
        self._owner: Slot | None = None  # of the latest page used, and so of new ones
        self._diverged = False
        self.has_written = False  # in this session
        self.in_method = False  # the optimizer's own code is running, so what it makes is paged

    @property
    def in_session(self) -> bool:
        return self._changed is not None

    @contextmanager
    def session(self, budget_bytes: int, changed: list[Slot]) -> Iterator[None]:
        """Cache up to ``budget_bytes`` of pages inside the block, and write all back at its end.

        The slots whose masters get written are added to ``changed``.
        """
        self._changed, self._budget_bytes, self._owner = changed, budget_bytes, None
        self.has_written = self._diverged = False
        try:
            yield
        except CollectiveError:
            self._diverged = True
            raise
        finally:
            try:
                self._check_ranks(_FINISHED)
                self.collect()
                while self._cache:
                    self._evict(next(iter(self._cache)))
            finally:
                for page in list(self._cache):
                    self._uncache(page)
                self._changed = None
                self._pointed_at.clear()

    @contextmanager
    def using(self, pages: Sequence[Page], *, result_bytes: int = 0) -> Iterator[None]:
        """Load these pages for the block, in a barrier and session of its own if need be.

        Collective.

        ``result_bytes`` is the room to leave for the operation's result.
        """
        if self.in_session:
            self._load(pages, result_bytes)
            yield
            return
        masters = [page.owner for page in pages if page.is_master and page.owner]
        with self._enter_barrier(masters) as changed, self.session(0, changed):
            self._load(pages, result_bytes)
            yield

    def _load(self, pages: Sequence[Page], result_bytes: int) -> None:
        """Make room, gather the pages that are not cached, and mark all as most recently used."""
        self.collect()
        absent = [page for page in dict.fromkeys(pages) if page.values is None]
        sizes = [0 if self._in_place(page) else page.nbytes for page in absent]
        self._make_room(sum(sizes) + result_bytes, pages)
        for page, nbytes in zip(absent, sizes, strict=True):
            place = (page.owner.chunk.index, page.owner.offset) if page.owner else (0, 0)
            self._check_ranks((page.numel, *place))
            values = self.store.read(page) if page.backing is None else page.backing.read()
            self._cache_values(page, values, nbytes)
        for page in reversed(pages):
            self._cache[page] = self._cache.pop(page)
            self._owner = page.owner or self._owner

    def _in_place(self, page: Page) -> bool:
        """Return whether a page is stored whole on the device, so that loading copies nothing."""
        return self.store.in_place(page) if page.backing is None else page.backing.in_place()

    def _check_ranks(self, doing: tuple[int, ...]) -> None:
        """Raise unless all ranks pass the same ``doing``: the page being loaded, or the end."""
        if self._world.size == 1 or self._diverged:
            return
        rows = self._world.exchange(torch.tensor(doing, device="cpu"))
        if not (rows == rows[0]).all():
            self._diverged = True
            raise Unsupported(
                "The optimizer does different work on different ranks, or failed on another one. "
                "Overbrim shards it, so every rank must run the same code on the whole model. If "
                "it splits the work among ranks itself, use its single-device variant."
            )

    def _cache_values(self, page: Page, values: Tensor, nbytes: int) -> None:
        """Put a page in the cache, and charge ``nbytes`` to the device's ledger."""
        page.values, page.cached_bytes, self._cache[page] = values, nbytes, None
        self._cached_bytes += nbytes
        self._ledger.charge(nbytes, overdraw=True)

    def _uncache(self, page: Page) -> None:
        """Drop a page from the cache without writing it back."""
        self._cached_bytes -= page.cached_bytes
        self._ledger.release(page.cached_bytes)
        page.values, page.cached_bytes, page.dirty, page.exports = None, 0, False, []
        del self._cache[page]

    def _make_room(self, nbytes: int, kept: Sequence[Page]) -> None:
        """Evict the least recently used pages until ``nbytes`` fit the budget, if possible.

        Pages that are ``kept``, or behind a pointer or a numpy array, stay even if that passes the
        budget.
        """
        if self._cached_bytes + nbytes <= self._budget_bytes:
            return
        spared = {*kept, *self._pointed_at}
        for page in [page for page in self._cache if page.cached_bytes and page not in spared]:
            if all(array() is None for array in page.exports):
                self._evict(page)
            if self._cached_bytes + nbytes <= self._budget_bytes:
                return

    def _evict(self, page: Page) -> None:
        self._write_back(page)
        self._uncache(page)

    def _write_back(self, page: Page) -> None:
        """Write a dirty page to its backing, or to the store if it has no writable backing."""
        if not page.dirty:
            return
        assert page.values is not None and self._changed is not None
        if page.is_master and page.owner is not None:
            self._changed.append(page.owner)
        if page.backing is not None and page.backing.write is None:
            page.backing = None
        if not page.cached_bytes:
            return
        if page.backing is None or page.backing.write is None:
            self.store.write(page, page.values)
        else:
            page.backing.write(page.values)

    def collect(self) -> None:
        """Free the pages that no tensor refers to, after writing any edits to their backings."""
        while self._dropped:
            page = self._dropped.popleft()
            if page in self._cache and page.backing is not None:
                self._write_back(page)
            self.abandon(page)
            self.store.free(page)

    # --- Making and changing pages ---

    def track(self, page: Page) -> PageRef:
        """Return a handle for a new page, whose end queues the page for ``collect``."""
        reference = PageRef(self, page)
        weakref.finalize(reference, self._dropped.append, page).atexit = False
        return reference

    def add(self, values: Tensor, owner: Slot | None = None) -> PageRef:
        """Make a page of flat ``values`` that nothing else uses, and return its handle.

        Without an ``owner``, it gets that of the page used last. Outside a session it is stored at
        once.
        """
        page = Page(len(values), values.dtype, owner or self._owner)
        if self.in_session:
            self._make_room(page.nbytes, ())
            self._cache_values(page, values, page.nbytes)
            page.dirty = True
        else:
            self.collect()
            self.store.write(page, values)
        return self.track(page)

    def edited(self, page: Page, *, by_pointer: bool = False) -> None:
        """Mark a page dirty.

        ``by_pointer`` also spares it from eviction, for a kernel yet to launch.
        """
        page.dirty = self.has_written = True
        if by_pointer and page not in self._pointed_at:
            self._pointed_at.append(page)

    def rebind(self, page: Page, backing: Backing | None, *, flush: bool = False) -> None:
        """Keep a page's values, but store them in ``backing``, or the store, from now on.

        Collective.

        With ``flush``, its edits so far also go to the old place.
        """
        with self.using([page]):
            assert page.values is not None
            if flush:
                self._write_back(page)
            values = page.values if page.cached_bytes else page.values.clone()
            self._uncache(page)
            self.store.free(page)
            page.backing = backing
            self._make_room(page.nbytes, ())
            self._cache_values(page, values, page.nbytes)
            self.edited(page)

    def abandon(self, page: Page) -> None:
        """Drop a page that nothing refers to from the cache, without writing it back."""
        if page in self._cache:
            self._uncache(page)
