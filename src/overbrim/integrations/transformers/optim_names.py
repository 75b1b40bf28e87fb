"""The Trainer's ``optim`` values that get another optimizer. The rest run as they are."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.training_args import OptimizerNames

from overbrim.config import Config
from overbrim.errors import Unsupported

_EIGHT_BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_PAGED, _LAYERWISE = "paged_adamw_32bit", "_layerwise"
_IN_BACKWARD = ("lomo", "adalomo")


def _name(trainer: Any) -> str:
    """Return nothing if the Trainer was given an optimizer class."""
    optim = trainer.args.optim
    return "" if trainer.optimizer_cls_and_kwargs else getattr(optim, "value", optim)


def check_name(trainer: Any) -> None:
    """Call this as the Trainer is made, while an optimizer that it has is the program's."""
    vars(trainer)["_overbrim_own_optimizer"] = trainer.optimizer is not None
    if trainer.optimizer is None and _name(trainer) in _IN_BACKWARD:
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
    config = trainer.overbrim_config
    if config is not None and config.precision != "auto":
        return config.precision == "fp16"
    if trainer.args.mixed_precision != "no":
        return trainer.args.mixed_precision == "fp16"
    return getattr(trainer.model, "dtype", None) == torch.float16


def _wants_int8(trainer: Any) -> bool:
    named = _name(trainer) in _EIGHT_BIT and not vars(trainer).get("_overbrim_own_optimizer")
    return named and not _is_fp16(trainer)


def config_for(trainer: Any) -> Config | None:
    """Return the Trainer's ``Config``, with 8-bit moments if its ``optim`` asked for them."""
    config = trainer.overbrim_config
    if not _wants_int8(trainer):
        return config
    return dataclasses.replace(config or Config(), moments="int8")
