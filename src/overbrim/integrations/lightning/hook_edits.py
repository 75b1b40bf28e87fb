"""Checkpoint hooks get a ``state_dict`` of lazy tensors. Find out what they did to it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from overbrim import lazy
from overbrim.checkpoints.reader import Reader
from overbrim.checkpoints.serialization import StoredTensor, decode
from overbrim.lazy.storage import lazy_storage_of
from overbrim.platform.torch_private import internals


class ShownWeights:
    """A ``state_dict`` as the hooks were given it."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._given = {key: (value, _history(value)) for key, value in state.items()}

    def keys(self) -> set[str]:
        return set(self._given)

    def additions(self, state: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """Return the entries that the hooks added, or None if they changed or removed any."""
        if state is None:
            return None
        for key, (value, history) in self._given.items():
            if key not in state or state[key] is not value or _history(value) != history:
                return None
        return {key: value for key, value in state.items() if key not in self._given}


def _history(value: Any) -> object:
    """Any edit changes this: for a lazy tensor, also one through ``.data``."""
    if lazy.is_lazy(value):
        return lazy_storage_of(value).version
    return internals.version(value) if isinstance(value, Tensor) else None


def saved_weights(folder: Path) -> dict[str, Any]:
    """Return the ``state_dict`` in a folder of ``overbrim.save``, with lazy parameters."""
    reader = Reader(folder)

    def defer(stored: StoredTensor) -> Tensor:
        return lazy.deferred(functools.partial(reader.whole, stored), stored.shape, stored.dtype)

    try:
        reader.index()
        metadata = reader.metadata(0)
        params = {key: decode(value, defer) for key, value in metadata["parameters"].items()}
        return params | {key: decode(each, reader.whole) for key, each in metadata["state"].items()}
    except Exception:
        reader.verify(0, 1)  # ``load`` checks the bytes only later. This names a damaged file.
        raise
