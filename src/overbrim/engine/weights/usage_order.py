"""Predict the next chunks, for prefetching, from those that followed the present ones last time.

A wrong prediction costs a transfer, never a result.
"""

from __future__ import annotations

from collections.abc import Sequence

_Use = tuple[int, bool]  # a chunk, and whether backward used it
_STEP: _Use = (-1, False)
_HORIZON = 64


class UsageOrder:
    """A history of chunk uses, and a cursor at the past use that best matches the latest one.

    It has no lock: forward's thread and autograd's take turns. Between calls, ``_seen`` maps each
    use, and each pair of consecutive uses, to its last position in the history.
    """

    def __init__(self, chunks: Sequence[int]) -> None:
        guess = [(c, False) for c in chunks] + [(c, True) for c in reversed(chunks)]
        # Enough for a few steps of many micro-batches each.
        self._longest = 256 * (len(chunks) + 1)
        self._restart([_STEP, *guess, _STEP])

    def _restart(self, uses: list[_Use]) -> None:
        self._history = uses[:1]
        self._seen: dict[object, int] = {}
        self._cursor = 0
        for use in uses[1:]:
            self._append(use)

    def _append(self, use: _Use) -> None:
        self._seen[self._history[-1], use] = self._seen[use] = len(self._history)
        self._history.append(use)

    def use(self, chunk: int, backward: bool) -> bool:
        """Record a use. Return whether it differs from the one before."""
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
        self.use(*_STEP)

    def upcoming(self) -> list[int]:
        """Return the chunks expected before the next step, soonest first."""
        ahead = self._history[self._cursor + 1 : self._cursor + 1 + _HORIZON]
        if _STEP in ahead:
            ahead = ahead[: ahead.index(_STEP)]
        return list(dict.fromkeys(chunk for chunk, _ in ahead))
