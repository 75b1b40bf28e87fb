"""The user's optimizer after ``prepare``: the same object, so its schedulers keep working."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim.chunks.chunk import Slot
from overbrim.engine.engine import Engine
from overbrim.engine.optimizer.generic_update import running_call
from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.engine.placement import unfreezing
from overbrim.errors import Unsupported
from overbrim.optim.support import params_of
from overbrim.platform import signals
from overbrim.platform.torch_private import internals


class PreparedOptimizer(Optimizer):
    """The methods that ``prepare`` mixes into the class of every optimizer.

    Private names start with ``_overbrim_``, so that they cannot clash with the user's class.
    """

    optimizer_step: OptimizerStep

    @property
    def engine(self) -> Engine:
        return self.optimizer_step.engine

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run ``loss.backward()`` with Overbrim's loss scale, for fp16 without a ``GradScaler``.

        Args:
            loss: A scalar that has a graph.
            **options: Passed on to ``Tensor.backward``, such as ``retain_graph``.

        Raises:
            RankFailure: Another rank died or stalled.

        Example:
            >>> optimizer.backward(model(**batch).loss)
            >>> optimizer.step()
        """
        scale = self.engine.scale
        with self.engine.scaled_backward():
            (loss if scale is None else loss.float() * scale.value).backward(**options)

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
        """Make room for parameters that were unfrozen or added to the groups. Collective, if any.

        A parameter in a chunk gets gradient and optimizer state in its shard. One that ``prepare``
        never saw becomes rank-local.
        """
        step, engine = self.optimizer_step, self.optimizer_step.engine
        with internals.no_subclasses():
            newcomers = [p for p in params_of(self) if engine.owner_of(p) is None]
            slots = (engine.slot_of(param) for param in params_of(self))
            waiting = [slot for slot in slots if slot and not step.has_state_for(slot)]
            waiting = [s for s in waiting if s.param.requires_grad or s.param.grad is not None]
            unaveraged = [slot for slot in waiting if slot.param.grad is not None]
            unaveraged = [slot for slot in unaveraged if not slot.chunk.format.trainable]
        if waiting or newcomers:
            unfreezing.check_newcomers(engine, newcomers)
            self._overbrim_check_new(waiting)
            unfreezing.check_grads(engine, unaveraged)
            unfreezing.give_state(step, waiting)
            unfreezing.take_newcomers(engine, newcomers)

    def _overbrim_check_new(self, slots: Sequence[Slot]) -> None:
        """Raise if another optimizer holds one of these newly trained slots, or has state for it.

        Optimizers that share a chunk share its state arrays, so each parameter needs a single
        owner.
        """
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
        """Before a training forward, take on newly unfrozen parameters.

        Raise if a generic optimizer's own code is what runs the model.
        """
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
        """Wrap a step: defer signals, time it, and take on newly unfrozen parameters first."""
        vars(self)[internals.OPTIMIZER_HAS_STEPPED] = True
        timeline = self.optimizer_step.engine.timeline
        with signals.deferred, timeline.wait("update", "optimizer.step"):
            self._overbrim_follow_groups()
            yield
            unfreezing.refresh_hooks(self.optimizer_step)
        timeline.stepped()

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer_step": self.optimizer_step}  # Pickling the engine raises a clear error.


def give_state_to(optimizer: PreparedOptimizer, params: Iterable[Tensor]) -> None:
    """Reserve optimizer state for ``params``, even frozen ones, before a load. Collective."""
    slots = [slot for param in params if (slot := optimizer.engine.slot_of(param))]
    unfreezing.give_state(optimizer.optimizer_step, slots)
