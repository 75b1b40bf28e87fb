"""Take ``deepspeed`` and ``fsdp`` from ``TrainingArguments``, before it acts on them."""

from __future__ import annotations

import copy
import dataclasses
import os
from typing import Any

from overbrim.distributed.launch import count_ranks
from overbrim.errors import InvalidInput
from overbrim.integrations.backends import fsdp, launch_variables
from overbrim.integrations.backends.deepspeed import (
    ACCUMULATION,
    BATCH,
    CLIPPING,
    MICRO_BATCH,
    DeepSpeedConfig,
)
from overbrim.integrations.backends.translation import read_config

# The keys that repeat an argument, apart from those for the batch.
ARGUMENTS = {
    CLIPPING: "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}


class _Translated(dict[str, Any]):
    """A DeepSpeed config that tests as false, so that libraries skip their code for DeepSpeed.

    It stays in its field, because trainers copy their arguments field by field.
    """

    def __init__(self, source: Any) -> None:
        super().__init__(read_config("DeepSpeed", source))
        self._source = source

    def __bool__(self) -> bool:
        return False

    def __fspath__(self) -> str:
        """Programs open the file that they named."""
        return os.fspath(self._source)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Translated:
        twin = _Translated(copy.deepcopy(dict(self), memo))
        twin._source = self._source
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """``training_args.bin`` must open where Overbrim is not installed."""
        return dict, (dict(self),)


def take_backends(args: Any) -> DeepSpeedConfig | None:
    """Check both configs, and leave them where only Overbrim's Trainer looks.

    Return DeepSpeed's, or the launcher's, whose numbers the arguments then have. That must come
    early, because subclasses such as ``GRPOConfig`` derive other arguments from them.
    """
    launched = launch_variables.plugins()[0]
    if args.deepspeed and args.fsdp:
        raise InvalidInput("The Trainer is given both deepspeed and fsdp. Keep one.")
    if not isinstance(args.deepspeed, _Translated):
        args.deepspeed = _Translated(args.deepspeed) if args.deepspeed else None
    if args.fsdp:
        fsdp.check_options(args.fsdp)
        args.fsdp_config = dict(read_config("FSDP", args.fsdp_config or {}))
        fsdp.translate(args.fsdp_config)
        args.fsdp, args.fsdp_plugin_args, args.overbrim_fsdp = [], None, True
    if launch_variables.LAUNCHER in os.environ and args.local_rank == -1:
        args.local_rank = int(os.environ.get("LOCAL_RANK", -1))  # DeepSpeed would have passed it.
    if args.deepspeed is None and launched is None:
        return None
    config = DeepSpeedConfig(
        launched.deepspeed_config if args.deepspeed is None else args.deepspeed
    )
    _set_arguments(config, args)
    return config


def _set_arguments(config: DeepSpeedConfig, args: Any) -> None:
    """Give the arguments the numbers in the config."""
    size, steps = "per_device_train_batch_size", "gradient_accumulation_steps"
    own = getattr(args, size), getattr(args, steps)
    micro, accumulation = config.split_batch(*own, count_ranks())
    for key, name, value in (MICRO_BATCH, size, micro), (ACCUMULATION, steps, accumulation):
        key = BATCH if config.get(key) is None else key
        _set(args, name, value, f"{key}={config.get(key)}")
    for key, name in ARGUMENTS.items():
        if (value := config.get(key)) is not None:
            _set(args, name, value, f"{key}={value}")
    if isinstance(betas := config.get("optimizer.params.betas"), list | tuple):
        for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=False):
            _set(args, name, beta, f"optimizer.params.betas={betas}")


def _set(args: Any, name: str, value: Any, setting: str) -> None:
    """Give an argument the config's value, unless the program has chosen another."""
    default = next(field.default for field in dataclasses.fields(args) if field.name == name)
    if getattr(args, name) not in (value, default):
        raise InvalidInput(
            f"{setting} in the DeepSpeed config contradicts {name}={getattr(args, name)}. Make "
            'them agree, or set the former to "auto".'
        )
    setattr(args, name, value)
