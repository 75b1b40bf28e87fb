"""``overbrim.plan``: trace the model on meta tensors, and give that to the planner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.config import Config
from overbrim.distributed.launch import count_ranks
from overbrim.engine import (
    PRECISION_NAMES,
    ParamInfo,
    as_list,
    check_config,
    find_inexact,
    inspect_model,
    make_request,
)
from overbrim.errors import DoesNotFit, InvalidInput
from overbrim.forecast.liveness import Liveness
from overbrim.forecast.machine import PROCESS_BYTES, Machine, find_machine
from overbrim.forecast.meta_copy import MetaCopy
from overbrim.forecast.meta_run import trace_on_meta
from overbrim.forecast.peaks import Peaks, place
from overbrim.forecast.result import Forecast
from overbrim.lazy.tensor import make_lazy_subclass
from overbrim.optim.state_size import state_size
from overbrim.placement import Tier
from overbrim.planner.activation_profile import Mode, Profile, least_base_bytes, slowed
from overbrim.planner.one_memory import split_memory
from overbrim.planner.packing import Pack
from overbrim.planner.rates import Rates
from overbrim.planner.request import Request
from overbrim.planner.search import find_plan, make_plan, with_reserve
from overbrim.planner.step import StepPlan, find_step, plan_step
from overbrim.planner.timing import spill_seconds, step_seconds
from overbrim.platform.gpu_models import GpuModel

_MODELLED = "Figures for several GPUs are modelled: the network's speed is assumed, not measured."
_NO_INPUTS = "Without example_inputs, the room for activations is a guess, and no time is known."
_NO_BLOCKS = "activations= changes nothing here: no repeated block saves anything for backward."
_GUESSED = "The model's work depends on its values. Routing is assumed to be even."
_DISK = f"The disk is assumed to move {Rates().disk_bytes_per_second / 1e9:g} GB/s for each rank."
_STOCK = "This optimizer or precision has no tuned kernel, so the update's time is rough."


def plan(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    config: Config | None = None,
    *,
    example_inputs: Any = None,
    ranks: int | None = None,
    micro_batches: int = 1,
) -> Forecast:
    """Predict how ``prepare`` would train this model on GPUs: placement, memory and step time.

    Only shapes are read, so it needs no GPU. The model, the optimizer and the random generators
    stay as they are. Call it before ``prepare``.

    Args:
        model: An ordinary, lazy or meta model.
        optimizer: Its optimizer, or several. With none, the step is one forward.
        config: The ``Config`` that ``prepare`` would get.
        example_inputs: One rank's micro-batch: a tensor, a tuple of arguments or a dict of
            keywords. Without it only the state is planned, and no time is predicted.
        ranks: GPUs in all. By default the size of ``config.mesh`` or of the process group, or 1.
        micro_batches: How many are accumulated for each step.

    Returns:
        A ``Forecast`` for one rank.

    Raises:
        DoesNotFit: No plan fits the budgets. The message lists changes that would.
        InvalidInput: An argument is wrong, or ``micro_batches`` or ``config.activations`` is set
            without ``example_inputs``.
        Unsupported: The model cannot run on meta tensors, or ``prepare`` would refuse it.

    Example:
        >>> config = overbrim.Config(device_memory="24GiB")
        >>> print(overbrim.plan(model, optimizer, config, example_inputs=batch))
    """
    options = {"example_inputs": example_inputs, "ranks": ranks, "micro_batches": micro_batches}
    return plan_for_gpu(None, model, optimizer, config, **options)


def plan_for_gpu(
    gpu: GpuModel | None,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    config: Config | None,
    *,
    example_inputs: Any,
    ranks: int | None,
    micro_batches: int,
    observe: Callable[[Request, Profile], None] | None = None,
) -> Forecast:
    """``plan``, for a named card or else for this machine. ``observe`` sees the planner's input."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"plan takes a torch.nn.Module, not a {type(model).__name__}.")
    config = Config() if config is None else config
    check_config(config)
    shards, ranks = _count_ranks(config, ranks)
    _check_count("micro_batches", micro_batches)
    if example_inputs is None and (micro_batches > 1 or config.activations != "auto"):
        raise InvalidInput("Planning activations or micro_batches takes example_inputs. Give them.")
    machine = find_machine(model, config, ranks, gpu)

    inexact = find_inexact(model, machine.precision, trains=bool(optimizer), may_read=False)
    model, optimizers, ignore = MetaCopy(_lazy_if_meta)((model, as_list(optimizer), config.ignore))
    setup = inspect_model(
        model, optimizers, replace(config, ignore=ignore), machine.precision, inexact
    )
    for choice in setup.with_gradient_choices():
        packs, request = make_request(
            choice,
            machine.device_bytes,
            machine.host_bytes,
            shards=shards,
            ranks=ranks,
            on_gpu=True,
        )
        request = replace(request, disk_bytes=machine.disk_bytes)
        if machine.shared_bytes is not None:
            request = split_memory(request, machine.shared_bytes, config)
        if choice is setup or find_plan(with_reserve(request)):
            break
    members = list(choice.infos)
    machine = replace(machine, device_bytes=request.device_bytes, host_bytes=request.host_bytes)
    notes = [*machine.assumptions, *[_MODELLED] * (ranks > 1)]
    try:
        if example_inputs is None:
            notes.append(_NO_INPUTS)
            step = _plan_state(request)
            activation_bytes = step.reserve_bytes
        else:
            trace = trace_on_meta(model, members, example_inputs, machine, config, request)
            trace.held_bytes += sum(_local_bytes(m, optimizers) for m in members if m.local)
            unfused = sum(c.grad_bytes * (-1 if c.fused else 1) for c in request.chunks)
            notes += [_GUESSED] * trace.guessed + [_STOCK] * (unfused > 0)
            liveness = Liveness(trace, config.activations)
            profile = liveness.profile(micro_batches)
            notes += [_NO_BLOCKS] * (config.activations != "auto" and not profile.blocks)
            if observe is not None:
                observe(request, profile)
            step = _choose_as_training(request, profile, machine.rates, config.activations)
            peaks = Peaks(members, packs, optimizers, config, request, trace, liveness)
            activation_bytes = liveness.simulate_peak_bytes(step.modes)
            step = replace(
                step,
                peak_device_bytes=peaks.device_bytes(step, activation_bytes, micro_batches),
                peak_host_bytes=peaks.host_bytes(step, machine.rates),
                step_seconds=_measured_seconds(step, request, profile, machine),
            )
    except DoesNotFit as error:
        raise DoesNotFit(" ".join([str(error), *notes])) from None
    notes += [_DISK] * bool(step.plan.disk_bytes and step.step_seconds)
    return _forecast(members, packs, step, activation_bytes, machine, ranks, notes)


