"""What the frameworks share. A trainer may make new optimizers, but a model is prepared once."""

from __future__ import annotations

import dataclasses
import functools
import gc
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from overbrim.checkpoints import generators
from overbrim.checkpoints.loading import load_parts
from overbrim.config import Config
from overbrim.distributed.launch import count_ranks
from overbrim.engine import (
    OptimizerStep,
    PreparedOptimizer,
    check_config,
    engine_of,
    is_prepared,
    prepare_with,
    stats,
    swap_optimizer,
)
from overbrim.errors import InvalidInput, Unsupported
from overbrim.integrations import first_call
from overbrim.integrations.pretrained_bitsandbytes import compute_dtype
from overbrim.optim.support import check_optimizer, params_of
from overbrim.platform import run_flags

_HALF_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_ATTRIBUTE = "_overbrim_preparation"


@dataclass(frozen=True)
class _Preparation:
    """How a trainer prepared a model. It is kept on the model, for the trainers that follow."""

    config: Config
    signatures: list[tuple[Any, ...]]
    optimizer_steps: list[OptimizerStep]


def combine(config: Config | None, stock: dict[str, Any]) -> Config | None:
    """Return the settings in force: flags, over the program's ``config``, over ``stock``.

    ``stock`` has the fields of ``Config`` that a stock library's own options stand for.
    """
    if config is not None and not isinstance(config, Config):
        check_config(config)  # A Config is checked only once whole: ``stock`` may have its folder.
    base, default = config or Config(), Config()
    unset = {k: v for k, v in stock.items() if getattr(base, k) == getattr(default, k)}
    combined = run_flags.with_flags(dataclasses.replace(base, **unset) if unset else config)
    if combined is not None:
        check_config(combined)
    return combined


def check_precision(config: Config | None, requested: str | None, setting: str) -> None:
    """``requested`` is the precision that the framework's ``setting`` stands for, if any."""
    if requested and config is not None and config.precision not in ("auto", requested):
        raise InvalidInput(
            f"{setting} contradicts Config(precision={config.precision!r}). Set only one of them."
        )


def check_model(model: nn.Module) -> None:
    if getattr(model, "hf_quantizer", None) is not None:
        raise Unsupported(
            "Overbrim does not support a quantized model: it stores quantized weights itself. "
            "Load it under `overbrim run` or with overbrim.from_pretrained(name), and give that a "
            "BitsAndBytesConfig, or set Config(quantize='nf4') or another format."
        )
    if len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1:
        raise Unsupported(
            "Overbrim does not support a model spread by device_map: load it with "
            "overbrim.from_pretrained."
        )


def check_device_and_ranks(
    config: Config | None, where: torch.device, ranks: int, fix: str
) -> None:
    """The engine finds its own device and ranks, so the framework must have found the same."""
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    if where.type != expected:
        raise Unsupported(
            f"The trainer chose the device {where}, but Overbrim runs on {expected} here. Choose "
            "that; to keep off a GPU, hide it with CUDA_VISIBLE_DEVICES=''."
        )
    if (running := count_ranks()) != ranks:
        raise InvalidInput(f"{running} ranks are running, but the trainer counts {ranks}. {fix}")
    if config is not None and config.mesh is not None and config.mesh.size() != ranks:
        raise Unsupported(
            f"Config.mesh has {config.mesh.size()} ranks, but the trainer splits the data among "
            f"{ranks}. Give a mesh of all the ranks, or none."
        )


def prepare_once(
    model: nn.Module, optimizers: Sequence[Optimizer], config: Config | None, requested: str | None
) -> None:
    """Prepare the model, or put new optimizers in place of those that it was prepared with."""
    if not is_prepared(model):
        gc.collect()  # Trainers sit in cycles, and an earlier one may hold the memory.
        config = _with_precision(model, config or Config(), requested)
        signatures = [_state_signature(optimizer) for optimizer in optimizers]
        first_call.cancel(model)
        prepare_with(model, optimizers, _with_outsiders(model, optimizers, config), planner=None)
        run_flags.announce(stats(model).plan, trains=bool(optimizers))
        prepared = [
            each.optimizer_step for each in optimizers if isinstance(each, PreparedOptimizer)
        ]
        vars(model)[_ATTRIBUTE] = _Preparation(config, signatures, prepared)
        return
    earlier: _Preparation | None = vars(model).get(_ATTRIBUTE)
    if config is not None and not (earlier and _same_placement(config, earlier.config)):
        raise InvalidInput(
            "This model is already prepared, with another Config. Leave the Config out, or "
            "build the model anew."
        )
    found = {_HALF_PRECISIONS.get(dtype) for dtype in engine_of(model, "").compute_dtypes()}
    wanted = requested or (config.precision if config else "auto")
    if wanted != "auto" and (found - {None} or {"fp32"}) != {wanted}:
        raise InvalidInput(
            f"This model is already prepared, and not in {wanted}. Ask for the precision that it "
            "has, or build the model anew."
        )
    if not all(isinstance(optimizer, PreparedOptimizer) for optimizer in optimizers):
        _replace_optimizers(earlier, optimizers)


