"""Where pages are kept between uses: split evenly over the ranks, and always on a ledger."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk
from overbrim.config import format_size
from overbrim.distributed.group import Group
from overbrim.errors import OverbrimError
from overbrim.memory import arrays
from overbrim.memory.arrays import Array
from overbrim.memory.tiers import Tiers
from overbrim.optim.paging.page import Page
from overbrim.optim.pinning import StatePinner
from overbrim.placement import Tier


class PageStore:
    """Stores each rank's part of a page in its owner's shard, within the bytes reserved there.

    A page that does not fit is *spilled*: it gets its own allocation on the host or the disk. Only
    the thread that runs the model uses this class, and ranks may place a page differently.
    """

    def __init__(self, tiers: Tiers, group: Group, reserved_bytes: dict[Chunk, int]) -> None:
        self._tiers, self.group, self._reserved_bytes = tiers, group, reserved_bytes
        self._in_shards: dict[Page, Chunk] = {}
        self._held_bytes = Counter[Chunk]()
        self._spilled: dict[Page, tuple[Array, Tier]] = {}
        self._pinner, self._warned = StatePinner(tiers.runtime), False

    def span(self, page: Page) -> slice:
        """Return the range of a page that this rank stores, at the start of its array."""
        first = self._part_numel(page) * self.group.rank
        return slice(min(first, page.numel), min(first + self._part_numel(page), page.numel))

    def _part_numel(self, page: Page) -> int:
        """Return the length of each rank's array for a page, padding included."""
        return -(-page.numel // self.group.size)

    def _part_bytes(self, page: Page) -> int:
        return self._part_numel(page) * page.dtype.itemsize

    def array(self, page: Page) -> Array:
        """Return this rank's array for a stored page. Raise if its optimizer was replaced."""
        if page in self._spilled:
            return self._spilled[page][0]
        chunk = self._in_shards.get(page)
        if chunk is None or page not in chunk.shard.optimizer_state:
            raise OverbrimError(
                "This tensor was the state of an optimizer that has been replaced, and its values "
                "are gone. Take optimizer.state_dict() before that."
            )
        chunk.shard.wait_for_update()  # It raises if a step was left half done.
        return chunk.shard.optimizer_state[page]

    def in_place(self, page: Page) -> bool:
        """Return whether the stored array is the whole page, on the device."""
        chunk = self._in_shards.get(page)
        return chunk is not None and chunk.shard.tier is Tier.DEVICE and self.group.size == 1

    def read(self, page: Page) -> Tensor:
        """All-gather a page on the device, or return its array if that is whole and there."""
        if self.in_place(page):
            return arrays.in_memory(self.array(page))
        numel = self._part_numel(page) * self.group.size
        whole = torch.empty(numel, dtype=page.dtype, device=self._tiers.device.where)
        arrays.copy(self.group.part(whole), self.array(page))
        self.group.all_gather(whole)
        return whole[: page.numel]

    def write(self, page: Page, values: Tensor) -> None:
        """Store this rank's part of a whole page's ``values``."""
        mine = values[self.span(page)]
        arrays.write(self.allocate(page), slice(0, len(mine)), mine)

    def allocate(self, page: Page) -> Array:
        """Return a page's array. A new one goes in the owner's shard, or is spilled."""
        if page in self._in_shards or page in self._spilled:
            return self.array(page)
        numel, nbytes = self._part_numel(page), self._part_bytes(page)
        if (chunk := self._chunk_with_room(page)) is not None:
            array = chunk.shard.state_array(page, numel, page.dtype)
            self._in_shards[page] = chunk
            self._held_bytes[chunk] += nbytes
            return array
        tier = self._tiers.off_device_tier_for(nbytes) or self._over_budget()
        array = self._tiers.uncharged_zeros(tier, numel, page.dtype)
        self._tiers.ledger(tier).charge(nbytes, overdraw=True)
        self._spilled[page] = array, tier
        return array

    def _chunk_with_room(self, page: Page) -> Chunk | None:
        """Return the chunk of a page's owner if its reserve has room for the page, or else None."""
        if page.owner is None or (chunk := page.owner.chunk) not in self._reserved_bytes:
            return None
        fits = self._held_bytes[chunk] + self._part_bytes(page) <= self._reserved_bytes[chunk]
        return chunk if fits else None

    def _over_budget(self) -> Tier:
        """Warn once, and spill beyond the host's budget: raising mid-step would lose the run."""
        if not self._warned:
            self._warned = True
            warnings.warn(
                "The optimizer keeps more tensors than the plan expected, and they pass the "
                f"host's budget of {format_size(self._tiers.on_host.budget_bytes)}. Raise "
                "host_memory, or set disk_dir and state='disk'.",
                stacklevel=2,
            )
        return Tier.HOST

    def free(self, page: Page) -> None:
        """Release a page's array, if it has one."""
        if (chunk := self._in_shards.pop(page, None)) is not None:
            chunk.shard.optimizer_state.pop(page, None)
            self._held_bytes[chunk] -= self._part_bytes(page)
        elif page in self._spilled:
            self._tiers.ledger(self._spilled.pop(page)[1]).release(self._part_bytes(page))

    def free_all(self) -> None:
        for page in [*self._in_shards, *self._spilled]:
            self.free(page)

    def fit_reserves(self, resize: Callable[[Chunk, int, int], bool], complete: set[Chunk]) -> None:
        """Resize each shard's reserve to its pages, move spilled ones in, and pin host arrays.

        ``resize`` is ``Migrator.resize_state``. A reserve shrinks only for ``complete`` chunks,
        all of whose parameters have been stepped. Shrinking comes first, to make room.
        """
        needed, spilled = self._held_bytes.copy(), defaultdict[Chunk, list[Page]](list)
        for page in self._spilled:
            if page.owner is not None:
                needed[page.owner.chunk] += self._part_bytes(page)
                spilled[page.owner.chunk].append(page)
        changes = {chunk: needed[chunk] - held for chunk, held in self._reserved_bytes.items()}
        for chunk, more_bytes in sorted(changes.items(), key=lambda change: change[1]):
            wanted = more_bytes > 0 or (more_bytes < 0 and chunk in complete)
            in_tier = (p for p in spilled[chunk] if self._spilled[p][1] is chunk.shard.tier)
            if wanted and resize(chunk, more_bytes, sum(map(self._part_bytes, in_tier))):
                self._reserved_bytes[chunk] += more_bytes
            for page in spilled[chunk]:
                if self._chunk_with_room(page) is not None:
                    values = arrays.read(self.array(page))
                    self.free(page)
                    arrays.write(self.allocate(page), arrays.ALL, values)
        for page in [*self._in_shards, *self._spilled]:
            self._pinner.pin(self.array(page))
