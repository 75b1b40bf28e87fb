"""The user's optimizer after ``prepare``: the same object, so its schedulers keep working."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ContextDecorator, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.chunks.chunk import Slot
from overbrim.engine.engine import Engine
from overbrim.engine.optimizer.state import OptimizerState
from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.engine.placement import unfreezing
from overbrim.engine.weights import registry
from overbrim.errors import InvalidInput, Unsupported
from overbrim.optim.generic_update import GenericUpdate, running_call
from overbrim.optim.paging.tensor import COPY_TO_HOST
from overbrim.optim.support import bare_step, check_one_kind, one_tensor_at_a_time
from overbrim.platform import signals
from overbrim.platform.torch_private import internals


class PreparedOptimizer(Optimizer):
    """Mixed into the optimizer's class."""

    optimizer_step: OptimizerStep

    @property
    def engine(self) -> Engine:
        return self.optimizer_step.engine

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
        """Add a group as torch does. Its parameters may have been frozen so far. Collective.

        Args:
            param_group: ``params``, and any settings that differ from the defaults.

        Raises:
            DoesNotFit: No plan has room for their state. The optimizer is then unchanged.
            Unsupported: One of them is quantized, or, on several ranks, was made after ``prepare``.

        Example:
            >>> optimizer.add_param_group({"params": model.body.requires_grad_().parameters()})
        """
        count = len(self.param_groups)
        super().add_param_group(param_group)
        try:
            self._overbrim_follow_groups()
        except BaseException:
            del self.param_groups[count:]
            raise

    def _overbrim_follow_groups(self) -> None:
        """Make state for what has joined the groups or been unfrozen. Collective, if any has."""
        step, engine = self.optimizer_step, self.optimizer_step.engine
        with internals.no_subclasses():
            strangers = [p for p in params_of(self) if engine.slot_of(p) is None]
            slots = (engine.slot_of(param) for param in params_of(self))
            waiting = [slot for slot in slots if slot and not step.has_state_for(slot)]
            waiting = [s for s in waiting if s.param.requires_grad or s.param.grad is not None]
            unaveraged = [slot for slot in waiting if slot.param.grad is not None]
            unaveraged = [slot for slot in unaveraged if not slot.chunk.format.trainable]
        if newcomers := [param for param in strangers if engine.owner_of(param) is None]:
            unfreezing.check_newcomers(engine, newcomers)
        if waiting or newcomers:
            if step.generic is not None and engine.world_size > 1:
                check_one_kind(self, engine.locals, local=step.generic.local)
            self._overbrim_check_unclaimed(waiting)
            unfreezing.check_grads(engine, unaveraged)
            unfreezing.give_state(step, waiting)
            unfreezing.take_newcomers(engine, newcomers)

    def _overbrim_check_unclaimed(self, slots: Sequence[Slot]) -> None:
        """Optimizers that share a chunk share its arrays, each for parameters of its own."""
        listeners = (reference() for reference in self.engine.before_forward)
        owners = (getattr(listener, "__self__", None) for listener in listeners)
        others = [owner for owner in owners if isinstance(owner, PreparedOptimizer)]
        for other in (o for o in others if o is not self and o.optimizer_step.serves(o)):
            held = set(map(id, params_of(other)))
            for slot in slots:
                if id(slot.param) in held or not other.optimizer_step.is_empty(slot.param):
                    raise Unsupported(
                        f"{slot.name} belongs to {type(other).__name__}, or has state there. Give "
                        "each parameter to one optimizer, once."
                    )

    def _overbrim_before_forward(self) -> None:
        if (call := running_call()) is not None:
            raise Unsupported(
                f"{call} ran the model, whose parameters it sees as their masters. Run forward and "
                "backward in the training loop."
            )
        training = torch.is_grad_enabled() and internals.backward_id() < 0
        if training and self.optimizer_step.serves(self):
            self._overbrim_follow_groups()

    @contextmanager
    def _overbrim_stepping(self) -> Iterator[None]:
        vars(self)[internals.OPTIMIZER_HAS_STEPPED] = True
        timeline = self.optimizer_step.engine.timeline
        with signals.deferred, timeline.wait("update", "optimizer.step"):
            self._overbrim_follow_groups()
            yield
            unfreezing.refresh_hooks(self.optimizer_step)
        timeline.stepped()

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer_step": self.optimizer_step}  # Its engine refuses, with the reason.


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class _KnownOptimizer(PreparedOptimizer):
    """For a class whose update Overbrim knows, and runs on state that lies beside the masters."""

    _whole_state: dict[Tensor, Any] | None = None  # only while torch's own methods need it

    @property
    def state(self) -> Any:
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
    def _showing(self, states: dict[Tensor, Any]) -> Iterator[None]:
        self._whole_state = states
        try:
            yield
        finally:
            self._whole_state = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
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
        with self._showing({param: state for param, state in states.items() if state}):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the state of a plain or a prepared optimizer. Collective."""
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
        # torch would cast the state to the working dtype, so it gets the settings only.
        with self._showing({}):
            super().load_state_dict({"state": {}, "param_groups": saved})
        with self.optimizer_step.engine.at_rest("optimizer.load_state_dict", []):
            for param, state in zip(params, states, strict=True):
                self.optimizer_step.load_whole_state(param, _computed(state))


def _computed(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: lazy.compute(x) if lazy.is_lazy(x) else x for key, x in state.items()}


def give_state_to(optimizer: PreparedOptimizer, params: Iterable[Tensor]) -> None:
    """Before state is loaded for parameters, which may be frozen at present. Collective."""
    slots = [slot for param in params if (slot := optimizer.engine.slot_of(param))]
    unfreezing.give_state(optimizer.optimizer_step, slots)


class _GenericOptimizer(PreparedOptimizer):
    """For any other class. It keeps its own ``state`` and attributes, whose tensors are paged."""

    _overbrim_own_step: Callable[..., Any]

    @property
    def _overbrim_update(self) -> GenericUpdate:
        assert self.optimizer_step.generic is not None
        return self.optimizer_step.generic

    def step(self, *args: Any, **kwargs: Any) -> Any:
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

        def own_step() -> Any:
            nonlocal loss
            with one_tensor_at_a_time(self):
                loss = self._overbrim_own_step(*args, **kwargs)

        with update.suspended(), self._overbrim_stepping():
            self.optimizer_step.step(self.param_groups, own_step)
            update.assign_grads()
        return loss

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return a copy of the optimizer's own, with whole tensors on the CPU. Collective."""
        with self._overbrim_update.method("optimizer.state_dict"):
            state = super().state_dict(*args, **kwargs)
        # Parameters stay themselves, where the optimizer uses them as keys.
        return copy.deepcopy(state, {COPY_TO_HOST: True} | {id(p): p for p in params_of(self)})

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Take the state of a plain or a prepared optimizer. Collective."""
        # Its tensors are about to be paged in place, and the caller's must stay ordinary.
        state_dict = copy.deepcopy(state_dict, {id(p): p for p in params_of(self)})
        with self._overbrim_update.method("optimizer.load_state_dict"):
            result = super().load_state_dict(state_dict, *args, **kwargs)
        self._overbrim_update.adopt(self)
        return result


def _on_masters(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of a generic optimizer's own methods, such as ``eval``, which may edit weights."""

    @contextmanager
    def managed(update: GenericUpdate, manager: Any) -> Iterator[Any]:
        def leave(*error: Any) -> Any:
            with update.method(f"optimizer.{name}"):
                return manager.__exit__(*error)

        with update.method(f"optimizer.{name}"):
            value = manager.__enter__()
        with ExitStack() as stack:
            stack.push(leave)
            yield value

    @functools.wraps(method)
    def call(self: _GenericOptimizer, *args: Any, **kwargs: Any) -> Any:
        with self._overbrim_update.method(f"optimizer.{name}"), one_tensor_at_a_time(self):
            result = method(self, *args, **kwargs)
        from_generator = isinstance(result, ContextDecorator) and hasattr(result, "gen")
        return managed(self._overbrim_update, result) if from_generator else result

    return call


