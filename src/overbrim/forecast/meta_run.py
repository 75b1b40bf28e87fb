"""One forward and backward of a model's meta twin, as it would run once prepared."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.activations.blocks import find_blocks
from overbrim.activations.huggingface import checkpoints_itself
from overbrim.activations.loss import slice_losses
from overbrim.engine.init.inspection import ParamInfo
from overbrim.engine.init.precision import input_cast
from overbrim.errors import InvalidInput, OverbrimError, Unsupported
from overbrim.forecast.meta_copy import MetaCopy
from overbrim.forecast.recorder import Recorder
from overbrim.forecast.timeline import Call, Timeline
from overbrim.forecast.values import Values
from overbrim.planner.rates import Rates
from overbrim.platform.torch_private import meta_ops


def rehearse(
    model: nn.Module,
    members: Sequence[ParamInfo],
    example_inputs: Any,
    rates: Rates,
    activations: str,
    room_bytes: int,
) -> Timeline:
    args, kwargs = _arguments(example_inputs)
    training = any(member.trainable for member in members)
    values = Values()
    with torch.inference_mode(False), torch.set_grad_enabled(training), _generators_kept():
        twin, args, kwargs, held_bytes = _twin(model, members, args, kwargs, values)
        if training and not twin.training:
            twin.train()
        slice_losses(twin, activations, room_bytes)
        recorder = Recorder(rates, values)
        timeline = Timeline(recorder.lives, held_bytes)
        for block in find_blocks(twin):
            _watch_block(block, recorder, timeline)
        with _explained(), _eager(), meta_ops.kernels_of_a_gpu(), recorder:
            roots = _roots(twin(*args, **kwargs), training)
            timeline.turn, timeline.forward_seconds = recorder.tick + 1, recorder.seconds
            if training:
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    timeline.backward_seconds = recorder.seconds - timeline.forward_seconds
    timeline.guessed = values.steered_by_a_guess
    return timeline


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


def _twin(
    model: nn.Module, members: Sequence[ParamInfo], args: Any, kwargs: Any, values: Values
) -> tuple[nn.Module, Any, Any, int]:
    """Return the model and its inputs on meta, and the bytes of all that is not a parameter."""
    by_param = {id(member.param): member for member in members}
    originals: dict[int, torch.dtype] = {}
    others: list[Tensor] = []

    def convert(tensor: Tensor) -> Tensor:
        if member := by_param.get(id(tensor)):
            blank = torch.empty(tensor.shape, dtype=member.dtype, device="meta")
            param = nn.Parameter(blank, member.trainable)
            originals[id(param)] = tensor.dtype
            if member.trainable:  # The engine takes each gradient away as it comes.
                param.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
            return param
        others.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        if not tensor.is_meta and not lazy.is_lazy(tensor):
            values.remember(others[-1], tensor.detach())
        return others[-1].requires_grad_(tensor.requires_grad)

    twin, args, kwargs = MetaCopy(convert, uncompile=True)((model, args, kwargs))
    for module in twin.modules():
        if (cast := input_cast(module, originals)) is not None:
            hook = replace(cast, only_without_autocast=False)  # Meta has no autocast to ask.
            module.register_forward_pre_hook(hook, with_kwargs=True)
    return twin, args, kwargs, sum(tensor.nbytes for tensor in others)


def _watch_block(block: nn.Module, recorder: Recorder, timeline: Timeline) -> None:
    entered: list[tuple[int, float]] = []

    def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        tick, seconds = entered.pop()
        if recorder.tick >= timeline.turn:
            return  # The user's checkpoint is running it again.
        inputs, outputs = recorder.lives_in((args, kwargs)), recorder.lives_in(output)
        seconds, own = recorder.seconds - seconds, checkpoints_itself(block)
        call = Call(id(block), tick, recorder.tick, seconds, inputs, outputs, own)
        timeline.calls.append(call)

        def reached(_: Tensor) -> None:
            call.reached = min(call.reached, recorder.tick + 1)

        for tensor in meta_ops.tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(reached)

    block.register_forward_pre_hook(lambda *_: entered.append((recorder.tick, recorder.seconds)))
    block.register_forward_hook(leave, with_kwargs=True)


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
def _explained() -> Iterator[None]:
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
