"""``optimizer.state`` of a prepared optimizer: plain dicts of plain tensors, made on demand.

A parameter's state is gathered when it is looked up, and is then *lent*: it is copied back to the
shards before each step or save, and refreshed after each step while the user holds it.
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
    """Return the reference count of ``container[key]``, to compare with ``_UNSHARED``."""
    return sys.getrefcount(container[key])


_UNSHARED = _references({0: object()}, 0)


def _is_in_use(lent: dict[Tensor, dict[str, Any]], param: Tensor) -> bool:
    """Return whether the user holds a parameter's lent dict, a tensor in it, or a view of one."""
    if _references(lent, param) > _UNSHARED:
        return True
    state = lent[param]
    return any(
        _references(state, key) > _UNSHARED or internals.has_views(state[key])
        for key in state
        if isinstance(state[key], Tensor)
    )


class OptimizerState(MutableMapping[Tensor, Any]):
    """A mapping over sharded state. A lookup is collective; ``len``, ``in`` and keys are not."""

    def __init__(self, optimizer_step: OptimizerStep, groups: list[dict[str, Any]]) -> None:
        self.optimizer_step, self._groups = optimizer_step, groups
        self._engine, self._lent = optimizer_step.engine, optimizer_step.lent

    def __iter__(self) -> Iterator[Tensor]:
        """Iterate over the parameters that have state, in the order of the groups."""
        return iter([p for group in self._groups for p in group["params"] if p in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, param: Any) -> bool:
        known = self._engine.owner_of(param) is not None
        return known and not self.optimizer_step.is_empty(param)

    def __getitem__(self, param: Tensor) -> dict[str, Any]:
        """Gather and lend a parameter's state.

        As in torch, one without state gets an empty dict.
        """
        self._check_key(param)
        if param not in self._lent:
            self._release_unused()
            self._lent[param] = self._assemble(param) if param in self else {}
        return self._lent[param]

    def __setitem__(self, param: Tensor, state: dict[str, Any]) -> None:
        """Check ``state``, and treat it as lent. It reaches the shards by the next step."""
        self._check_key(param)
        self._release_unused()
        if state:
            self.optimizer_step.check_state(param, state)
        self._lent[param] = state

    def __delitem__(self, param: Tensor) -> None:
        """Clear a parameter's state in this rank's shard."""
        if param not in self and param not in self._lent:
            raise KeyError(param)
        with internals.plain_torch():
            self.optimizer_step.load_whole_state(param, {})

    def get(self, param: Tensor, default: Any = None) -> Any:
        """Return a parameter's state, or ``default`` if it has none. No entry is created."""
        return super().get(param) if param in self else default

    def pop(self, param: Tensor, *default: Any) -> Any:
        return default[0] if default and param not in self else super().pop(param)

    def setdefault(self, param: Tensor, default: Any = None) -> Any:
        if param not in self:
            self[param] = default
        return self[param]

    def clear(self) -> None:
        """Clear every parameter's state, lent or in the shards."""
        for param in {*self, *self._lent}:
            del self[param]

    def copy(self) -> dict[Tensor, Any]:
        return dict(self)

    def __repr__(self) -> str:
        return f"<the sharded state of {len(self)} parameters>"

    def follow_step(self) -> None:
        """After a step, refresh in place the lent state that the user holds, and forget the rest.

        Collective, if the user holds any.
        """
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
        """Gather a copy of a parameter's state on the device, in a barrier if it is sharded."""
        owner = self._engine.owner_of(param)
        assert owner is not None
        if self._engine.slot_of(param) is None:
            return self.optimizer_step.whole_state(param, param.device)
        with self._engine.at_rest(f"a use of optimizer.state[{owner.name}]", []):
            state = self.optimizer_step.whole_state(param, self._engine.where)
        # Take ``.data``: torch's own state tensors are not views, and views refuse some edits.
        return {key: x.data if type(x) is Tensor else x for key, x in state.items()}

    def _release_unused(self) -> None:
        """Store and free recently lent state that the user has dropped.

        Only the last four are checked, or a loop over all parameters would be quadratic. A step
        checks all.
        """
        for param in list(itertools.islice(reversed(self._lent), 4)):
            if not _is_in_use(self._lent, param):
                with contextlib.suppress(InvalidInput):  # The user may still be filling it.
                    self.optimizer_step.store_lent(param)
                    del self._lent[param]

    def _check_key(self, param: object) -> None:
        """Raise unless ``param`` is a parameter of the prepared model."""
        if not isinstance(param, Tensor) or self._engine.owner_of(param) is None:
            raise Unsupported(
                "The keys of a prepared optimizer's state are the model's parameters. Keep other "
                "values in optimizer.param_groups."
            )
