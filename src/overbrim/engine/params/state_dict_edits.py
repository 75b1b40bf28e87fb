"""``state_dict()`` gives copies. Warn a program that edits them as if they were the weights."""

from __future__ import annotations

import warnings
import weakref

from torch import Tensor

from overbrim.platform.torch_private import internals


class StateDictEdits:
    """Holds the version counters of the copies, and none of their memory."""

    def __init__(self) -> None:
        self._copies: dict[str, tuple[weakref.ref[Tensor], Tensor, int]] = {}

    def given(self, name: str, copy: Tensor) -> None:
        self._check_one(name)
        self._copies[name] = (
            weakref.ref(copy),
            internals.version_probe(copy),
            internals.version(copy),
        )

    def loaded(self, name: str) -> None:
        self._copies.pop(name, None)

    def check(self) -> None:
        for name in list(self._copies):
            self._check_one(name)

    def _check_one(self, name: str) -> None:
        if name not in self._copies:
            return
        copy, probe, version = self._copies[name]
        if internals.version(probe) != version:
            self._copies.clear()
            warnings.warn(
                f"state_dict()[{name!r}] was edited in place, but it is a copy, so the model has "
                "not changed. Edit the parameter itself, or call load_state_dict afterwards.",
                stacklevel=2,
            )
        elif copy() is None:
            del self._copies[name]
