"""Give a prepared model an optimizer that did not exist yet at ``prepare``."""

from __future__ import annotations

from torch.optim import Optimizer

from overbrim.engine.optimizer import PreparedOptimizer, convert
from overbrim.engine.optimizer_step import OptimizerStep, state_itemsize
from overbrim.errors import DoesNotFit, InvalidInput
from overbrim.optim.support import check_optimizer
from overbrim.placement import Tier
from overbrim.platform.torch_private import internals


def take_over(stand_in: PreparedOptimizer, optimizer: Optimizer) -> None:
    """``optimizer`` gets the chunks of ``stand_in``, which never stepped, and its state's room."""
    if isinstance(optimizer, PreparedOptimizer):
        raise InvalidInput("This optimizer already trains a prepared model. Make a new one.")
    check_optimizer(optimizer)
    old = stand_in.optimizer_step
    engine, chunks = old.engine, list(dict.fromkeys(slot.chunk for slot in old.slots))
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if id(param) not in engine.slots and id(param) not in engine.locals:
            raise InvalidInput(
                f"The optimizer holds a parameter of shape {list(param.shape)} that is not in "
                "the model. Build it from this model's parameters."
            )
    itemsizes = {dtype: state_itemsize(optimizer, dtype) for dtype in {c.dtype for c in chunks}}
    for tier in Tier:
        here = (chunk for chunk in chunks if chunk.shard.tier is tier)
        more = sum(c.shard_numel * (itemsizes[c.dtype] - old.itemsizes[c.dtype]) for c in here)
        if not engine.tiers.ledger(tier).fits(more):
            raise DoesNotFit(
                f"{type(optimizer).__name__} keeps more state than the {tier.value} has room "
                "for in this model's plan. Use an optimizer with less state, such as AdamW."
            )
    with internals.plain_torch():
        for chunk in chunks:
            chunk.shard.reserve_optimizer_state(-chunk.shard_numel * old.itemsizes[chunk.dtype])
        convert(optimizer, OptimizerStep(engine, optimizer, chunks, old.workers))
