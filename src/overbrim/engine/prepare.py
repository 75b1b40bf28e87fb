"""``prepare`` and ``stats``."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from overbrim.activations.blocks import Blocks, Mode, find_blocks
from overbrim.activations.loss import slice_losses
from overbrim.config import Config
from overbrim.engine import registry
from overbrim.engine.build import build_chunks, build_locals, place_buffers
from overbrim.engine.casts import choose_precision, input_cast
from overbrim.engine.engine import Engine, Stats
from overbrim.engine.layout import Layout, lay_out
from overbrim.engine.masters import StateHooks
from overbrim.engine.optimizer import convert, watch_other_optimizers
from overbrim.engine.pilot import Pilot
from overbrim.engine.scopes import Scopes
from overbrim.engine.stepper import Stepper
from overbrim.engine.survey import Member, check_config, survey
from overbrim.errors import InvalidInput, OverbrimError, RankFailure
from overbrim.memory.diskfile import DiskFile
from overbrim.memory.tiers import Tiers
from overbrim.optim.scaler import LossScale
from overbrim.optim.workers import Workers
from overbrim.parallel.group import LinkBroken
from overbrim.parallel.launch import choose_device, join_launched_ranks
from overbrim.parallel.reports import describe_break
from overbrim.parallel.team import Team
from overbrim.planning.placement import Plan, Request
from overbrim.planning.rates import Rates
from overbrim.platform import devices, internals
from overbrim.tracing.estimate import Estimate

_THREADS_TO_FILL_MEMORY = 12
_Model = TypeVar("_Model", bound=nn.Module)
_Result = TypeVar("_Result")
_engines = weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]]()


def as_list(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    if isinstance(optimizer, Sequence):
        return list(optimizer)
    return [] if optimizer is None else [optimizer]


def prepare(
    model: _Model,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    config: Config | None = None,
) -> tuple[_Model, Any]:
    """Spread a model and its optimizers over the device, the host and the ranks, in place.

    Returns the same objects. With no optimizer the model is frozen. Collective.
    """
    prepare_with(model, optimizer, config, planner=None)
    return model, optimizer


def prepare_with(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    config: Config | None,
    planner: Callable[[Request], Plan] | None,
) -> None:
    """``prepare``. A ``planner`` dictates the plan, which is then never changed."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"prepare takes a torch.nn.Module, not a {type(model).__name__}.")
    config = Config() if config is None else config
    check_config(config)
    if config.activations in ("recompute", "offload") and not find_blocks(model):
        raise InvalidInput(
            f"activations={config.activations!r} applies to a model's repeated blocks, and this "
            "one has none. Leave it at 'auto', and call overbrim.recompute where you want it."
        )
    optimizers, where = as_list(optimizer), choose_device(model)
    precision = choose_precision(config.precision, where)
    join_launched_ranks(where, config._timeout_seconds())
    team = Team(config.mesh, where, config._timeout_seconds())
    try:
        members, file = _together(team, lambda: _survey(model, optimizers, config, precision))
        device = devices.open_device(where)
        layout = lay_out(model, members, optimizers, config, device, team)
        if planner is not None:
            request = replace(layout.request, reserve_bytes=0)
            layout = replace(layout, request=request, plan=planner(request), dictated=True)
        request = layout.request
        tiers = Tiers(
            device, request.device_bytes - request.reserve_bytes, request.host_bytes, file
        )
        if layout.plan.disk_bytes:
            _together(team, lambda: tiers.open_disk(layout.plan))
        # Nothing has changed so far, so a refusal leaves the model usable.
        _install(model, optimizers, members, layout, precision, tiers, team, config)
    except LinkBroken as error:
        team.close(failed=True)
        reason = describe_break(team, str(error))
        raise RankFailure(
            f"Rank {team.members[team.rank]} cannot complete prepare. {reason}"
        ) from None
    except BaseException:
        team.close(failed=True)
        raise