@functools.cache
def _prepared_class(kind: type[Optimizer], generic: bool) -> type[PreparedOptimizer]:
    base = _GenericOptimizer if generic else _KnownOptimizer
    members: dict[str, Any] = {"__module__": __name__}
    if generic:
        members["_overbrim_own_step"] = bare_step(kind)
        for name in set(dir(kind)) - set(dir(base)):
            method = inspect.getattr_static(kind, name)
            if inspect.isfunction(method) and not name.startswith("__"):
                members[name] = _on_masters(name, method)
    # A wrapper that never ran Optimizer.__init__ runs no step hooks of its own.
    if hasattr(kind.step, "hooked"):
        members["step"] = Optimizer.profile_hook_step(base.step)
        members["step"].hooked = True
    ours = base.__mro__[: base.__mro__.index(Optimizer)]

    # Python changes an object's class only if the first bases agree in layout, which ours and an
    # ABC do not. So ``kind`` is the only base, and ours are put before it in the order of methods.
    def mro(cls: type) -> list[type]:
        return [cls, *ours, *kind.__mro__] if cls.__bases__ == (kind,) else type.mro(cls)

    return type("Prepared", (type(kind),), {"mro": mro})(kind.__name__, (kind,), members)


def convert(optimizer: Optimizer, optimizer_step: OptimizerStep) -> None:
    """Move any state the optimizer already has into the shards, and take over its methods."""
    generic = optimizer_step.generic
    if generic is not None:
        generic.adopt(optimizer)
        internals.add_hook_tables(optimizer)
    for param in list(optimizer.state) if generic is None else ():
        state = optimizer.state.pop(param)
        with internals.no_subclasses():
            optimizer_step.load_whole_state(param, _computed(state))
    # A scheduler wraps the old class's step, which would now update nothing.
    wrapped = vars(optimizer).pop("step", None)
    kind: type = type(optimizer)
    optimizer.__class__ = _prepared_class(kind, generic is not None)
    vars(optimizer)["optimizer_step"] = optimizer_step
    # Or GradScaler would leave its unscaling to a fused kernel that never runs.
    vars(optimizer)[internals.STEP_UNSCALES] = False
    if wrapped is not None:
        vars(optimizer)["step"] = _step_for_scheduler(optimizer)
    assert isinstance(optimizer, PreparedOptimizer)
    optimizer.engine.before_forward.append(weakref.WeakMethod(optimizer._overbrim_before_forward))


def _step_for_scheduler(optimizer: Optimizer) -> Callable[..., Any]:
    reference = weakref.WeakMethod(optimizer.step)

    def step(*args: Any, **kwargs: Any) -> Any:
        method = reference()
        assert method is not None
        return method(*args, **kwargs)

    vars(step)[internals.STEP_KNOWN_TO_SCHEDULER] = True
    return step


def _refuse_unprepared(optimizer: Optimizer, *_: Any) -> None:
    # A generic optimizer may step others that it wraps.
    if isinstance(optimizer, PreparedOptimizer) or not registry.by_param or running_call():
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
