"""The user's optimizer after ``prepare``: the same object, so its schedulers keep working."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.engine.engine import Engine
from overbrim.engine.optimizer_state import OptimizerState
from overbrim.engine.optimizer_step import OptimizerStep
from overbrim.engine.params import registry
from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform import signals
from overbrim.platform.torch_private import internals


class PreparedOptimizer(Optimizer):
    """Mixed into the optimizer's class."""

    optimizer_step: OptimizerStep
    _whole_state: dict[Tensor, Any] | None = None  # only while torch's own methods need it

    @property
    def engine(self) -> Engine:
        return self.optimizer_step.engine

    @property
    def state(self) -> Any:
        if self._whole_state is not None:
            return self._whole_state
        return OptimizerState(self.optimizer_step, self.param_groups)

    @state.setter
    def state(self, states: Mapping[Tensor, Any]) -> None:
        if getattr(states, "optimizer_step", None) is not self.optimizer_step:
            sharded = self.state
            for param in self._params():
                sharded[param] = states.get(param, {})

    @contextmanager
    def _showing(self, states: dict[Tensor, Any]) -> Iterator[None]:
        self._whole_state = states
        try:
            yield
        finally:
            self._whole_state = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        vars(self)[internals.OPTIMIZER_HAS_STEPPED] = True
        timeline = self.optimizer_step.engine.timeline
        with signals.deferred, timeline.wait("update", "optimizer.step"):
            self.optimizer_step.step(self.param_groups)
            self.state.follow_step()
        timeline.stepped()
        return loss

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run ``loss.backward()`` with the loss scale, which ``precision="fp16"`` requires.

        Args:
            loss: A scalar that has a graph.
            **options: Passed on to ``Tensor.backward``, such as ``retain_graph``.

        Raises:
            RankFailure: Another rank died or stalled.

        Example:
            >>> optimizer.backward(model(**batch).loss)
            >>> optimizer.step()
        """
        engine = self.optimizer_step.engine
        with engine.grad_hooks.scaled():
            (loss if engine.scale is None else loss.float() * engine.scale.value).backward(
                **options
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise Unsupported(
            "add_param_group is not supported after prepare. Add the group before prepare, and "
            "freeze its parameters afterwards until they should train."
        )

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state on the CPU, as a plain optimizer would. Collective."""
        with self.optimizer_step.engine.at_rest("optimizer.state_dict", []):
            states = {param: self.optimizer_step.whole_state(param) for param in self._params()}
        with self._showing({param: state for param, state in states.items() if state}):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the state of a plain or a prepared optimizer. Collective."""
        saved, params = state_dict["param_groups"], self._params()
        if [len(g["params"]) for g in saved] != [len(g["params"]) for g in self.param_groups]:
            raise InvalidInput(
                "The saved optimizer has other parameter groups than this one. Build the groups "
                "as they were when it was saved."
            )
        states = [state_dict["state"].get(key, {}) for group in saved for key in group["params"]]
        for param, state in zip(params, states, strict=True):
            self.optimizer_step.check_state(param, state)
        # torch would cast the state to the working dtype, so it gets the settings only.
        with self._showing({}):
            super().load_state_dict({"state": {}, "param_groups": saved})
        with self.optimizer_step.engine.at_rest("optimizer.load_state_dict", []):
            for param, state in zip(params, states, strict=True):
                self.optimizer_step.load_whole_state(param, state)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer_step": self.optimizer_step}  # Its engine refuses, with the reason.


@functools.cache
def _prepared_class(kind: type) -> type[PreparedOptimizer]:
    step: Any = Optimizer.profile_hook_step(PreparedOptimizer.step)
    step.hooked = True
    return type(kind.__name__, (PreparedOptimizer, kind), {"step": step, "__module__": __name__})


def convert(optimizer: Optimizer, optimizer_step: OptimizerStep) -> None:
    """Move any state the optimizer already has into the shards, and take over its methods."""
    for param in list(optimizer.state):
        state = optimizer.state.pop(param)
        with internals.no_subclasses():
            values = {k: lazy.compute(v) if lazy.is_lazy(v) else v for k, v in state.items()}
            optimizer_step.load_whole_state(param, values)
    # A scheduler wraps the old class's step, which would now update nothing.
    wrapped = vars(optimizer).pop("step", None)
    kind: type = type(optimizer)
    optimizer.__class__ = _prepared_class(kind)
    vars(optimizer)["optimizer_step"] = optimizer_step
    # Or GradScaler would leave its unscaling to a fused kernel that never runs.
    vars(optimizer)[internals.STEP_UNSCALES] = False
    if wrapped is not None:
        vars(optimizer)["step"] = _step_for_scheduler(optimizer)


def _step_for_scheduler(optimizer: Optimizer) -> Callable[..., Any]:
    reference = weakref.WeakMethod(optimizer.step)

    def step(*args: Any, **kwargs: Any) -> Any:
        method = reference()
        assert method is not None
        return method(*args, **kwargs)

    vars(step)[internals.STEP_KNOWN_TO_SCHEDULER] = True
    return step


def _refuse_unprepared(optimizer: Optimizer, *_: Any) -> None:
    if isinstance(optimizer, PreparedOptimizer) or not registry.by_param:
        return
    # A parameter added to a sharded model is not averaged, so its ranks would drift apart.
    added = {
        id(param): name
        for model, local_ids in registry.sharded.items()
        for name, param in model.named_parameters()
        if id(param) not in local_ids
    }
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        slot = registry.by_param.get(id(param))
        if slot is not None or id(param) in added:
            name = slot.name if slot else added[id(param)]
            raise Unsupported(
                f"This {type(optimizer).__name__} holds {name} of a prepared model, but was "
                "not given to prepare, so it cannot train it. Make the optimizer first, and call "
                "prepare(model, optimizer); several go in a list."
            )


@functools.cache
def refuse_unprepared_optimizers() -> None:
    internals.register_optimizer_step_pre_hook(_refuse_unprepared)
