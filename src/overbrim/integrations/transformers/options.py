"""The Trainer's options that are refused, and the ``optim`` values that get another optimizer."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.training_args import OptimizerNames

from overbrim.config import Config
from overbrim.engine import is_prepared
from overbrim.errors import Unsupported

_EIGHT_BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_PAGED, _LAYERWISE = "paged_adamw_32bit", "_layerwise"
_IN_BACKWARD = ("lomo", "adalomo")
_NO_CAST = "that cast would round the trained weights for good. Use bf16=True or fp16=True"
_REFUSED = {
    "place_model_on_device": "Overbrim places the model. Remove it",
    "bf16_full_eval": _NO_CAST,
    "fp16_full_eval": _NO_CAST,
    "auto_find_batch_size": "the plan adapts to the batch, not the batch to it. Remove it",
    "save_on_each_node": "all ranks write one checkpoint. Save to a file system that they share",
}


def _name(trainer: Any) -> str:
    """Return nothing if the Trainer was given an optimizer class."""
    optim = trainer.args.optim
    return "" if trainer.optimizer_cls_and_kwargs else getattr(optim, "value", optim)


def check_optim(trainer: Any) -> None:
    """Call this as the Trainer is made, while an optimizer that it has is the program's."""
    own = trainer.optimizer is not None or trainer._overbrim_backend.has("optimizer")
    vars(trainer)["_overbrim_own_optimizer"] = own
    if not own and _name(trainer) in _IN_BACKWARD:
        raise Unsupported(
            f"Overbrim's Trainer does not support optim={_name(trainer)!r}: it has no step, and "
            "changes each weight during backward. Choose 'sgd' or 'adafactor', which it imitates."
        )


@contextmanager
def substituted(trainer: Any) -> Iterator[None]:
    """Inside the block, the Trainer creates the optimizer that stands in for the one it names."""
    args, given = trainer.args, trainer.args.optim
    name = _name(trainer) if trainer.optimizer is None else ""
    if name in _EIGHT_BIT or name == _PAGED:
        kind = "8-bit moments (moments='int8')" if _wants_int8(trainer) else "fp32 moments"
        note = f"Overbrim's own AdamW with {kind}, which keeps on the host what the GPU cannot hold"
        args.optim = OptimizerNames.ADAMW_TORCH
    elif name.endswith(_LAYERWISE):
        # The stock run has cleared every gradient by the time it clips.
        args.optim, args.max_grad_norm = OptimizerNames(name.removesuffix(_LAYERWISE)), 0.0
        note = f"{args.optim.value!r} after backward, and without clipping"
    try:
        if args.optim is not given:
            warnings.warn(f"optim={name!r} runs as {note}.", stacklevel=4)
        yield
    finally:
        args.optim = given


def _is_fp16(trainer: Any) -> bool:
    """fp16 has no 8-bit kernel."""
    config = trainer.accelerator.overbrim_config
    if config is not None and config.precision != "auto":
        return config.precision == "fp16"
    if trainer.args.mixed_precision != "no":
        return trainer.args.mixed_precision == "fp16"
    return getattr(trainer.model, "dtype", None) == torch.float16


def _wants_int8(trainer: Any) -> bool:
    named = _name(trainer) in _EIGHT_BIT and not vars(trainer).get("_overbrim_own_optimizer")
    return named and not _is_fp16(trainer)


def config_for(trainer: Any) -> Config | None:
    """Return the Trainer's ``Config``, with 8-bit moments if its ``optim`` asked for them.

    Return None, to keep the settings of a model that is prepared, if the program chose nothing.
    """
    config = trainer.accelerator.overbrim_config
    if _wants_int8(trainer):
        return dataclasses.replace(config or Config(), moments="int8")
    return None if trainer.overbrim_config is None and is_prepared(trainer.model) else config


def _refuse(option: str, reason: str) -> None:
    raise Unsupported(f"Overbrim's Trainer does not support {option}: {reason}.")


def check_arguments(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            _refuse(name, reason)
    if args.mixed_precision not in ("no", "bf16", "fp16"):
        _refuse(f"mixed_precision={args.mixed_precision}", "choose bf16 or fp16")
    if args.n_gpu > 1:
        _refuse(
            f"{args.n_gpu} GPUs in one process (DataParallel)",
            "launch with torchrun, or choose one with CUDA_VISIBLE_DEVICES",
        )
    if args.enable_jit_checkpoint and args.world_size > 1:
        _refuse(
            "enable_jit_checkpoint on several ranks",
            "they must save together, and each gets the signal at its own time. Use save_steps",
        )