def _choose_as_training(request: Request, profile: Profile, rates: Rates, setting: str) -> StepPlan:
    """Choose the plan that training would, which never reserves less than ``least_base_bytes``.

    Where that bound does not fit, training still tries, so the meta run's own peak decides.
    """
    traced = replace(profile, base_bytes=max(profile.base_bytes, least_base_bytes(profile.blocks)))
    return find_step(request, traced, rates, setting) or plan_step(request, profile, rates, setting)


def _measured_seconds(
    step: StepPlan, request: Request, profile: Profile, machine: Machine
) -> float:
    """Time the chosen plan with this machine's measured rates, if it has any.

    The meta run used the published rates, so its compute is scaled by the ratio of matmul speeds.
    """
    if (rates := machine.measured) is None:
        return step.step_seconds
    itemsize = machine.precision.itemsize
    profile = slowed(
        profile, machine.rates.flops_per_second(itemsize) / rates.flops_per_second(itemsize)
    )
    seconds = step_seconds(request, step.plan, profile, step.modes, rates)
    return seconds + spill_seconds(profile, step.spilled_bytes, rates)


def _check_count(name: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise InvalidInput(f"{name}={count!r} must be a whole number, at least 1.")


def _count_ranks(config: Config, ranks: int | None) -> tuple[int, int]:
    """Return the ranks that one copy of the state is sharded over, and all the ranks."""
    if ranks is not None:
        _check_count("ranks", ranks)
    if config.mesh is not None:
        if ranks not in (None, config.mesh.size()):
            raise InvalidInput(
                f"ranks={ranks} contradicts Config.mesh, which has {config.mesh.size()}. Give one."
            )
        return config.mesh.shape[-1], config.mesh.size()
    ranks = ranks or count_ranks()
    return ranks, ranks


def _lazy_if_meta(tensor: Tensor) -> Tensor:
    """Make a meta parameter lazy, since ``inspect_model`` refuses one that has no values."""
    if not (isinstance(tensor, nn.Parameter) and tensor.is_meta) or nn.parameter.is_lazy(tensor):
        return tensor
    blank = lazy.deferred(tensor.detach, tensor.shape, tensor.dtype)
    return make_lazy_subclass(nn.Parameter, blank, tensor.requires_grad)


def _plan_state(request: Request) -> StepPlan:
    """Plan as ``prepare`` does, with a fixed share of the device for activations and no times."""
    request = with_reserve(request)
    found, reserve = make_plan(request), request.reserve_bytes
    return StepPlan(found, (), reserve, found.device_bytes + reserve, found.host_bytes, 0.0)


def _local_bytes(member: ParamInfo, optimizers: Sequence[Optimizer]) -> int:
    """Return the device bytes of an ignored parameter: whole, with gradient, master and state."""
    format, numel = member.format, member.param.numel()
    nbytes = format.working_bytes(numel) + format.grad_bytes(numel)
    if member.optimizer is not None:
        nbytes += format.master_bytes(numel) * (format.master_dtype != format.compute_dtype)
        nbytes += numel * state_size(optimizers[member.optimizer], format).itemsize
    return nbytes


def _forecast(
    members: Sequence[ParamInfo],
    packs: Sequence[Pack],
    step: StepPlan,
    activation_bytes: int,
    machine: Machine,
    ranks: int,
    notes: Sequence[str],
) -> Forecast:
    """Turn the planner's result into the public ``Forecast``."""
    placed = place(members, packs, step.plan)

    def trained_on(tier: Tier) -> int:
        return sum(m.param.numel() for m, at in placed if at.tier is tier and m.trainable)

    return Forecast(
        parameters=sum(member.param.numel() for member in members),
        ranks=ranks,
        precision=PRECISION_NAMES[machine.precision],
        device_budget_bytes=machine.device_bytes,
        host_budget_bytes=machine.host_bytes,
        peak_device_bytes=step.peak_device_bytes,
        peak_host_bytes=step.peak_host_bytes + PROCESS_BYTES,
        device_state_bytes=step.peak_device_bytes - activation_bytes,
        host_state_bytes=step.plan.host_bytes,
        activation_bytes=activation_bytes,
        host_parameters=trained_on(Tier.HOST),
        disk_parameters=trained_on(Tier.DISK),
        disk_budget_bytes=machine.disk_bytes or 0,
        disk_state_bytes=step.plan.disk_bytes,
        streamed_parameters=sum(m.param.numel() for m, at in placed if not at.resident),
        kept_blocks=step.modes.count(Mode.KEEP),
        recomputed_blocks=step.modes.count(Mode.RECOMPUTE),
        offloaded_blocks=step.modes.count(Mode.OFFLOAD),
        spilled_activation_bytes=step.spilled_bytes,
        step_seconds=step.step_seconds or None,
        rates_measured=machine.measured is not None,
        modelled=ranks > 1,
        notes=tuple(notes),
    )