def _with_outsiders(model: nn.Module, optimizers: Sequence[Optimizer], config: Config) -> Config:
    """As with DDP, a parameter outside the model, such as a loss's own, stays on its rank."""
    known = {id(each) for each in (*model.parameters(), *config.ignore)}
    held = [param for each in optimizers for param in params_of(each)]
    outsiders = [param for param in held if id(param) not in known]
    if len(outsiders) == len(held):
        return config  # It is another model's optimizer, which ``prepare`` explains.
    return dataclasses.replace(config, ignore=(*config.ignore, *outsiders))


def _with_precision(model: nn.Module, config: Config, requested: str | None) -> Config:
    """Unless told otherwise, stock trainers work in the dtype that the model came in."""
    if config.precision != "auto":
        return config
    numels = Counter[torch.dtype]()
    for param in model.parameters():
        numels[param.dtype] += param.numel()
    usual = compute_dtype(model) or max(numels, key=numels.__getitem__, default=torch.float32)
    precision: Any = requested or _HALF_PRECISIONS.get(usual, "fp32")
    return dataclasses.replace(config, precision=precision)


def _same_placement(one: Config, other: Config) -> bool:
    def settings(config: Config) -> dict[str, Any]:
        ignore = [item if isinstance(item, str) else id(item) for item in config.ignore]
        return vars(config) | {"ignore": ignore, "precision": None, "timeout": None}

    return settings(one) == settings(other)


def _state_signature(optimizer: Optimizer) -> tuple[Any, ...]:
    """Return all that the memory for an optimizer's state, and its update, were chosen by."""
    check_optimizer(optimizer)
    switches = ("amsgrad", "centered", "momentum")
    on = {key for group in optimizer.param_groups for key in switches if group.get(key)}
    return type(optimizer), on, optimizer.defaults.get("initial_accumulator_value")


def _replace_optimizers(earlier: _Preparation | None, optimizers: Sequence[Optimizer]) -> None:
    if earlier is None:
        raise InvalidInput(
            "This model went through overbrim.prepare with other optimizers. Give the trainer "
            "those, or leave the call to the trainer."
        )
    if not earlier.optimizer_steps:
        raise Unsupported(
            "This model was prepared frozen, for evaluation only, so it cannot train. Build it "
            "anew; to evaluate before training, see docs/integrations.md."
        )
    if [_state_signature(optimizer) for optimizer in optimizers] != earlier.signatures:
        before = ", ".join(signature[0].__name__ for signature in earlier.signatures)
        raise Unsupported(
            f"This model was prepared for {before}, and the new optimizers keep other state. "
            "Keep to one kind of optimizer, or export the model and build it anew."
        )
    for optimizer, optimizer_step in zip(optimizers, earlier.optimizer_steps, strict=True):
        swap_optimizer(optimizer_step, optimizer)


def load_state(
    folder: os.PathLike[str],
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    *,
    weights: bool = True,
) -> None:
    """``overbrim.load``, but the random generators are left to the framework."""
    before = generators.capture()
    # A stock checkpoint holds only rank 0's values of the parameters that are not synchronized.
    load_parts(folder, model, optimizers, weights=weights, from_rank_0=True)
    generators.restore(before)


@functools.cache
def with_base(cls: Any, ours: type) -> type:
    """Return a subclass of both, under the name of ``cls``.

    ``ours`` derives from the same stock class, and comes right before it in the order of methods.
    So the program's overrides run first, and reach ours by ``super()``.
    """
    if issubclass(cls, ours):
        return cls
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (ours,) if issubclass(ours, cls) else (cls, ours), names)
