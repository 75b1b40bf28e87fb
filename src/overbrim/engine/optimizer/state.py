"""``optimizer.state`` of a prepared optimizer: ordinary dicts of ordinary tensors, made on demand.

A parameter's state is assembled when it is looked up, and is then *lent*: it goes back into the
shards before each step or save, and follows each step for as long as the program refers to it.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor

from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform.torch_private import internals


def _references(container: dict[Any, Any], key: Any) -> int:
    return sys.getrefcount(container[key])


_UNSHARED = _references({0: object()}, 0)


def _is_in_use(lent: dict[Tensor, dict[str, Any]], param: Tensor) -> bool:
    if _references(lent, param) > _UNSHARED:
        return True
    state = lent[param]
    return any(
        _references(state, key) > _UNSHARED or internals.has_views(state[key])
        for key in state
        if isinstance(state[key], Tensor)
    )


class OptimizerState(MutableMapping[Tensor, Any]):
    """Looking up a parameter is collective. ``len``, ``in`` and the keys are not."""

    def __init__(self, optimizer_step: OptimizerStep, groups: list[dict[str, Any]]) -> None:
        self.optimizer_step, self._groups = optimizer_step, groups
        self._engine, self._lent = optimizer_step.engine, optimizer_step.lent

    def __iter__(self) -> Iterator[Tensor]:
        return iter([p for group in self._groups for p in group["params"] if p in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, param: Any) -> bool:
        known = self._engine.owner_of(param) is not None
        return known and not self.optimizer_step.is_empty(param)

    def __getitem__(self, param: Tensor) -> dict[str, Any]:
        """As in torch's ``defaultdict``, a parameter with no state yet gets an empty dict."""
        self._check_key(param)
        if param not in self._lent:
            self._release_unused()
            self._lent[param] = self._assemble(param) if param in self else {}
        return self._lent[param]

    def __setitem__(self, param: Tensor, state: dict[str, Any]) -> None:
        self._check_key(param)
        self._release_unused()
        if state:
            self.optimizer_step.check_state(param, state)
        self._lent[param] = state

    def __delitem__(self, param: Tensor) -> None:
        if param not in self and param not in self._lent:
            raise KeyError(param)
        with internals.plain_torch():
            self.optimizer_step.load_whole_state(param, {})

    def get(self, param: Tensor, default: Any = None) -> Any:
        return super().get(param) if param in self else default

    def pop(self, param: Tensor, *default: Any) -> Any:
        return default[0] if default and param not in self else super().pop(param)

    def setdefault(self, param: Tensor, default: Any = None) -> Any:
        if param not in self:
            self[param] = default
        return self[param]

    def clear(self) -> None:
        for param in {*self, *self._lent}:
            del self[param]

    def copy(self) -> dict[Tensor, Any]:
        return dict(self)

    def __repr__(self) -> str:
        return f"<the sharded state of {len(self)} parameters>"

    def follow_step(self) -> None:
        """After a step, bring what the program still has up to date. Collective, if it has any."""
        for param in list(self._lent):
            in_use, state = _is_in_use(self._lent, param), self._lent.pop(param)
            if not in_use:
                continue
            with internals.plain_torch():
                for key, value in self._assemble(param).items():
                    old = state.get(key)
                    same = isinstance(old, Tensor) and old.shape == getattr(value, "shape", None)
                    state[key] = state[key].copy_(value) if same else value
            self._lent[param] = state

    def _assemble(self, param: Tensor) -> dict[str, Any]:
        owner = self._engine.owner_of(param)
        assert owner is not None
        if self._engine.slot_of(param) is None:
            return self.optimizer_step.whole_state(param, param.device)
        with self._engine.at_rest(f"a use of optimizer.state[{owner.name}]", []):
            state = self.optimizer_step.whole_state(param, self._engine.where)
        # torch's own are not views, which refuse some edits.
        return {key: x.data if type(x) is Tensor else x for key, x in state.items()}

    def _release_unused(self) -> None:
        """The latest few only: all of them each time would be quadratic. A step looks at all."""
        for param in list(itertools.islice(reversed(self._lent), 4)):
            if not _is_in_use(self._lent, param):
                with contextlib.suppress(InvalidInput):  # It may be only half built.
                    self.optimizer_step.store_lent(param)
                    del self._lent[param]

    def _check_key(self, param: object) -> None:
        if not isinstance(param, Tensor) or self._engine.owner_of(param) is None:
            raise Unsupported(
                "The keys of a prepared optimizer's state are the model's parameters. Keep other "
                "values in optimizer.param_groups."
            )
