"""Predict the next chunks to prefetch, from those that followed the current one last time.

A wrong prediction wastes a transfer, and never changes a result.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

_Use = tuple[int, bool]  # a chunk's index, and whether backward used it
_STEP: _Use = (-1, False)
_HORIZON = 64


class UsageOrder:
    """A history of chunk uses, and a cursor at the past use that best matches the latest one.

    It has no lock: forward's thread and autograd's take turns. Between calls, ``_seen`` maps each
    use, and each pair of consecutive uses, to its last position in the history.
    """

    def __init__(self, chunks: Sequence[int]) -> None:
        """Seed the history with one step: the chunks in order, and then reversed for backward."""
        guess = [(c, False) for c in chunks] + [(c, True) for c in reversed(chunks)]
        # Enough for a few steps of many micro-batches each.
        self._longest = 256 * (len(chunks) + 1)
        self._restart([_STEP, *guess, _STEP])

    def _restart(self, uses: list[_Use]) -> None:
        """Replace the history with ``uses``, and put the cursor at its start."""
        self._history = uses[:1]
        self._seen: dict[object, int] = {}
        self._cursor = 0
        for use in uses[1:]:
            self._append(use)

    def _append(self, use: _Use) -> None:
        """Add a use to the history, and index it both alone and with its predecessor."""
        self._seen[self._history[-1], use] = self._seen[use] = len(self._history)
        self._history.append(use)

    def use(self, chunk: int, backward: bool) -> bool:
        """Record a use and move the cursor to match. Return False if it repeats the last use.

        The cursor advances if it predicted this use. Otherwise it jumps to the last time that this
        use followed the same predecessor, or else to the last time that it happened at all.
        """
        use = chunk, backward
        if use == self._history[-1]:
            return False
        if len(self._history) >= self._longest:
            self._restart(self._history[self._longest // 2 :])
        if self._history[self._cursor + 1 : self._cursor + 2] == [use]:
            self._cursor += 1
        else:
            after_same = self._seen.get((self._history[-1], use))
            self._cursor = after_same or self._seen.get(use, self._cursor)
        self._append(use)
        return True

    def step(self) -> None:
        """Record an optimizer step, at which ``upcoming`` stops."""
        self.use(*_STEP)

    def upcoming(self) -> list[int]:
        """Return the indices of the chunks expected before the next step, soonest first."""
        ahead = self._history[self._cursor + 1 : self._cursor + 1 + _HORIZON]
        if _STEP in ahead:
            ahead = ahead[: ahead.index(_STEP)]
        return list(dict.fromkeys(map(itemgetter(0), ahead)))
