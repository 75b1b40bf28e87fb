"""``prepare`` and ``stats``."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from overbrim.blocks.runner import install_runners
from overbrim.blocks.search import find_blocks
from overbrim.config import Config
from overbrim.distributed.failure_messages import describe_break
from overbrim.distributed.group import CollectiveError
from overbrim.distributed.launch import choose_device, join_launched_ranks
from overbrim.distributed.mesh import Mesh
from overbrim.engine.edits.quantized_merges import install_merges
from overbrim.engine.edits.state_dict import StateDictHooks
from overbrim.engine.engine import Engine
from overbrim.engine.inference.generation import wrap_generation
from overbrim.engine.inference.needs import CacheShape, Needs
from overbrim.engine.optimizer.conversion import (
    convert,
    refuse_saving_without,
    refuse_unprepared_optimizers,
)
from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.engine.placement.long_batches import estimator_for
from overbrim.engine.placement.replanner import Replanner
from overbrim.engine.placement.shared_budget import EarlierModels
from overbrim.engine.placement.stats import Stats, collect_stats
from overbrim.engine.preparation.block_settings import check_block_settings
from overbrim.engine.preparation.build import (
    build_chunks,
    build_locals,
    place_buffers,
    reporting_loss,
    shared_memory,
)
from overbrim.engine.preparation.exactness import find_inexact
from overbrim.engine.preparation.initial_plan import InitialPlan, plan_first_choice
from overbrim.engine.preparation.inspection import Setup, check_config, inspect_model
from overbrim.engine.preparation.precision import PRECISION_NAMES, choose_precision
from overbrim.engine.preparation.release import release_holders, release_idle
from overbrim.engine.prepared_models import engines
from overbrim.engine.weights import registry
from overbrim.engine.weights.block_host import EngineHost
from overbrim.engine.weights.casting import Casts
from overbrim.engine.weights.input_casts import install_input_casts
from overbrim.engine.weights.module_hooks import ModuleHooks
from overbrim.engine.weights.module_methods import make_copies_plain
from overbrim.errors import InvalidInput, OverbrimError, RankFailure
from overbrim.memory.diskfile import DiskFile
from overbrim.memory.runtime import runtime_for
from overbrim.memory.tiers import Budget, Tiers
from overbrim.ops.attention import packing, varlen
from overbrim.ops.experts.layers import route_experts
from overbrim.ops.fused_loss import fuse_losses
from overbrim.ops.linear_attention.install import fuse_linear_attention
from overbrim.ops.sliced_loss import slice_losses
from overbrim.optim.scaler import LossScale
from overbrim.placement import Plan, Tier
from overbrim.planner.activation_profile import Mode
from overbrim.planner.block_plan import block_policy
from overbrim.planner.request import Request
from overbrim.platform import resources, run_flags
from overbrim.platform.heap import trim_heap
from overbrim.platform.torch_private import internals

_Model = TypeVar("_Model", bound=nn.Module)
_Result = TypeVar("_Result")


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

    The model keeps its class, parameter objects, names, shapes and dtypes, and the training loop
    stays as it is. Models that are prepared with the same ``device_memory`` or ``host_memory``
    share it. Under a launcher, every rank calls this, and all start from rank 0's weights.

    Args:
        model: Any module, built as usual, under ``lazy_init()`` or by ``from_pretrained``.
        optimizer: A ``torch.optim`` optimizer over the model's parameters, or a list of them.
            With none, the model is frozen.
        config: Budgets and choices. By default they are detected. Flags of ``overbrim run``
            override its fields.

    Returns:
        ``(model, optimizer)``: the same objects.

    Raises:
        InvalidInput: An argument is wrong, the model is already prepared, or the ranks differ.
        Unsupported: Overbrim cannot promise plain PyTorch's result for this model or optimizer.
        DoesNotFit: No plan keeps to the budgets. The message lists changes that would.
        DiskError: ``disk_dir`` cannot be written.
        RankFailure: Another rank died, or did not call ``prepare`` in time.

    Example:
        >>> optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        >>> model, optimizer = overbrim.prepare(model, optimizer, Config(device_memory="24GiB"))
        >>> model(**batch).loss.backward()
        >>> optimizer.step()
    """
    if config is None or isinstance(config, Config):
        config = run_flags.with_flags(config)
    prepare_with(model, optimizer, config, planner=None)
    run_flags.announce(stats(model).plan, trains=bool(as_list(optimizer)))
    return model, optimizer


