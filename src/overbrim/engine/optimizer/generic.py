"""The methods of a prepared optimizer of an unknown class, which runs its own code."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ContextDecorator, ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from overbrim.chunks.chunk import Slot
from overbrim.engine.optimizer.generic_update import GenericUpdater
from overbrim.engine.optimizer.prepared import PreparedOptimizer
from overbrim.optim.paging.tensor import COPY_TO_HOST
from overbrim.optim.support import bare_step, check_one_kind, one_tensor_at_a_time, params_of


class GenericOptimizer(PreparedOptimizer):
    """An optimizer that keeps its own ``step``, ``state`` and attributes, on paged tensors."""

    _overbrim_own_step: Callable[..., Any]

    def _overbrim_check_new(self, slots: Sequence[Slot]) -> None:
        """On several ranks, also refuse a mixture of sharded and ignored parameters."""
        if self.engine.world_size > 1:
            check_one_kind(self, self.engine.locals, local=self._overbrim_update.local)
        super()._overbrim_check_new(slots)

    @property
    def _overbrim_update(self) -> GenericUpdater:
        assert self.optimizer_step.generic is not None
        return self.optimizer_step.generic

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the class's own ``step`` on the masters, inside the step's barrier.

        The model cannot run there, so a closure is run beforehand, and the optimizer gets a
        stand-in that returns its loss. A nested call goes straight to the class's ``step``.
        """
        update = self._overbrim_update
        if update.is_stepping:
            return self._overbrim_own_step(*args, **kwargs)
        closure, loss = args[0] if args and callable(args[0]) else kwargs.get("closure"), None
        if closure is not None:
            with update.suspended(), torch.enable_grad():
                loss = closure()
            replay = update.replaying(loss, type(self).__name__)
            if "closure" in kwargs:
                kwargs["closure"] = replay
            else:
                args = (replay, *args[1:])

        def own_step() -> None:
            nonlocal loss
            with one_tensor_at_a_time(self):
                loss = self._overbrim_own_step(*args, **kwargs)

        with update.suspended(), self._overbrim_stepping():
            try:
                update.own_step = own_step
                self.optimizer_step.step(self.param_groups)
            finally:
                update.own_step = None  # The closure would keep the optimizer and loss alive.
            update.assign_grads()
        return loss

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return a copy of the optimizer's own state dict, unsharded and on the CPU. Collective."""
        with self._overbrim_update.method("optimizer.state_dict"):
            state = super().state_dict(*args, **kwargs)
        # Do not copy the parameters, which the optimizer may use as keys.
        return copy.deepcopy(state, {COPY_TO_HOST: True} | {id(p): p for p in params_of(self)})

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load a plain or a prepared optimizer's state dict, and page its tensors. Collective."""
        # Copy it, since its tensors are about to be paged in place and the caller's must stay
        # plain.
        state_dict = copy.deepcopy(state_dict, {id(p): p for p in params_of(self)})
        with self._overbrim_update.method("optimizer.load_state_dict"):
            result = super().load_state_dict(state_dict, *args, **kwargs)
        self._overbrim_update.page_existing_state(self)
        return result


def wrap_own_methods(kind: type[Optimizer]) -> dict[str, Any]:
    """Keep the class's own ``step``, and make its other own methods run on the masters."""
    members = {"_overbrim_own_step": bare_step(kind)}
    for name in set(dir(kind)) - set(dir(GenericOptimizer)):
        method = inspect.getattr_static(kind, name)
        if inspect.isfunction(method) and not name.startswith("__"):
            members[name] = _on_masters(name, method)
    return members


def _on_masters(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a generic optimizer's own method, such as ``eval``, so that it sees the masters.

    If the method is a ``contextmanager``, its entry and exit see them too, but not the block
    between.
    """

    @contextmanager
    def managed(update: GenericUpdater, manager: Any) -> Iterator[Any]:
        def leave(*error: Any) -> Any:
            with update.method(f"optimizer.{name}"):
                return manager.__exit__(*error)

        with update.method(f"optimizer.{name}"):
            value = manager.__enter__()
        with ExitStack() as stack:
            stack.push(leave)
            yield value

    @functools.wraps(method)
    def call(self: GenericOptimizer, *args: Any, **kwargs: Any) -> Any:
        with self._overbrim_update.method(f"optimizer.{name}"), one_tensor_at_a_time(self):
            result = method(self, *args, **kwargs)
        from_generator = isinstance(result, ContextDecorator) and hasattr(result, "gen")
        return managed(self._overbrim_update, result) if from_generator else result

    return call
