"""What a registration returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self


class Handle:
    """Removes hooks, by ``remove()`` or at the end of a ``with`` block.

    ``on_gradient`` and ``on_modules`` return one. Dropping it does not remove the hooks.

    Example:
        >>> handle = hooks.on_modules(model, before_forward=print)
        >>> handle.remove()
    """

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove: Callable[[], None] | None = remove

    def remove(self) -> None:
        """Stop the hooks, for graphs that already exist too. A second call does nothing."""
        remove, self._remove = self._remove, None
        if remove is not None:
            remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
