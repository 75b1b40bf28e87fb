"""Turn the user's optimizer into a ``PreparedOptimizer`` in place, and refuse unprepared ones."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from overbrim.engine.optimizer.generic import GenericOptimizer
from overbrim.engine.optimizer.known import KnownOptimizer
from overbrim.engine.optimizer.prepared import PreparedOptimizer
from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.engine.weights import registry
from overbrim.errors import Unsupported
from overbrim.optim.generic_update import running_call
from overbrim.optim.support import params_of
from overbrim.platform.torch_private import internals


@functools.cache
def _prepared_class(
    kind: type[Optimizer], base: type[PreparedOptimizer]
) -> type[PreparedOptimizer]:
    """Return a cached subclass of the user's class ``kind``, with the methods of ``base`` first."""
    members = {"__module__": __name__, **base._overbrim_wrap_methods(kind)}
    # Run the user's step hooks only if the class did. One that skips Optimizer.__init__ has none.
    if hasattr(kind.step, "hooked"):
        members["step"] = Optimizer.profile_hook_step(base.step)
        members["step"].hooked = True
    ours = base.__mro__[: base.__mro__.index(Optimizer)]

    # Python allows assigning ``__class__`` only if the first bases agree in layout, which ours and
    # an ABC do not. So ``kind`` is the only base, and a metaclass puts our classes before it in the
    # MRO.
    def mro(cls: type) -> list[type]:
        return [cls, *ours, *kind.__mro__] if cls.__bases__ == (kind,) else type.mro(cls)

    return type("Prepared", (type(kind),), {"mro": mro})(kind.__name__, (kind,), members)


def convert(optimizer: Optimizer, optimizer_step: OptimizerStep) -> None:
    """Move the optimizer's existing state into the shards, and change its class in place."""
    base = KnownOptimizer if optimizer_step.generic is None else GenericOptimizer
    base._overbrim_take_state(optimizer, optimizer_step)
    # Remove a scheduler's wrapper of the old class's step, which would now update nothing.
    wrapped = vars(optimizer).pop("step", None)
    kind: type = type(optimizer)
    optimizer.__class__ = _prepared_class(kind, base)
    vars(optimizer)["optimizer_step"] = optimizer_step
    # Make GradScaler unscale, and not leave that to torch's fused kernel, which never runs.
    vars(optimizer)[internals.STEP_UNSCALES] = False
    if wrapped is not None:
        vars(optimizer)["step"] = _step_for_scheduler(optimizer)
    assert isinstance(optimizer, PreparedOptimizer)
    optimizer.engine.before_forward.append(weakref.WeakMethod(optimizer._overbrim_before_forward))


def _step_for_scheduler(optimizer: Optimizer) -> Callable[..., Any]:
    """Return a weak wrapper of ``optimizer.step``, marked as an LR scheduler expects its own."""
    reference = weakref.WeakMethod(optimizer.step)

    def step(*args: Any, **kwargs: Any) -> Any:
        method = reference()
        assert method is not None
        return method(*args, **kwargs)

    vars(step)[internals.STEP_KNOWN_TO_SCHEDULER] = True
    return step


def _refuse_unprepared(optimizer: Optimizer, *_: Any) -> None:
    """As a global step pre-hook, raise if an unprepared optimizer holds a prepared weight."""
    # A generic optimizer may step others that it wraps.
    if isinstance(optimizer, PreparedOptimizer) or not registry.by_param or running_call():
        return
    # Parameters added to a sharded model count too: unaveraged, their ranks would drift apart.
    added = {
        id(param): name
        for model, local_ids in registry.sharded.items()
        for name, param in model.named_parameters()
        if id(param) not in local_ids
    }
    for param in params_of(optimizer):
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
    """Install ``_refuse_unprepared`` for all optimizers, once in a process."""
    internals.register_optimizer_step_pre_hook(_refuse_unprepared)
