"""One forward and backward of a meta copy of the model, as it would run once prepared."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.config import Config
from overbrim.engine import (
    CallStack,
    LongBatches,
    ParamInfo,
    estimator_for,
    install_input_casts,
)
from overbrim.errors import InvalidInput, OverbrimError, Unsupported
from overbrim.forecast.compiled import fuse_allocations
from overbrim.forecast.liveness import MetaTrace
from overbrim.forecast.machine import Machine
from overbrim.forecast.meta_blocks import trace_blocks
from overbrim.forecast.meta_copy import MetaCopy
from overbrim.forecast.meta_tracer import MetaTracer, tensors_in
from overbrim.forecast.meta_values import MetaValues
from overbrim.ops.attention.varlen import use_where_possible
from overbrim.ops.experts.layers import route_experts
from overbrim.ops.fused_loss import fuse_losses
from overbrim.ops.linear_attention.install import fuse_linear_attention
from overbrim.ops.sliced_loss import slice_losses
from overbrim.planner import block_plan
from overbrim.planner.request import Request
from overbrim.platform.torch_private import meta_ops


def trace_on_meta(
    model: nn.Module,
    members: Sequence[ParamInfo],
    example_inputs: Any,
    machine: Machine,
    config: Config,
    request: Request,
) -> MetaTrace:
    """Trace one micro-batch with every block kept. The model and generators do not change."""
    (args, kwargs), spare_bytes = _arguments(example_inputs), request.room_bytes
    training = any(member.trainable for member in members)
    meta_values, gradient_ticks = MetaValues(), dict[int, int]()
    tracer = MetaTracer(machine.rates, meta_values)

    def take_gradient(member: ParamInfo, param: Tensor) -> None:
        gradient_ticks.setdefault(id(member.param), tracer.tick)
        param.grad = None  # as the engine does

    with torch.inference_mode(False), torch.set_grad_enabled(training), _generators_kept():
        meta_model, args, kwargs, held_bytes = _copy_to_meta(
            model, members, args, kwargs, meta_values, take_gradient
        )
        if training and not meta_model.training:
            meta_model.train()
        slice_losses(meta_model, config.activations, spare_bytes)
        if training or kwargs.get("labels") is not None:  # Otherwise, count the logits as read.
            fuse_losses(meta_model)
        trace = MetaTrace(tracer.allocations, held_bytes, gradient_ticks=gradient_ticks)
        policy = block_plan.block_policy(config, on_gpu=True, overflows=spare_bytes < 0)
        limit_bytes = block_plan.TILED_SHARE * request.device_bytes
        inputs, labelled = tensors_in([args, *kwargs.values()]), kwargs.get("labels") is not None
        in_fp32 = (param for param in meta_model.parameters() if param.dtype == torch.float32)
        estimator = estimator_for(meta_model, machine.precision.itemsize, in_fp32)
        long = LongBatches(estimator, machine.rates, config.activations, may_tile=policy.may_tile)
        rows, length = estimator.batch_shape(inputs)
        if long.is_long(rows, labelled, request.device_bytes):
            trace.estimate = long.estimate(rows, length, labelled, limit_bytes)
        route_experts(meta_model)
        fuse_linear_attention(meta_model)
        trace_blocks(meta_model, policy, limit_bytes, tracer, trace)
        use_where_possible(meta_model, any_length=False)
        kernels, autocast = meta_ops.kernels_of_a_gpu(), meta_ops.autocast_on_meta()
        with _errors_explained(), _eager(), kernels, autocast, tracer:
            roots = _roots(meta_model(*args, **kwargs), training)
            trace.backward_start, trace.forward_seconds = tracer.tick + 1, tracer.seconds
            if training:
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    trace.backward_seconds = tracer.seconds - trace.forward_seconds
    for call in (call for call in trace.calls if call.compiled):
        fuse_allocations(trace, call, selective=policy.selective)
    trace.guessed = meta_values.read_a_guess
    return trace


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, Tensor):
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    raise InvalidInput(
        f"example_inputs is a {type(example_inputs).__name__}. Give one micro-batch as the model "
        "takes it: a tensor, a tuple of arguments, or a dict of keyword arguments."
    )


def _copy_to_meta(
    model: nn.Module,
    members: Sequence[ParamInfo],
    args: Any,
    kwargs: Any,
    meta_values: MetaValues,
    take_gradient: Callable[[ParamInfo, Tensor], None],
) -> tuple[nn.Module, Any, Any, int]:
    """Return the model and its inputs on meta, and the bytes of all that is not a parameter."""
    floats = (member.dtype for member in members if member.dtype.is_floating_point)
    precision = min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)
    # Autocast rounds ignored matrices, and the meta device has none.
    by_param = {id(m.param): m.in_working_dtype(precision) if m.local else m for m in members}
    infos: dict[int, ParamInfo] = {}
    others: list[Tensor] = []

    def convert(tensor: Tensor) -> Tensor:
        if member := by_param.get(id(tensor)):
            blank = torch.empty(tensor.shape, dtype=member.dtype, device="meta")
            param = nn.Parameter(blank, member.trainable)
            infos[id(param)] = member
            if member.trainable:
                param.register_post_accumulate_grad_hook(partial(take_gradient, member))
            return param
        others.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        if not tensor.is_meta and not lazy.is_lazy(tensor):
            meta_values.remember(others[-1], tensor.detach())
        return others[-1].requires_grad_(tensor.requires_grad)

    meta_model, args, kwargs = MetaCopy(convert, uncompile=True)((model, args, kwargs))
    install_input_casts(meta_model, infos, precision, CallStack(), None)
    return meta_model, args, kwargs, sum(tensor.nbytes for tensor in others)


def _roots(output: Any, training: bool) -> list[Tensor]:
    """Return the loss if the model names one, and else every output that has a gradient."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    leaves = meta_ops.tree_leaves(output if loss is None else loss)
    roots = [each for each in leaves if isinstance(each, Tensor) and each.requires_grad]
    if training and not roots:
        raise InvalidInput(
            f"The model returned a {type(output).__name__} with no tensor that needs a gradient. "
            "Return tensors, or a tuple or dict of them, or something with a .loss."
        )
    return roots


def _eager() -> contextlib.AbstractContextManager[None]:
    return torch.compiler.set_stance("force_eager")


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    """Meta tensors draw nothing, but a model may toss a coin on the CPU to drop a layer."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _errors_explained() -> Iterator[None]:
    try:
        yield
    except OverbrimError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        cause = str(error).strip().split("\n")[0]
        raise Unsupported(
            f"The model cannot run on the shapes of example_inputs ({type(error).__name__}: "
            f"{cause}). Check that the model accepts them. If it needs real tensors, as a custom "
            "kernel does, leave example_inputs out to plan the state alone."
        ) from error
