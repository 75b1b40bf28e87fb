"""Turn the user's optimizer into a ``PreparedOptimizer`` in place, and guard against misuse."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from overbrim.engine.optimizer.generic import GenericOptimizer, wrap_own_methods
from overbrim.engine.optimizer.generic_update import running_call
from overbrim.engine.optimizer.known import KnownOptimizer
from overbrim.engine.optimizer.prepared import PreparedOptimizer
from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.engine.preparation.release import release_holders
from overbrim.engine.weights import registry
from overbrim.errors import DoesNotFit, InvalidInput, Unsupported
from overbrim.optim.state_size import state_size
from overbrim.optim.support import check_optimizer, params_of
from overbrim.placement import Tier
from overbrim.platform.torch_private import internals


@functools.cache
def _prepared_class(
    kind: type[Optimizer], base: type[PreparedOptimizer]
) -> type[PreparedOptimizer]:
    """Return a cached subclass of the user's class ``kind``, with the methods of ``base`` first."""
    members = wrap_own_methods(kind) if base is GenericOptimizer else {}
    members["__module__"] = __name__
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
    if optimizer_step.generic is None:
        for param in list(optimizer.state):
            state = optimizer.state.pop(param)
            with internals.no_subclasses():
                optimizer_step.load_whole_state(param, state)
    else:
        optimizer_step.generic.page_existing_state(optimizer)
        internals.add_hook_tables(optimizer)  # It may have skipped Optimizer.__init__.
    base = KnownOptimizer if optimizer_step.generic is None else GenericOptimizer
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
    release_holders(params_of(optimizer), for_step=True)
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


def swap_optimizer(step: OptimizerStep, optimizer: Optimizer) -> None:
    """Make ``optimizer`` train the chunks of ``step``, starting from its own state. Collective.

    The previous optimizer's state is dropped. It raises, and changes nothing, if the optimizer is
    unsupported or its state would not fit the plan.
    """
    if isinstance(optimizer, PreparedOptimizer):
        raise InvalidInput("This optimizer already trains a prepared model. Make a new one.")
    check_optimizer(optimizer)
    engine, old = step.engine, step.state_bytes
    for param in params_of(optimizer):
        if engine.owner_of(param) is None:
            raise InvalidInput(
                f"The optimizer holds a parameter of shape {list(param.shape)} that is not in "
                "the model. Build it from this model's parameters."
            )
    sizes = {f: state_size(optimizer, f, step.moments) for f in {chunk.format for chunk in old}}
    for tier in Tier:
        here = (chunk for chunk in old if chunk.shard.tier is tier)
        more_bytes = sum(c.shard_numel * sizes[c.format].itemsize - old[c] for c in here)
        if more_bytes > 0 and not engine.tiers.ledger(tier).fits(more_bytes):
            raise DoesNotFit(
                f"{type(optimizer).__name__} keeps more state than the {tier.value} has room "
                "for in this model's plan. Use an optimizer with less state, such as AdamW."
            )
    with engine.at_rest("a change of optimizer", []):
        step.reset(optimizer)
        convert(optimizer, step)


def refuse_saving_without(model: nn.Module, optimizer: Optimizer) -> None:
    """Make ``save_state`` raise if it would save this optimizer without the model's weights.

    A pre-hook of ``optimizer.state_dict`` looks for Accelerate's checkpoint code on the call stack.
    """
    reference = weakref.ref(model)

    def check(_: Optimizer) -> None:
        """Raise if Accelerate is saving, and has prepared no part of the model."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") != "accelerate.checkpointing":
            frame = frame.f_back
        if frame is None or (live := reference()) is None:
            return
        if not any(getattr(each, "_is_accelerate_prepared", False) for each in live.modules()):
            raise Unsupported(
                "This Accelerator does not know the model, so save_state would leave its weights "
                "out. Use the Accelerator of overbrim.integrations.accelerate, or overbrim.save."
            )

    optimizer.register_state_dict_pre_hook(check)