def _together(team: Team, attempt: Callable[[], _Result]) -> _Result:
    """A refusal on one rank is raised on all."""
    results, refusal = [], None
    try:
        results.append(attempt())
    except OverbrimError as error:
        refusal = error
    for found in (refusal, *team.everyone.exchange_objects(refusal)):
        if found is not None:
            raise found
    return results[0]


def _survey(
    model: nn.Module, optimizers: list[Optimizer], config: Config, precision: torch.dtype
) -> tuple[list[Member], DiskFile | None]:
    if model in _engines:
        raise InvalidInput("This model is already prepared. Call prepare once for a model.")
    members, folder = survey(model, optimizers, config, precision), config._disk_folder()
    return members, None if folder is None else DiskFile(folder, config._bytes("disk_space"))


def _install(
    model: nn.Module,
    optimizers: list[Optimizer],
    members: list[Member],
    layout: Layout,
    precision: torch.dtype,
    tiers: Tiers,
    team: Team,
    config: Config,
) -> None:
    device, where, activations = tiers.device, tiers.device.where, config.activations
    originals = {id(member.param): member.param.dtype for member in members}
    pilot = None
    if device.meter is not None:
        device.meter.avoid_fragmentation()
    if device.meter is not None and optimizers and not layout.dictated:
        estimate = Estimate(model, activations, precision.itemsize)
        pilot = Pilot(layout.request, layout.plan, _rates(layout.threads), activations, estimate)
    with torch.inference_mode(False), torch.no_grad():
        place_buffers(model, team, where)
        locals_ = build_locals(members, where)
        chunks = build_chunks(layout, tiers, team)
        scale = LossScale() if precision == torch.float16 else None
        engine = Engine(chunks, locals_, layout.plan, tiers, team, scale, pilot)

        workers = Workers(layout.threads)
        owners = [layout.members[each.items[0]].optimizer for each in layout.packs]
        for position, optimizer in enumerate(optimizers):
            own = [chunk for chunk in chunks if owners[chunk.index] == position]
            convert(optimizer, Stepper(engine, optimizer, own, workers, config.moments))
    if device.meter is not None:
        device.meter.release_cache()
    if pilot is not None:
        pilot.start(engine)

    state_hooks = StateHooks(engine)
    for module in model.modules():
        state_hooks.install(module)
        if (cast := input_cast(module, originals)) is not None:
            internals.add_shared_pre_hook(module, cast)
    Scopes(engine, model)
    _manage_blocks(model, pilot, activations)
    slice_losses(model, activations, None if device.meter is None else layout.request.room_bytes)
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = engine.no_sync
    _engines[model] = weakref.ref(engine)
    if team.size > 1:
        registry.sharded[model] = set(engine.locals)
    watch_other_optimizers()


def _manage_blocks(model: nn.Module, pilot: Pilot | None, activations: str) -> None:
    forced = None if activations == "auto" else Mode(activations)
    if pilot is not None and forced is not Mode.KEEP:
        Blocks(model, pilot.choose, pilot.observe, forced=forced)
    elif forced is not None and forced is not Mode.KEEP:
        Blocks(model, lambda index: forced, lambda index, call: None, forced=forced)


def _rates(threads: int) -> Rates:
    """Nothing is measured here, so that equal machines get equal plans."""
    usual = Rates().host_update_bytes_per_second
    return Rates(host_update_bytes_per_second=usual * min(1, threads / _THREADS_TO_FILL_MEMORY))


def engine_of(model: nn.Module, call: str) -> Engine:
    """Return the engine of a prepared model, or of a wrapper around exactly one."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [engine for m in modules if m in _engines and (engine := _engines[m]()) is not None]
    if len(found) != 1:
        raise InvalidInput(f"{call} takes one model that went through overbrim.prepare.")
    return found[0]


def is_prepared(model: nn.Module) -> bool:
    try:
        engine_of(model, "")
    except InvalidInput:
        return False
    return True


def stats(model: nn.Module) -> Stats:
    """Return the bytes of model state that this rank holds in each tier."""
    return engine_of(model, "stats").stats()
