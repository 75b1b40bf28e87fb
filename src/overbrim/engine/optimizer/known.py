"""The methods of a prepared optimizer whose update rule Overbrim knows, such as AdamW."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from overbrim.engine.optimizer.prepared import PreparedOptimizer, give_state_to
from overbrim.engine.optimizer.state import OptimizerState
from overbrim.errors import InvalidInput
from overbrim.optim.support import params_of


class KnownOptimizer(PreparedOptimizer):
    """An optimizer whose ``step`` our updaters replace. Its state lives in the shards."""

    _whole_state: dict[Tensor, Any] | None = None  # see ``_with_plain_state``

    @property
    def state(self) -> Any:
        """A mapping that gathers each parameter's state on demand."""
        if self._whole_state is not None:
            return self._whole_state
        return OptimizerState(self.optimizer_step, self.param_groups)

    @state.setter
    def state(self, states: Mapping[Tensor, Any]) -> None:
        if getattr(states, "optimizer_step", None) is not self.optimizer_step:
            sharded = self.state
            for param in params_of(self):
                sharded[param] = states.get(param, {})

    @contextmanager
    def _with_plain_state(self, states: dict[Tensor, Any]) -> Iterator[None]:
        """Make ``self.state`` the plain dict ``states`` for the block, for torch's own methods."""
        self._whole_state = states
        try:
            yield
        finally:
            self._whole_state = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run the closure, if any, then update the shards, and return the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._overbrim_stepping():
            self.optimizer_step.step(self.param_groups)
            self.state.follow_step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state on the CPU, as a plain optimizer would. Collective."""
        with self.optimizer_step.engine.at_rest("optimizer.state_dict", []):
            states = {param: self.optimizer_step.whole_state(param) for param in params_of(self)}
        with self._with_plain_state({param: state for param, state in states.items() if state}):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state dict of a plain or a prepared optimizer into the shards. Collective."""
        saved, params = state_dict["param_groups"], params_of(self)
        if [len(g["params"]) for g in saved] != [len(g["params"]) for g in self.param_groups]:
            raise InvalidInput(
                "The saved optimizer has other parameter groups than this one. Build the groups "
                "as they were when it was saved."
            )
        states = [state_dict["state"].get(key, {}) for group in saved for key in group["params"]]
        for param, state in zip(params, states, strict=True):
            self.optimizer_step.check_state(param, state)
        give_state_to(self, [param for param, state in zip(params, states, strict=True) if state])
        # Give torch only the groups' settings, since it would cast the state to each parameter's
        # dtype.
        with self._with_plain_state({}):
            super().load_state_dict({"state": {}, "param_groups": saved})
        with self.optimizer_step.engine.at_rest("optimizer.load_state_dict", []):
            for param, state in zip(params, states, strict=True):
                self.optimizer_step.load_whole_state(param, state)
