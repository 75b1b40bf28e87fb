"""Give a prepared model an optimizer that did not exist yet at ``prepare``."""

from __future__ import annotations

from torch.optim import Optimizer

from overbrim.engine.optimizer.conversion import convert
from overbrim.engine.optimizer.prepared import PreparedOptimizer
from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.errors import DoesNotFit, InvalidInput
from overbrim.optim.state_size import state_size
from overbrim.optim.support import check_optimizer, params_of
from overbrim.placement import Tier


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