def prepare_with(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    config: Config | None,
    planner: Callable[[Request], Plan] | None,
    *,
    cast: bool = False,
    provisional: bool = False,
) -> None:
    """``prepare``. A ``planner`` dictates the plan, which is then never changed.

    With ``cast``, the program sees the parameters in the working dtype, as under Gemini. For
    ``provisional``, see Note [provisional models].
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"prepare takes a torch.nn.Module, not a {type(model).__name__}.")
    config = Config() if config is None else config
    check_config(config)
    if optimizers := as_list(optimizer):
        release_idle()
    release_holders(() if provisional else model.parameters())
    where = next(model.parameters()).device if provisional else choose_device(model)
    precision = choose_precision(config.precision, where)
    check_block_settings(model, config, where, precision)
    if not provisional:
        join_launched_ranks(where, config._timeout_seconds())
    mesh = Mesh(config.mesh, where, config._timeout_seconds(), alone=provisional)
    run_flags.mark_prepared()
    tiers = None
    try:
        setup, file = _inspect(mesh, model, optimizers, config, precision)
        if cast:
            setup = replace(setup, infos=[info.in_working_dtype(precision) for info in setup.infos])
        if provisional:
            setup = replace(setup, infos=[info.in_given_dtype() for info in setup.infos])
        runtime = runtime_for(where)
        setup, initial = plan_first_choice(setup, runtime, mesh)
        if planner is not None:
            request = replace(initial.request, reserve_bytes=0)
            initial = replace(initial, request=request, plan=planner(request), dictated=True)
        stated = config._bytes("device_memory"), config._bytes("host_memory")
        earlier = EarlierModels(runtime, config)
        earlier.shrink(initial.kept_share)
        if resources.shares_host_memory(where):
            earlier.confine(initial.budgets)
        device = Budget(initial.budgets.device - initial.request.reserve_bytes, stated[0])
        tiers = Tiers(runtime, device, Budget(initial.budgets.host, stated[1]), file)
        tiers.claim(initial.plan)
        if initial.plan.disk_bytes:
            _together(mesh, lambda: tiers.open_disk(initial.plan))
        # This model has not changed so far, so a refusal leaves it usable.
        with reporting_loss(setup.infos):
            _install(setup, initial, tiers, mesh, provisional)
    except BaseException as error:
        mesh.close(failed=True)
        if tiers is not None:
            tiers.leave_budgets()
        if not isinstance(error, CollectiveError):
            raise
        reason, notes = describe_break(mesh, str(error)), getattr(error, "__notes__", [])
        raise RankFailure(
            " ".join([f"Rank {mesh.members[mesh.rank]} cannot complete prepare.", reason, *notes])
        ) from None


def _together(mesh: Mesh, attempt: Callable[[], _Result]) -> _Result:
    """Run ``attempt`` on every rank. If any rank refuses, all raise its error. Collective."""
    results, refusal = [], None
    try:
        results.append(attempt())
    except OverbrimError as error:
        refusal = error
    for found in (refusal, *mesh.world.exchange_objects(refusal)):
        if found is not None:
            raise found
    return results[0]


def _inspect(
    mesh: Mesh,
    model: nn.Module,
    optimizers: list[Optimizer],
    config: Config,
    precision: torch.dtype,
) -> tuple[Setup, DiskFile | None]:
    """Check the model by rank 0's weights, and open the disk's file. All ranks raise, or none."""

    def inexact_here() -> set[str]:
        return find_inexact(model, precision, trains=bool(optimizers)) if mesh.rank == 0 else set()

    def inspect_here() -> tuple[Setup, DiskFile | None]:
        if model in engines:
            raise InvalidInput("This model is already prepared. Call prepare once for a model.")
        setup = inspect_model(model, optimizers, config, precision, inexact)
        folder = config._disk_folder()
        return setup, None if folder is None else DiskFile(folder, config._bytes("disk_space"))

    inexact = mesh.world.exchange_objects(_together(mesh, inexact_here))[0]
    return _together(mesh, inspect_here)


def _install(
    setup: Setup, initial: InitialPlan, tiers: Tiers, mesh: Mesh, provisional: bool
) -> None:
    """Move the weights into chunks, build the engine and hook the model.

    Each optimizer's class is changed in place, so that it steps through the engine.
    """
    model, optimizers, infos = setup.model, setup.optimizers, setup.infos
    config, precision = setup.config, setup.precision
    device, where, activations = tiers.device, tiers.device.where, config.activations
    overflows = any(not p.resident or p.tier is not Tier.DEVICE for p in initial.plan.placements)
    policy = block_policy(config, on_gpu=device.meter is not None, overflows=overflows)
    replanner = None
    if device.meter is not None:
        device.meter.avoid_fragmentation()
    if device.meter is not None and optimizers and not initial.dictated:
        replanner = Replanner(initial.rates, activations, may_tile=policy.may_tile)
    with torch.inference_mode(False), torch.no_grad():
        place_buffers(model, mesh, where)
        locals_ = build_locals(infos, where)
        tied = shared_memory(infos, where)
        chunks = build_chunks(initial, tiers, mesh)
        scale = LossScale() if precision == torch.float16 else None
        engine = Engine(
            chunks, locals_, initial.request, initial.plan, tiers, mesh, scale, replanner
        )
        engine.room.may_move, engine.is_provisional = not initial.dictated, provisional
        engine.precision_name = PRECISION_NAMES[precision]
        if replanner is None or activations != "auto":
            mode = Mode.KEEP if activations == "auto" else Mode(activations)
            engine.fixed_modes = [mode] * len(find_blocks(model))
        with internals.plain_torch():
            for key, memory in tied.items():
                engine.loans.lend(engine.slots[key], memory)

        owners = [initial.infos[each.items[0]].optimizer for each in initial.packs]
        for position, optimizer in enumerate(optimizers):
            own = [chunk for chunk in chunks if owners[chunk.index] == position]
            threads = tiers.runtime.thread_pool("update", initial.threads)
            choices = config.moments, config.gradients
            convert(optimizer, OptimizerStep(engine, optimizer, own, threads, *choices))
    trim_heap()
    if device.meter is not None:
        device.meter.release_cache()

    state_hooks, casts = StateDictHooks(engine), Casts(engine)
    for module in model.modules():
        state_hooks.install(module)
        casts.install(module)
        make_copies_plain(module)
    by_id = {id(info.param): info for info in infos}
    if not provisional:
        install_input_casts(model, by_id, precision, engine.param_fetcher.call_stack, where.type)
    host, hooks = EngineHost(engine, policy), ModuleHooks(engine, model)
    route_experts(model)
    if not provisional:  # A merge releases such a model.
        install_merges(engine, model)
    fuse_linear_attention(model)
    install_runners(model, policy, host)
    slice_losses(model, activations, None if device.meter is None else initial.request.room_bytes)
    fuse_losses(model)
    packing.guard(model)
    varlen.use_where_possible(model, any_length=False)
    if device.meter is not None:
        in_fp32 = (info.param for info in infos if info.dtype == torch.float32)
        estimator = estimator_for(model, precision.itemsize, in_fp32)
        itemsizes = precision.itemsize, estimator.stream_itemsize
        cache = CacheShape.of(getattr(model, "config", None), *itemsizes)
        limit = host.untiled_limit_bytes if policy.may_tile else lambda: math.inf
        hooks.needs = Needs(estimator, cache, precision.itemsize, limit)
        if replanner is not None:
            replanner.start(engine.migrator, estimator)
    wrap_generation(engine, model, hooks.needs)
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = engine.no_sync
    engines[model] = weakref.ref(engine)
    if mesh.size > 1:
        registry.sharded[model] = set(engine.locals)
    refuse_unprepared_optimizers()
    for optimizer in optimizers:
        refuse_saving_without(model, optimizer)


def _engines_in(model: nn.Module) -> list[Engine]:
    """Return the engine of each prepared model that ``model`` is or contains."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = (engines[module]() for module in modules if module in engines)
    return [engine for engine in found if engine is not None and not engine.is_provisional]


def engine_of(model: nn.Module, call: str) -> Engine:
    """Return the engine of a prepared model, or of a wrapper around exactly one."""
    if len(found := _engines_in(model)) != 1:
        raise InvalidInput(f"{call} takes one model that went through overbrim.prepare.")
    return found[0]


def is_prepared(model: nn.Module) -> bool:
    return len(_engines_in(model)) == 1


def stats(model: nn.Module) -> Stats:
    """Return the bytes of a model's state that this rank holds in each tier, and its plan.

    Args:
        model: A prepared model, or a wrapper around exactly one.

    Returns:
        ``device_bytes``, ``peak_device_bytes``, ``host_bytes``, ``disk_bytes`` and
        ``host_parameters``. Activations and ignored parameters are not counted. ``plan`` is the
        plan in force, which prints as one line.

    Raises:
        InvalidInput: The model did not go through ``prepare``.

    Example:
        >>> print(overbrim.stats(model).host_bytes / 2**30, "GiB on the host")
    """
    return collect_stats(engine_of(model, "stats"))
