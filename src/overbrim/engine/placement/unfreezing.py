"""Let parameters train that were frozen, or in no optimizer, at ``prepare``.

A chunk becomes trainable as a whole, and its other parameters simply stay frozen.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from overbrim.chunks.chunk import Slot
from overbrim.chunks.storage_format import StorageFormat
from overbrim.engine.engine import Engine
from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.engine.phase import Phase
from overbrim.engine.placement.chunk_costs import format_cost, with_optimizer_state
from overbrim.engine.prepared_models import model_of
from overbrim.engine.weights import registry
from overbrim.engine.weights.module_hooks import hook_again
from overbrim.errors import DoesNotFit, InvalidInput, Unsupported
from overbrim.optim.local_param import LocalParam
from overbrim.placement import Plan
from overbrim.planner.request import Request
from overbrim.planner.search import make_plan, with_reserve
from overbrim.platform.torch_private import internals


def give_state(step: OptimizerStep, slots: Sequence[Slot]) -> None:
    """Make room for these parameters' gradients, masters and state in ``step``. Collective.

    A refusal changes nothing.
    """
    engine = step.engine
    chunks = sorted({s.chunk for s in slots if not step.has_state_for(s)}, key=lambda c: c.index)
    if not chunks:
        return
    for slot in slots:
        if slot.chunk.format.stored_dtype != slot.chunk.dtype:
            raise Unsupported(
                f"{slot.name} is quantized, so it cannot train. Leave it trainable for prepare, "
                "or leave Config.quantize unset."
            )
    formats = {
        chunk: StorageFormat.dense(chunk.dtype, trainable=True, gradients=step.gradients)
        for chunk in chunks
        if not chunk.format.trainable
    }
    engine.room.refuse_if_parked("Unfreezing")
    engine.room.give_back()
    costs = list(engine.migrator.request.chunks)
    for chunk in chunks:
        format = formats.get(chunk, chunk.format)
        cost = format_cost(format, chunk.numel) if chunk in formats else costs[chunk.index]
        numels, shards = [slot.numel for slot in chunk.slots], engine.mesh.shards.size
        costs[chunk.index] = with_optimizer_state(
            cost, step.state_size(format), step.moments, chunk.numel, numels, shards
        )

    call = f"unfreezing {len(chunks)} chunks from {chunks[0]} on"
    with engine.at_rest(call):
        with engine.migrator.widened(costs, formats):
            request, plan = _plan(engine, slots[0].name)
            moved = engine.migrator.may_adopt(plan)
            if not all(engine.exchange_objects(moved)):
                raise Unsupported(
                    f"To train {slots[0].name}, weights must leave the device that a forward has "
                    "just used. Unfreeze it between steps, when no backward is pending."
                )
        with engine.all_or_nothing("Unfreezing"):
            ledger = engine.tiers.on_device
            own_bytes = request.device_bytes - request.reserve_bytes
            ledger.budget_bytes = own_bytes + ledger.claimed_by_others()
            adopted = engine.migrator.adopt(plan)
            assert adopted, "may_adopt was asked first"
            engine.grad_store.follow_chunks(engine.chunks)
            engine.grad_hooks.hook_slots([slot for chunk in formats for slot in chunk.slots])
            if engine.replanner is not None:
                engine.replanner.restart()  # The activations are about to change.
            step.add_chunks(chunks)
    step.needs_hooks = True
    if not engine.may_replan:
        warnings.warn(
            "Parameters have been unfrozen, and the given placement has no room for their state, "
            "so Overbrim has chosen one.",
            stacklevel=2,
        )


def _plan(engine: Engine, name: str) -> tuple[Request, Plan]:
    """Plan with ``prepare``'s reserve, since the activations are about to change too. Collective.

    If any rank has no room, all raise ``DoesNotFit``.
    """
    migrator = engine.migrator
    device_bytes = migrator.device_room_bytes()
    request = replace(migrator.request, device_bytes=device_bytes, reserve_bytes=0, alternatives={})
    movable, plan, refusal = migrator.movable_now(request), migrator.plan, None
    movable = with_reserve(movable) if engine.device.meter else movable
    try:
        plan = migrator.with_fixed_part(make_plan(movable))
    except DoesNotFit as error:
        refusal = f"There is no room to train {name} and the others that were unfrozen. {error}"
    for found in filter(None, engine.exchange_objects(refusal)):
        raise DoesNotFit(found)
    return replace(request, reserve_bytes=movable.reserve_bytes), plan


def refresh_hooks(step: OptimizerStep) -> None:
    """Hook the modules again after an unfreeze, once no pass is running.

    More of them may have weights to fetch now. Until this runs, they fetch them on use.
    """
    if step.needs_hooks and step.engine.phases.current is Phase.IDLE:
        step.needs_hooks = False
        hook_again(step.engine)


def check_newcomers(engine: Engine, params: Sequence[Tensor]) -> None:
    """Refuse parameters that ``prepare`` never saw, unless they can train whole on one rank."""
    for param in params:
        shape = list(param.shape)
        if engine.world_size > 1:
            raise Unsupported(
                f"A parameter of shape {shape} was made after prepare, so the ranks would not "
                "average its gradient. Add it to the model before prepare, frozen if need be."
            )
        if id(param) in registry.by_param:
            raise InvalidInput(
                f"A parameter of shape {shape} belongs to another prepared model. Give it to that "
                "model's optimizer."
            )
        if param.device != engine.where:
            raise InvalidInput(
                f"A new parameter of shape {shape} is on {param.device}. Move it to {engine.where}."
            )


def check_grads(engine: Engine, slots: Sequence[Slot]) -> None:
    """On several ranks, refuse parameters that got a local gradient before they were unfrozen."""
    if slots and engine.world_size > 1:
        raise Unsupported(
            f"{slots[0].name} has a gradient that was not averaged over the ranks, since it was "
            "frozen at prepare. Unfreeze it and give it to the optimizer before the model's "
            "forward, or set its .grad to None."
        )


def take_newcomers(engine: Engine, params: Sequence[Tensor]) -> None:
    """Register parameters that ``prepare`` never saw as local: whole, with their own masters."""
    model = model_of(engine)
    names = {id(p): name for name, p in model.named_parameters()} if model is not None else {}
    for param in params:
        if engine.owner_of(param) is None:
            name = names.get(id(param), f"added[{len(engine.locals)}]")
            local = LocalParam(name, param)  # type: ignore[arg-type]
            with internals.plain_torch():
                local.write_master(param.detach())
            engine.locals[id(param)] = local
            engine.barrier.has_local_parameters = True
            engine.grad_hooks.hook_local(local)
